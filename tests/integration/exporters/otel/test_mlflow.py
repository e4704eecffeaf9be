"""A real backend: MLflow's server, which is installed apart from this project's dependencies."""

import base64
import os
import shutil
import signal
import subprocess
import time

import pytest
import requests

from collector import fingerprint, of_lines
from support import cli, read_log, script
from training_scripts import STEP, TRAINING

pytestmark = pytest.mark.slow

_OFFLINE = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_MODEL_CATALOG_URI": "",
}


def is_up(url):
    try:
        return requests.get(f"{url}/health", timeout=5).ok
    except requests.RequestException:
        return False


@pytest.fixture
def mlflow(tmp_path, free_port):
    if not (executable := os.environ.get("MLFLOW_BIN") or shutil.which("mlflow")):
        pytest.skip("no MLflow server: put `mlflow` on PATH, or name it in MLFLOW_BIN")
    url, output = f"http://127.0.0.1:{free_port}", tmp_path / "mlflow.log"
    command = [executable, "server", "--host=127.0.0.1", f"--port={free_port}", "--workers=1"]
    command.append("--backend-store-uri=sqlite:///mlflow.db")
    with output.open("w") as file:
        server = subprocess.Popen(
            command,
            cwd=tmp_path,
            env=os.environ | _OFFLINE,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + 240
        while not is_up(url):
            assert server.poll() is None and time.monotonic() < deadline, output.read_text()
            time.sleep(0.2)
        yield url
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)  # it has started children
        server.wait()


def plain(value):
    if "array_value" in value:
        return [plain(item) for item in value["array_value"].get("values", [])]
    return next(iter(value.values()), None)


def fields(holder):
    return {
        attribute["key"]: plain(attribute.get("value", {}))
        for attribute in holder.get("attributes", [])
    }


def read_back(url, trace_id):
    query = {"trace_id": f"tr-{trace_id}", "allow_partial": "true"}
    return requests.get(f"{url}/api/3.0/mlflow/traces/get", query, timeout=60).json()["trace"][
        "spans"
    ]


def events_of(spans):
    return sorted(
        fingerprint(*ids, event["name"], event["time_unix_nano"], fields(event))
        for span in spans
        for ids in [[base64.b64decode(span[key]).hex() for key in ("trace_id", "span_id")]]
        for event in span.get("events", [])
    )


def test_mlflow_holds_the_log_and_a_replay_adds_only_findings(tmp_path, mlflow, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", mlflow)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-mlflow-experiment-id=0")
    # On a busy machine the server may need longer than the wait at exit, so the job lets it catch
    # up.
    linger = "import time; time.sleep(3)"
    result = script(
        tmp_path, TRAINING + STEP + linger, GRAPHLOG="annotation", GRAPHLOG_EXPORT="json,otel"
    )
    assert " sent to http" in result.stderr, result.stderr
    lines = read_log(tmp_path)
    live = read_back(mlflow, lines[0]["trace_id"])
    assert events_of(live) == sorted(of_lines(lines).elements())
    (joint,) = (span for span in live if span["name"].startswith("graph joint"))
    missed = sum(line.get("reason") == "no_forward_match" for line in lines)
    assert fields(joint)["graphlog.verdict.no_forward_match"] == missed > 0

    assert cli("export", "--to", "otel", tmp_path / "graphlog-runs").returncode == 0
    replayed = read_back(mlflow, lines[0]["trace_id"])
    checks = [span for span in replayed if span["name"].startswith("check ")]
    assert "orphan-backward" in {
        fields(event)["rule"] for span in checks for event in span["events"]
    }
    assert events_of(span for span in replayed if span not in checks) == events_of(live)
