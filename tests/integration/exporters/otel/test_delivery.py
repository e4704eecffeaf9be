"""Collectors that fail, and the ways to reach one that works."""

import re
import shlex
import shutil
import ssl
import subprocess
import time

import pytest

from collector import Collector, of_lines, of_spans, partial_success
from support import cli, named, read_log, script, warnings_in
from training_scripts import HELLO, LOGGER

TICKS = LOGGER + "for i in range(1000): log.info('tick', i=i)\n"


def failing(collector, how):
    def stall(seconds):
        return lambda number: (collector.closing.wait(seconds), (500, {}, b""))[1]

    return {
        "silent": stall(None),
        "slow": stall(8),
        "429": lambda number: (429, {"retry-after": "3600"}, b""),
        "503": lambda number: (503, {}, b""),
        "redirect": lambda number: (302, {"location": f"{collector.url}/login"}, b""),
        "web page": lambda number: (200, {"content-type": "text/html"}, b"<html>Sign in</html>"),
    }[how]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("refusing", "refused"),
        ("silent", "wait at exit ran out"),
        ("slow", "wait at exit ran out"),
        ("429", "answered 429"),
        ("503", "answered 503"),
        ("redirect", "redirects are not followed"),
        ("web page", "not an OTLP endpoint"),
    ],
)
def test_a_bad_collector_costs_at_most_5_s_at_exit_and_a_replay_sends_the_rest(
    tmp_path, collector, free_port, how, cause
):
    env = collector.env
    if how == "refusing":
        env |= {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port}"}
    else:
        collector.answer = failing(collector, how)
    timed = """
import random, time
random.seed(1)
state, began = random.getstate(), time.monotonic()
graphlog.disable()
print(time.monotonic() - began, random.getstate() == state)
"""
    result = script(tmp_path, TICKS + timed, GRAPHLOG="mine", **env)
    seconds, random_is_untouched = result.stdout.split()
    assert (result.returncode, random_is_untouched) == (0, "True")
    assert float(seconds) < 5
    (warning,) = warnings_in(result.stderr)
    assert cause in warning
    assert "with 1,002 of 1,002 events, were not delivered" in result.stderr
    assert {path for path, _ in collector.requests} <= {"/v1/traces"}
    lines = read_log(tmp_path)
    assert (len(named(lines, "tick")), lines[-1]["dropped"]) == (1000, 0)

    collector.take()
    collector.answer = lambda number: (200, {}, b"")
    assert cli(*shlex.split(re.search("later: graphlog (.*)", result.stderr)[1])).returncode == 0
    assert of_spans(collector.take()) == of_lines(lines)


def test_the_job_runs_on_while_a_request_is_unanswered(tmp_path, collector):
    """The collector answers only once the job has logged again, which it does only once a request
    is in.
    """

    def answer(number):
        (tmp_path / "asked").touch()
        while not (tmp_path / "went on").exists() and not collector.closing.wait(0.01):
            pass
        return 200, {}, b""

    collector.answer = answer
    go_on = """
import time
while not os.path.exists("asked"): time.sleep(0.01)
for i in range(5000): log.info("tock")
open("went on", "w").close()
"""
    result = script(tmp_path, TICKS + go_on, GRAPHLOG="mine", timeout=60, **collector.env)
    assert not warnings_in(result.stderr)
    assert of_spans(collector.take()) == of_lines(read_log(tmp_path))


def test_a_busy_collector_gets_everything_once_and_its_pause_is_kept(tmp_path, collector):
    times = []

    def answer(number):
        times.append(time.monotonic())
        return [(429, {"retry-after": "1"}, b""), (503, {}, b""), (200, {}, b"")][
            min(number, 3) - 1
        ]

    collector.answer = answer
    result = script(tmp_path, TICKS, GRAPHLOG="mine", **collector.env)
    assert not warnings_in(result.stderr)
    assert times[1] - times[0] >= 1
    assert of_spans(collector.take()) == of_lines(read_log(tmp_path))


def test_a_partial_rejection_is_counted_and_not_sent_again(tmp_path, collector):
    collector.answer = lambda number: (
        200,
        {},
        partial_success(2, "too old") if number == 1 else b"",
    )
    result = script(tmp_path, TICKS, GRAPHLOG="mine", **collector.env)
    spans = collector.take()
    assert len({span.id for span in spans}) == len(spans)
    assert "too old" in warnings_in(result.stderr)[0]
    assert (
        f"2 of {len(spans)} spans, with up to 256 of 1,002 events, were not delivered"
        in result.stderr
    )


def test_a_forked_child_sends_its_own_spans_in_the_same_trace(tmp_path, collector):
    fork = """
import multiprocessing
child = multiprocessing.get_context("fork").Process(target=lambda: log.info("child"))
child.start()
child.join()
"""
    script(tmp_path, TICKS + fork, GRAPHLOG="mine", **collector.env)
    spans = collector.take()
    assert of_spans(spans) == of_lines(read_log(tmp_path))
    assert len({span.resource["process.pid"] for span in spans}) == 2
    assert len({span.trace_id for span in spans}) == 1


def test_tls_with_a_private_authority_and_a_client_certificate(tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not on PATH")
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext "
        "subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(
        [*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate)
    tls.load_cert_chain(certificate, key)
    tls.verify_mode = ssl.CERT_REQUIRED
    server = Collector(tls)
    files = {"CERTIFICATE": certificate, "CLIENT_CERTIFICATE": certificate, "CLIENT_KEY": key}
    try:
        untrusted = script(tmp_path, HELLO, GRAPHLOG="mine", **server.env)
        env = server.env | {f"OTEL_EXPORTER_OTLP_{name}": file for name, file in files.items()}
        script(tmp_path, HELLO, GRAPHLOG="mine", **env)
    finally:
        server.close()
    assert "certificate verify failed" in warnings_in(untrusted.stderr)[0]
    assert of_spans(server.take()) == of_lines(read_log(tmp_path))
