"""Whatever a release made public is still there.

tests/data/public-surface.json lists it. An entry goes only with an upgrade step in CHANGELOG.md.
"""

import dataclasses
import inspect
import json
import re
from importlib.metadata import distribution

import pytest

import graphlog
from collector import Collector
from support import ROOT, cli, python

LOG = ROOT / "tests/data/version-1.jsonl.gz"
# Of `graphlog run --profile examples/demo.py`, as is the trace.
PROFILED = ROOT / "tests/data/profiled.jsonl.gz"
TRACE = ROOT / "tests/data/profiled-trace.json.gz"
RELEASED = json.loads((ROOT / "tests/data/public-surface.json").read_text())


def parameters(name, function):
    """Each parameter with its kind and default, and with its position if it can be passed by
    position.
    """
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = position if parameter.kind < parameter.VAR_POSITIONAL else ""
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        yield f"{name}({parameter.kind.description} {place}: {parameter.name}{default})"


def members(name, value):
    for member in dir(value):
        if not member.startswith("_"):
            yield f"{name}.{member}"
            if inspect.ismethod(method := getattr(value, member)):
                yield from parameters(f"{name}.{member}", method)


def python_api(tmp_path):
    for name in graphlog.__all__:
        yield name
        if inspect.isfunction(value := getattr(graphlog, name)):
            yield from parameters(name, value)
    yield from members("Exporter", graphlog.Exporter)
    yield from (f"RunInfo.{field.name}" for field in dataclasses.fields(graphlog.RunInfo))
    yield from members("logger", graphlog.get_artifact_logger(__name__, "annotation"))
    with graphlog.capture() as run:
        yield from members("capture()", run)


def commands(tmp_path):
    for command in re.findall(r"(?m)^    (\w+) ", cli("--help").stdout):
        yield command
        yield from (
            f"{command} {flag}"
            for flag in re.findall(r"(?<![\w-])--?[a-z][\w-]*", cli(command, "-h").stdout)
        )


def key_paths(value, path):
    """The keys of a JSON document, each with the type of its value."""
    if value is not None:
        yield f"{path}: {type(value).__name__}"
    if isinstance(value, dict) and not path.endswith(".events[]"):
        for key, item in value.items():
            yield from key_paths(item, f"{path}.{key}")
    for item in value if isinstance(value, list) else ():
        yield from key_paths(item, f"{path}[]")


def json_output(tmp_path):
    lines = json.loads(cli("query", "FROM events", LOG, "--json").stdout)
    other = tmp_path / "other.jsonl"
    kept = ({key: value for key, value in line.items() if value is not None} for line in lines)
    other.write_text(
        "".join(json.dumps(line) + "\n" for line in kept if line.get("node") != "slice_18")
    )
    questions = [["summary"], ["check"], ["why", "slice_18"], ["label", "stage"], ["diff", other]]
    costs = [
        ["memory", PROFILED, "--against", PROFILED],
        ["profile", TRACE, PROFILED, "--against", TRACE, PROFILED],
    ]
    for question in [*([*question, LOG] for question in questions), *costs, ["rules"]]:
        yield from key_paths(json.loads(cli(*question, "--json").stdout), question[0])
    yield from (f"column {name}" for name in lines[0])
    yield from (f"rule {rule['id']}" for rule in json.loads(cli("rules", "--json").stdout)["rules"])


def log_format(tmp_path):
    schema = json.loads(cli("schema").stdout)
    yield from (
        f"{name}: {field.get('type') or field['$ref']}"
        for name, field in schema["properties"].items()
    )
    for rule in schema["allOf"]:
        yield (
            f"{rule['if']['properties']['event']['const']} requires "
            f"{', '.join(rule['then']['required'])}"
        )


def settings(tmp_path):
    """Each setting that has an effect as a variable, and each that has one as a key of a
    TOML file.
    """
    values = {
        "artifacts": "mine,-annotation",
        "export": "console,json",
        "dir": "logs",
        "run": "named",
        "ranks": "0-3",
    }
    values |= {
        "events": "tick",
        "modules": "layers",
        "max_size": "1MiB",
        "otel_level": "summary",
        "repair": "1",
    }
    (tmp_path / "settings.toml").write_text(
        "".join(f'{key} = "{value}"\n' for key, value in values.items())
    )
    variables = {
        f"GRAPHLOG_{key.upper()}".removesuffix("_ARTIFACTS"): value for key, value in values.items()
    }
    code = (
        "import graphlog as g; g.register_artifact('mine', ''); g.get_artifact_logger('', "
        "'mine').info('tick')"
    )
    for source, env in (("variable", variables), ("key", {"GRAPHLOG_CONFIG": "settings.toml"})):
        python(tmp_path, "-c", code, **env)
        (file,) = tmp_path.glob("logs/named/*.jsonl")
        started = json.loads(file.read_text().splitlines()[0])
        yield from (f"{source} {key} gives {started['settings'][key]}" for key in values)
        file.unlink()


def baselines(tmp_path):
    cli("check", LOG, "--write-baseline", tmp_path / "known.json")
    written = json.loads((tmp_path / "known.json").read_text())
    yield f"version {written['graphlog_baseline']}"
    yield from (
        json.dumps(entry) for entry in written["known"] if entry["rule"] == "orphan-backward"
    )


def spans(tmp_path):
    collector = Collector()
    try:
        python(
            tmp_path,
            "-m",
            "graphlog",
            "export",
            "--to",
            "otel",
            LOG,
            no_proxy="127.0.0.1",
            **collector.env,
        )
    finally:
        collector.close()
    for span in collector.take():
        yield span.name
        yield from (f"{span.name.split()[0]}: {attribute}" for attribute in span.attributes)
        yield from (f"resource: {attribute}" for attribute in span.resource)


def entry_points(tmp_path):
    for point in distribution("torch-graphlog").entry_points:
        assert point.load()
        yield f"{point.group}: {point.name} = {point.value}"


def pytest_plugin(tmp_path):
    for option in ("--help", "--markers", "--fixtures"):
        text = python(tmp_path, "-m", "pytest", option).stdout
        yield from re.findall(r"(?m)^(?:  |@pytest\.mark\.)?((?:--)?graphlog[\w-]*)[ =(]", text)


PARTS = [
    python_api,
    commands,
    json_output,
    log_format,
    settings,
    baselines,
    spans,
    entry_points,
    pytest_plugin,
]


@pytest.mark.parametrize("part", PARTS, ids=lambda part: part.__name__)
def test_what_was_released_is_still_there(part, tmp_path):
    assert sorted(set(RELEASED[part.__name__]) - set(part(tmp_path))) == []
