import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphlog.format.command_line import shareable, without_values
from logging_scripts import LOGGER
from support import cli, log_files, read_log, script, write_log

SECRET = "Hunter2"
ARGUMENTS = [
    *("-p", SECRET, f"-p{SECRET}", f"--db=me:{SECRET}@host", f"https://hooks.test/{SECRET}"),
    *("--key", f"-{SECRET}", "--key", f"--{SECRET}", "--lr", "3"),
]


@pytest.mark.parametrize(
    ("command", "kept"),
    [
        ("python train.py data.csv model.key=abc", "python train.py *** ***"),
        ("python t.py --compile --lr 3 --useFP16", "python t.py --compile --lr *** --useFP16"),
        ("python t.py -pabc -p abc --x=abc --y=", "python t.py -p*** -p *** --x=*** --y=***"),
        ("python t.py --a -abc --b --Ab9 -c -5", "python t.py --a *** --b *** -c ***"),
        ("python t.py '--a b' --me:abc@host '-----BEGIN KEY'", "python t.py *** *** ***"),
        ("python t.py -- --abc -p", "python t.py -- *** ***"),
        ("python t.py -m abc", "python t.py -m ***"),
        ("python -c 'login(1)' abc", "python -c *** ***"),
        ("python '-uclogin(1)' abc", "python -uc *** ***"),
        ("python -u -X abc -Wabc t.py abc", "python -u -X *** -W *** t.py ***"),
        ("python --check-hash-based-pycs never t.py", "python --check-hash-based-pycs *** t.py"),
        ("python - abc", "python - ***"),
        ("python -- t.py abc", "python -- t.py ***"),
        ("/bin/python3.12 -mpkg.train abc", "/bin/python3.12 -m pkg.train ***"),
        ("python torchrun --rdzv-id abc t.py abc", "python torchrun --rdzv-id *** *** ***"),
        ("/opt/frozen abc --x abc", "/opt/frozen *** --x ***"),
        ("", ""),
    ],
)
def test_only_the_program_and_the_names_of_options_are_kept(command, kept):
    assert without_values(shlex.split(command)) == kept.split()


@given(st.lists(st.text("-=cmuXaA* \n", max_size=5), max_size=6))
def test_the_command_of_a_new_log_is_always_passed_on(words):
    recorded = without_values(["python", *words])
    assert shareable(recorded) == recorded


def test_no_argument_or_credential_reaches_the_log_or_the_backend(tmp_path, collector):
    env = collector.env | {
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url.replace("//", f"//me:{SECRET}@"),
        "OTEL_EXPORTER_OTLP_HEADERS": f"x-key={SECRET}",
    }
    done = script(tmp_path, LOGGER + "    log.info('hello')", *ARGUMENTS, GRAPHLOG="mine", **env)
    written = log_files(tmp_path)[0].read_text()
    assert SECRET not in written + done.stderr + repr(collector.bodies)
    command = read_log(tmp_path)[0]["command"]
    assert (command[1], command[-2:]) == ("train.py", ["--lr", "***"])
    assert collector.take()[0].resource["process.command_args"] == command


@pytest.fixture
def older_log(tmp_path, events):
    events[0]["command"] = ["python", "train.py", *ARGUMENTS]
    return write_log(tmp_path / "old.jsonl", events)


def test_the_command_of_an_older_log_is_not_sent(older_log, collector):
    assert cli("export", "--to", "otel", older_log).returncode == 0
    assert SECRET not in repr(collector.bodies)
    assert collector.take()[0].resource["process.command_args"] == []


def test_the_command_of_an_older_log_is_not_written_for_perfetto(older_log, tmp_path):
    assert cli("export", "--to", "perfetto", older_log, "-o", tmp_path / "out").returncode == 0
    assert SECRET not in (tmp_path / "out").read_text()
