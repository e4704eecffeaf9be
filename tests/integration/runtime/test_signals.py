"""What a job's signal handler raises reaches the job, wherever in our code Python happens to run
it.
"""

import bdb
import json
import sys

import pytest
import torch

import graphlog
from support import script, warnings_in


def test_quitting_the_debugger_in_a_probe_stops_the_job():
    class QuitsInAProbe(bdb.Bdb):
        def user_line(self, frame):
            if frame.f_code.co_name == "_created":
                self.set_quit()

    debugger, before = QuitsInAProbe(), sys.gettrace()
    with graphlog.capture():
        try:
            assert debugger.runcall(torch.fx.symbolic_trace, torch.nn.ReLU()) is None
        finally:
            sys.settrace(before)


# Python runs a handler where a function begins and where a C function returns. This signals at each
# such place of ours.
SWEEP = """
    import inspect, json, signal, sys
    import torch, graphlog
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.traceback import annotate, preserve_node_meta

    graphlog.register_artifact("mine", "")
    log = graphlog.get_artifact_logger(__name__, "mine")
    OURS = (graphlog.__path__[0], sys.modules["graphlog_exporters"].__path__[0])
    Stop = eval(sys.argv[1])
    tried, sent, swallowed = set(), [], []

    def handler(number, frame):
        raise Stop

    def at_a_new_place(frame, event, arg):
        place = frame.f_code.co_filename, frame.f_lineno
        if frame.f_code.co_flags & inspect.CO_GENERATOR:
            return  # it may be closing, and Python only prints what is raised then
        if (event, frame.f_code.co_name) == ("call", "_end"):
            return  # no clean-up can guard its own first step
        if event in ("call", "c_return") and place[0].startswith(OURS) and place not in tried:
            tried.add(place), sent.append(place)
            signal.raise_signal(signal.SIGUSR1)

    def train(x):
        with annotate({"stage": [0]}):
            y = x.sin()
        return torch.autograd.grad(y.sum(), x)

    def job():
        log.info("step", sizes=[1, 2])
        with preserve_node_meta():
            return make_fx(train)(torch.ones(2, requires_grad=True)).code

    signal.signal(signal.SIGUSR1, handler)
    first = job()
    while not tried or sent:
        sent.clear()
        sys.setprofile(at_a_new_place)
        try:
            job()
            swallowed += sent
        except BaseException as error:  # PyTorch may trip over a trace that has hardly begun
            assert Stop in (type(error), type(error.__context__))
        sys.setprofile(None)
    with graphlog.capture() as run:
        same = job() == first
    owners = [event["owner"].get("custom") for event in run.events if event.get("node") == "cos"]
    purposes = {event["purpose"] for event in run.events if "purpose" in event}
    nested = [event for event in run.events if "parent_graph" in event]
    print(json.dumps([len(tried), swallowed, [same, owners, sorted(purposes), nested]]))
"""


@pytest.mark.parametrize(
    ("error", "export"), [("TimeoutError", "json"), ("SystemExit", "json,console")]
)
@pytest.mark.release
def test_no_place_swallows_it_and_the_next_trace_is_recorded_as_usual(tmp_path, error, export):
    done = script(tmp_path, SWEEP, error, GRAPHLOG="annotation,mine", GRAPHLOG_EXPORT=export)
    assert done.returncode == 0, done.stderr[-3000:]
    places, swallowed, afterwards = json.loads(done.stdout)
    assert places > 200
    assert swallowed == []
    assert {"was interrupted" in warning for warning in warnings_in(done.stderr)} == {True}
    assert afterwards == [True, [{"stage": [0]}], ["make_fx"], []]
