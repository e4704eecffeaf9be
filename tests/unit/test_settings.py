import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from graphlog import registry
from graphlog.recording.exporter import find_exporters
from graphlog.settings import Settings, load, variable
from support import ROOT

TOML = (
    'artifacts = ["annotation", "passes"]\n\nranks = "0,4-7"\nmax_size = "1.5 MB"\nrepair = true\n'
)
EXPECTED = Settings(
    artifacts=("annotation", "passes"), ranks=((0, 0), (4, 7)), max_size=1_500_000, repair=True
)


def from_file(path, data):
    path.write_bytes(data)
    return load({}, {"GRAPHLOG_CONFIG": str(path)})


def test_arguments_beat_variables_which_beat_the_file(tmp_path):
    (file := tmp_path / "g.toml").write_text('dir = "file"\nrun = "file"\nexport = "console"')
    environ = {"GRAPHLOG_CONFIG": str(file), "GRAPHLOG_DIR": "variable", "GRAPHLOG_RUN": "variable"}
    assert load({"dir": "argument"}, environ) == (
        Settings(dir="argument", run="variable", export=("console",)),
        [],
    )


@pytest.mark.parametrize("off", ["", "0", " off "])
def test_the_variable_can_turn_the_file_off(tmp_path, off):
    (file := tmp_path / "g.toml").write_text(TOML)
    assert load({"repair": 0}, {"GRAPHLOG_CONFIG": str(file), "GRAPHLOG": off})[0].artifacts == ()


@pytest.mark.parametrize("switch", ["GRAPHLOG_REPAIR", "GRAPHLOG_FRESH"])
@pytest.mark.parametrize(
    ("environ", "recorded"),
    [
        ({}, {"annotation"}),
        ({"GRAPHLOG": ""}, {"annotation"}),
        ({"GRAPHLOG": "help"}, {"annotation"}),
        ({"GRAPHLOG": "torch:guards"}, {"torch:guards"}),
        ({"GRAPHLOG": "0"}, set()),
        ({"GRAPHLOG": "off"}, set()),
    ],
)
def test_repair_and_fresh_record_unless_recording_is_turned_off(switch, environ, recorded):
    assert registry.select(load({}, environ | {switch: "1"})[0].artifacts) == recorded


@pytest.mark.parametrize(
    "data",
    [
        TOML.encode(),
        TOML.encode("utf-8-sig"),
        TOML.encode("utf-16"),
        TOML.encode("utf-16-be"),
        TOML.replace("\n", "\r\n").encode(),
        TOML.replace("annotation", " Annotation ").replace("max_size", "Max-Size").encode(),
        b"[project]\nname = 'mine'\n[tool.graphlog]\n" + TOML.encode(),
    ],
)
def test_files_as_people_save_them(tmp_path, data):
    assert from_file(tmp_path / "g.toml", data) == (EXPECTED, [])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"ranks = [", "Invalid value"),
        (b"\n\xe9 = 1", "line 2 is not UTF-8"),
        (b"#" * 70_000, "larger than 64 KiB"),
        (b"a = " + b"[" * 30_000, "nests deeper"),
        (b"a." * 30_000 + b"a = 1", "nests deeper"),
        (b"rnaks = 0", "Did you mean 'ranks'?"),
        (b"ranks = '7-4'", "expected ranks such as"),
        (b"repair = 'maybe'", "expected 1 or 0"),
        (b"run = '../elsewhere'", "expected up to 100 letters"),
    ],
    ids=range(9),
)
def test_a_bad_file_gives_one_message_that_names_the_cause(tmp_path, data, cause):
    loaded, (problem,) = from_file(tmp_path / "g.toml", data)
    assert loaded == Settings()
    assert cause in problem
    assert "g.toml" in problem


def test_a_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in load({"config": tmp_path / "pipe"}, {})[1][0]


@pytest.mark.parametrize(
    ("words", "chosen"),
    [
        ("1", {"annotation"}),
        ("all", {"annotation", "grad_fn", "passes"}),
        ("all,-passes", {"annotation", "grad_fn"}),
        ("PASSES", {"annotation", "passes"}),
        ("-annotation", set()),
        ("torch:recompiles, nonsense", {"torch:recompiles"}),
        ("help", set()),
    ],
)
def test_what_the_words_select(words, chosen):
    assert registry.select(load({}, {"GRAPHLOG": words})[0].artifacts) == chosen


@pytest.mark.parametrize("name", ["local", "ci", "cluster"])
def test_the_shipped_files_work(name, capsys):
    loaded, problems = load({"config": ROOT / "configs" / f"{name}.toml"}, {})
    assert (problems, registry.unknown(loaded.artifacts)) == ([], [])
    assert "annotation" in registry.select(loaded.artifacts)
    assert tuple(find_exporters(loaded.export)) == loaded.export


_NAMES = list(Settings().for_the_log())
_text = st.text(st.characters(exclude_categories=[]), max_size=20) | st.from_regex(
    r"[-0-9, .kmgb]{0,12}", fullmatch=True
)


@given(st.dictionaries(st.sampled_from([*map(variable, _NAMES), "GRAPHLOG_CONFIG"]), _text))
def test_no_variable_raises(environ):
    loaded, problems = load({}, environ)
    assert len(problems) <= len(environ)
    assert loaded.max_size >= 0


_toml_values = st.sampled_from(
    ["1", "-1", "1.5", "inf", "true", "[]", "[[1]]", "{a = 1}", "1979-05-27", "''", "'x'"]
)
_lines = st.builds("{} = {}".format, st.sampled_from(_NAMES), _toml_values).map(
    str.encode
) | st.binary(max_size=12)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(_lines, max_size=4))
def test_no_file_raises(tmp_path, lines):
    loaded, _ = from_file(tmp_path / "g.toml", b"\n".join(lines))
    assert {name: type(getattr(loaded, name)) for name in _NAMES} == {
        n: type(getattr(Settings, n)) for n in _NAMES
    }
