import gzip
import json

import pytest

from graphlog.analysis.profile.executions import Executions
from graphlog.logs import profiler_trace
from graphlog.logs.profiler_trace import find_traces, read_trace
from graphlog.runtime.errors import GraphlogError


def event(cat, name, ts, dur, tid=1, **args):
    return {
        "ph": "X",
        "cat": cat,
        "name": name,
        "ts": ts,
        "dur": dur,
        "pid": 7,
        "tid": tid,
        "args": args,
    }


EVENTS = [
    event("kernel", "gemm", 50, 9.5, tid="stream 7", correlation=11),
    event("gpu_memset", "Memset", 45, 1, tid="stream 7", correlation=10),
    event("cuda_runtime", "cudaMemsetAsync", 12, 1, correlation=10),
    event("cuda_runtime", "cudaLaunchKernel", 14, 1, correlation=11),
    event("cpu_op", "aten::mm", 11, 8),
    event("cpu_op", "aten::linear", 10, 10),
    event("cpu_op", "triton_poi_0", 12, 3, tid=2, **{"External id": 5}),
    event("kernel", "triton_poi_0", 60, 2, tid="stream 7", correlation=12, **{"External id": 5}),
    event("kernel", "launched before the profiler started", 1, 2, tid="stream 7", correlation=3),
    event("gpu_user_annotation", "step", 45, 20, tid="stream 7"),
    event("cuda_sync", "Stream Sync", 45, 20, tid="stream 7", correlation=11),
    event("cpu_op", "still open", 30, -1),
    {"ph": "M", "name": "thread_name", "pid": 7, "tid": 1, "args": {"name": "main"}},
]
TEXT = json.dumps({"traceEvents": EVENTS, "distributedInfo": {"rank": 3}}, indent=1).encode()


@pytest.mark.parametrize(
    "content",
    [TEXT, gzip.compress(TEXT), b"\xef\xbb\xbf" + TEXT.replace(b"\n", b"\r\n\r\n")],
    ids=["plain", "gz", "bom"],
)
def test_gpu_work_belongs_to_the_operator_that_launched_it(tmp_path, content):
    (path := tmp_path / "trace.json").write_bytes(content)
    trace = read_trace(path)
    assert (trace.rank, trace.device) == (3, "cuda")
    launched = {
        each.name: [work.name for work in each.gpu_work()]
        for ranges in trace.threads
        for each in ranges
    }
    assert launched == {"aten::linear": ["Memset", "gemm"], "triton_poi_0": ["triton_poi_0"]}
    assert [each.name for each in trace.unlaunched] == ["launched before the profiler started"]
    assert sum(each.dur for each in trace.gpu_work) == 14.5


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT[:-200], "is not whole JSON"),
        (b"", "is not whole JSON"),
        (gzip.compress(TEXT)[:-30], "the compressed data is damaged"),
        (b'{"samples": []}', "is not a trace from torch.profiler"),
        (b'{"traceEvents": [{"ts": "soon"}]}', "is not a trace from torch.profiler"),
        (b'{"v":1,"event":"run.started"}\n', "is a graphlog log; the profiler's trace comes first"),
    ],
    ids=["cut", "empty", "cut gz", "other JSON", "wrong type", "a log"],
)
def test_a_damaged_or_foreign_file_is_refused_with_the_cause(tmp_path, content, message):
    (path := tmp_path / "trace.json").write_bytes(content)
    with pytest.raises(GraphlogError, match=message):
        read_trace(path)


def test_a_trace_past_the_limits_is_refused(tmp_path, monkeypatch):
    nested = [event("user_annotation", "level", depth, 1000 - 2 * depth) for depth in range(300)]
    (path := tmp_path / "trace.json").write_text(json.dumps({"traceEvents": nested}))
    with pytest.raises(GraphlogError, match="nested more than 200 deep"):
        Executions(read_trace(path), {})
    monkeypatch.setattr(profiler_trace, "MAX_TRACE_BYTES", 1000)
    with pytest.raises(GraphlogError, match="profile fewer steps"):
        read_trace(path)


def test_a_folder_gives_each_trace_once(tmp_path):
    with pytest.raises(GraphlogError, match="export_chrome_trace"):
        find_traces(tmp_path)
    for name in ("0.json", "0.json.gz", "1.JSON.GZ", "._0.json", "notes.txt"):
        (tmp_path / name).touch()
    assert [path.name for path in find_traces(tmp_path)] == ["0.json", "1.JSON.GZ"]
