"""Each stated limit, met and passed by far, in a process with little memory and CPU time."""

import gzip
import json

import pytest

from support import script

CAPS = """
import resource
resource.setrlimit(resource.RLIMIT_DATA, (400 * 2**20, 400 * 2**20))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
"""
LINE = {"v": 1, "ts": 1, "event": "tick", "artifact": "mine", "run": "r", "rank": 0, "pid": 1}


def command(folder, *args):
    return script(folder, f"{CAPS}from graphlog.cli import main\nraise SystemExit(main())", *args)


def huge(path):
    """Far more than the process may hold, and sparse."""
    with open(path, "wb") as file:
        file.truncate(2**33)


@pytest.mark.parametrize(
    ("write", "says"),
    [
        (huge, "over 16 MiB"),
        (lambda path: path.write_bytes(gzip.compress(b" " * 2**20) * 2000), "over 16 MiB"),
        (
            lambda path: path.write_text(json.dumps(LINE)[:-1] + ',"custom":' + '{"a":' * 2**21),
            "no graphlog event",
        ),
    ],
    ids=["one endless line", "a gzip bomb", "deep nesting"],
)
@pytest.mark.parametrize("question", ["summary", "check"])
def test_a_log_past_a_limit_is_refused(tmp_path, question, write, says):
    write(tmp_path / "log")
    done = command(tmp_path, question, "log")
    assert (done.returncode, says in done.stderr) == (2, True), done.stderr


def test_the_longest_line_is_read(tmp_path):
    (tmp_path / "log").write_text(json.dumps(LINE | {"message": "x" * (2**24 - 200)}) + "\n")
    done = command(tmp_path, "summary", "log")
    assert (done.returncode, "warning" in done.stderr, "1 tick" in done.stdout) == (0, False, True)


@pytest.mark.parametrize(
    "write", [huge, lambda path: path.write_text("[" * (2**24 - 1))], ids=["size", "nesting"]
)
def test_a_baseline_past_a_limit_is_refused(tmp_path, write):
    write(tmp_path / "known")
    (tmp_path / "log").write_text(json.dumps(LINE))
    done = command(tmp_path, "check", "log", "--baseline", "known")
    assert (done.returncode, "cannot read the baseline known" in done.stderr) == (2, True), (
        done.stderr
    )


@pytest.mark.parametrize(
    "write",
    [
        huge,
        lambda path: path.write_text("a = " + "[" * 65_000),
        lambda path: path.write_text("a." * 32_000 + "a = 1"),
        lambda path: path.write_text("[" + '"a" . ' * 10_000 + "a]"),
    ],
    ids=["size", "arrays", "keys", "a table's name"],
)
def test_a_settings_file_past_a_limit_gives_one_warning(tmp_path, write):
    write(tmp_path / "g.toml")
    done = script(tmp_path, f"{CAPS}import graphlog\ngraphlog.enable(config='g.toml')")
    assert (done.returncode, done.stderr.count("warning:"), "g.toml" in done.stderr) == (
        0,
        1,
        True,
    ), done.stderr


def test_the_widest_range_of_ranks_takes_no_room(tmp_path):
    done = script(tmp_path, f"{CAPS}import graphlog\ngraphlog.enable(ranks='0-999999999')")
    assert (done.returncode, "warning" in done.stderr) == (0, False), done.stderr


def test_values_that_would_explode_are_cut(tmp_path):
    source = f"""{CAPS}
import json, graphlog
graphlog.register_artifact("mine", "")
wide, deep = "x" * 10**7, []
for _ in range(40):
    wide = [wide] * 10_000
for _ in range(100_000):
    deep = [deep]
with graphlog.capture("mine") as run:
    log = graphlog.get_artifact_logger(__name__, "mine")
    log.debug("tick", wide=wide, deep=deep, long=["x" * 10**7] * 10**6, big=1 << 10**8, endless=range(10**18))
print(json.dumps(run.events[1]))
"""
    done = script(tmp_path, source)
    assert (done.returncode, done.stderr) == (0, "")
    event = json.loads(done.stdout)
    assert all("[cut]" in json.dumps(event[field]) for field in ("wide", "deep", "long", "big"))
    assert len(done.stdout) < 200_000
