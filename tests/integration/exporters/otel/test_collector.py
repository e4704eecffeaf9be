"""The OpenTelemetry Collector's real OTLP receiver, as the terminal viewer otel-tui embeds it.

otel-tui cannot load a configuration file. It is started on the host that
configs/otel-collector.yaml names, with a free port for each protocol that the file names, and what
it received is read from its screen.
"""

import contextlib
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest
import yaml

from graphlog_exporters.otel import variables
from support import ROOT, cli, script, warnings_in
from training_scripts import LOGGER

pytestmark = pytest.mark.slow

CONFIG = yaml.safe_load((ROOT / "configs" / "otel-collector.yaml").read_text())
ENDPOINTS = {
    name: protocol["endpoint"]
    for name, protocol in CONFIG["receivers"]["otlp"]["protocols"].items()
}
PROTOCOLS = {"http": "http/protobuf", "grpc": "grpc"}
TAKE_THE_TERMINAL = (
    "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY); os.execv(sys.argv[1], "
    "sys.argv[1:])"
)
ESCAPE_SEQUENCE = re.compile(r"\x1b(\[[0-9;?]*[a-zA-Z]|\(B)")


def wait_for(condition, describe):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, describe()
        time.sleep(0.05)


def is_listening(host, port):
    with socket.socket() as client:
        return client.connect_ex((host, port)) == 0


@contextlib.contextmanager
def in_a_terminal(command):
    """Yields a function that returns all that was drawn, without white space, which is drawn by
    moving the cursor.
    """
    terminal, device = os.openpty()
    output = bytearray()

    def read():
        with contextlib.suppress(OSError):  # raised once the program has ended
            while chunk := os.read(terminal, 2**16):
                output.extend(chunk)

    env = {"TERM": "xterm", "LANG": "C.UTF-8", "COLUMNS": "250", "LINES": "60"}
    command = [sys.executable, "-c", TAKE_THE_TERMINAL, *command]
    process = subprocess.Popen(
        command, stdin=device, stdout=device, stderr=device, env=env, start_new_session=True
    )
    os.close(device)
    reader = threading.Thread(target=read)
    reader.start()
    try:
        yield lambda: "".join(ESCAPE_SEQUENCE.sub("", output.decode(errors="replace")).split())
    finally:
        process.kill()
        process.wait()
        reader.join()
        os.close(terminal)


@pytest.fixture
def viewer():
    if not (executable := shutil.which("otel-tui")):
        pytest.skip("otel-tui is not on PATH; conda-forge has it")
    (host,) = {endpoint.rpartition(":")[0] for endpoint in ENDPOINTS.values()}
    assert host == "127.0.0.1"
    with contextlib.ExitStack() as stack:
        ports = {
            name: stack.enter_context(socket.create_server((host, 0))).getsockname()[1]
            for name in ENDPOINTS
        }
    # The flag below sets the same. Without it, the Collector listens on port 8888, and exits if
    # that is taken.
    assert CONFIG["service"]["telemetry"] == {"metrics": {"level": "none"}}
    options = [
        f"--host={host}",
        *(f"--{name}={port}" for name, port in ports.items()),
        "--disable-internal-metrics",
    ]
    with in_a_terminal([executable, *options]) as screen:
        wait_for(lambda: all(is_listening(host, port) for port in ports.values()), screen)
        yield SimpleNamespace(
            urls={name: f"http://{host}:{port}" for name, port in ports.items()}, screen=screen
        )


@pytest.mark.parametrize(
    ("name", "compression"),
    [("http", "none"), ("http", "gzip"), ("http", "deflate"), ("grpc", "none"), ("grpc", "gzip")],
)
def test_the_receiver_holds_every_span_of_a_replay(
    viewer, training, monkeypatch, name, compression
):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", PROTOCOLS[name])
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_COMPRESSION", compression)
    # Only read: the spans go to the port that stands in for it.
    default_url = variables.otlp_settings().url
    assert default_url.replace("localhost", "127.0.0.1").split("/")[2] == ENDPOINTS[name]
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", viewer.urls[name])
    result = cli("export", "--to", "otel", training.folder / "graphlog-runs")
    assert (result.returncode, warnings_in(result.stderr)) == (0, [])
    count = int(re.search(r"sent (\d+) spans", result.stderr)[1])
    assert count > len(training.spans)
    wait_for(lambda: re.search(rf"spancount:{count}\D", viewer.screen()), viewer.screen)
    assert f"graphlog({training.lines[0]['trace_id']})" in viewer.screen()


@pytest.mark.parametrize("name", ENDPOINTS)
def test_the_receiver_takes_a_live_trace_larger_than_its_limit_for_one_request(
    viewer, tmp_path, name
):
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": viewer.urls[name],
        "OTEL_EXPORTER_OTLP_PROTOCOL": PROTOCOLS[name],
    }
    source = LOGGER + "for i in range(4200): log.info('tick', pad=f'{i:1000}')"
    result = script(tmp_path, source, GRAPHLOG="mine", GRAPHLOG_EXPORT="otel", **env)
    assert f" sent to {viewer.urls[name]}" in result.stderr


def test_the_port_of_the_other_protocol_is_named_as_the_cause(viewer, training, monkeypatch):
    for name, other in (("http", "grpc"), ("grpc", "http")):
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", PROTOCOLS[name])
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", viewer.urls[other])
        result = cli("export", "--to", "otel", training.folder / "graphlog-runs")
        assert result.returncode == 2
        assert f"OTEL_EXPORTER_OTLP_PROTOCOL={PROTOCOLS[other]}" in result.stderr
