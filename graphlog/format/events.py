"""Every event and field, declared once.

The JSON Schema, the reader's validation, the SQL columns and the tables in docs/events.md come from
here.
"""

from dataclasses import dataclass
from typing import Annotated, Any, TypedDict

FORMAT_VERSION = 1

Labels = dict[str, Any]


class Place(TypedDict, total=False):
    """A place in forward code, and the labels in force there."""

    custom: Labels
    module: str
    module_class: str
    file: str
    line: int


class Owner(Place, total=False):
    """The place that really caused a node."""

    # If that is one of several modules, or one module with several paths: all of them.
    modules: list[str]


class Relative(Place, total=False):
    """Another node, with its attribution at the time."""

    graph: str
    node: str
    target: str
    lost_by: str  # the pass that had already taken this attribution from it


class _Storage(TypedDict):
    name: str  # the node, input or buffer that it belongs to
    kind: str  # `activation`, `weight_cast`, `parameter` (or buffer) or `input`


class Storage(_Storage, total=False):
    """The memory under a tensor, which its views share."""

    bytes: int  # at the traced sizes; absent when unknown
    expression: str  # for the bytes, if they depend on a dynamic size


class _GraphTensor(Place):
    node: str
    target: str
    made_by: str  # the op that allocates the storage
    shape: list[int | str]
    dtype: str
    device: str
    storage: Storage
    readers: list[str]


class GraphTensor(_GraphTensor, total=False):
    """A forward value that the backward needs, with its node's own attribution."""

    output: int  # its position among the outputs of the forward graph


class _TensorList(TypedDict):
    length: int  # the number of events about tensors that follow


class TensorList(_TensorList, total=False):
    """What applies to all the tensors that are listed for one graph."""

    replaces: list[str]  # the graphs that a pass made this one from
    hooks: bool  # saved-tensor hooks were active, which can move or drop the tensors


class LiveTensor(TypedDict):
    node: str  # the node that makes it, by its name in the joint graph
    bytes: int
    kind: str  # parameters, inputs, activations, gradients or temporaries


# The `kernel` of a call to a C++ template, such as flex attention. A profiler trace does not show
# its own name.
CPP_TEMPLATE = "cpp_template"


class Call(TypedDict, total=False):
    """One call that a graph's generated code makes.

    With neither name, a profiler may show it as any operators.
    """

    kernel: str  # a kernel that Inductor generated
    operator: str  # an operator, as the profiler names it
    nodes: list[str]  # the nodes that it computes
    flops: int  # by torch.utils.flop_counter, if it has any and its sizes are static
    subgraph: str  # the id of the graph that it runs, exactly once


# `pass` is a keyword, which a class body cannot declare.
_Pass = TypedDict("_Pass", {"pass": Annotated[str, "The pass responsible"]}, total=False)


class Event(_Pass, total=False):
    """One line of the log. A field has the same type in every event."""

    v: Annotated[int, "Format version"]
    ts: Annotated[int, "Microseconds since the epoch"]
    event: Annotated[str, "The event's name"]
    artifact: Annotated[
        str,
        "The artifact that the event belongs to; `run` for the lines about the recording itself",
    ]
    run: Annotated[str, "The run's id, shared by all its processes"]
    rank: Annotated[int, "Distributed rank, 0 outside a distributed job"]
    pid: Annotated[int, "Process id"]
    trace_id: Annotated[str, "OpenTelemetry trace id"]
    span_id: Annotated[str, "The span that holds this event"]
    parent_span_id: Annotated[
        str, "The parent of `span_id`, on lines that open a span or are about a node"
    ]
    compile_id: Annotated[str, "The compile, as PyTorch prints it, without the attempt"]

    # The recording
    versions: Annotated[dict[str, str], "Versions of graphlog, torch and Python"]
    command: Annotated[list[str], "The program and the names of its options, with `***` for values"]
    settings: Annotated[dict[str, Any], "The settings in force"]
    trace: Annotated[str, "A profiler trace, by its path within the run's folder"]
    steps: Annotated[list[int], "Which turns of the loop were profiled, counted from 1"]
    live_tensors: Annotated[list[LiveTensor], "The tensors that are alive at a graph's peak"]
    peak_node: Annotated[str, "The node that runs at the peak"]
    host: Annotated[str, "Host name"]
    world_size: Annotated[int, "Number of ranks, where the launcher says"]
    sampled: Annotated[bool, "Whether the parent span was sampled; absent without a parent"]
    trace_state: Annotated[str, "The parent span's W3C `tracestate`"]
    link: Annotated[str, "The application's span that was current, as a W3C `traceparent`"]
    restart: Annotated[int, "How often the launcher has restarted the workers"]
    daemonic: Annotated[
        bool, "The process is a daemonic worker, which its parent may end before `run.finished`"
    ]
    counts: Annotated[dict[str, int], "Events by name, or verdicts by kind"]
    dropped: Annotated[
        int, "The events that this log lacks, because they were lost or could not be made"
    ]
    dropped_by: Annotated[dict[str, int], "The events that were lost, by exporter or probe"]
    filtered: Annotated[int, "Events left out by the `events` and `modules` settings"]
    message: Annotated[str, "Text for people"]
    level: Annotated[str, "Log level"]
    logger: Annotated[str, "The logger's name"]

    # Compiles and graphs
    function: Annotated[str, "The function being compiled"]
    function_module: Annotated[str, "The Python module that defines `function`"]
    compiled_module: Annotated[
        str, "The path of the module in which `function` runs; absent for the whole model"
    ]
    module_aliases: Annotated[list[list[str]], "The paths of each module that has several"]
    reusable_by: Annotated[
        list[str], "Modules like `compiled_module`, which run the same graphs if the guards pass"
    ]
    phase: Annotated[str, "A step of the compile, such as `aot_autograd` or `inductor`"]
    error: Annotated[str, "The exception that ended the step"]
    fallback_reason: Annotated[str, "Why Dynamo gave up on the function, which then runs eagerly"]
    cache: Annotated[str, "`dynamo`, `aot_autograd` or `fx_graph`"]
    cache_key: Annotated[str, "The key that was looked up in the cache"]
    graph: Annotated[str, "One id per traced graph, unique within a process"]
    purpose: Annotated[str, "What the graph is for: see [Graphs](#graphs)"]
    parent_graph: Annotated[str, "The graph that was being traced when this one began"]
    joint: Annotated[str, "The graph that the copy step was called on"]
    subgraph: Annotated[
        str, "The node's path within the joint module, empty for the joint graph itself"
    ]
    subgraphs: Annotated[
        dict[str, str], "The graphs that a `make_fx` graph ended up holding, by path"
    ]
    node_count: Annotated[int, "Number of nodes"]

    # A node
    node: Annotated[str, "The node's name"]
    op: Annotated[str, "The FX opcode"]
    target: Annotated[str, "What the node calls"]
    inputs: Annotated[list[str], "The nodes that the node reads"]
    seq_nr: Annotated[int, "The node's `seq_nr`"]
    module: Annotated[str, "The innermost module's path; after a copy, the donor's"]
    module_class: Annotated[str, "The class of `module`"]
    file: Annotated[str, "The innermost source file outside PyTorch"]
    line: Annotated[int, "The line in `file`"]
    text: Annotated[str, "The source text of `line`"]
    custom: Annotated[Labels, "The labels at that moment"]
    inferred_fields: Annotated[
        list[str], "`module` or `line`, where graphlog found it out and the node lacks it"
    ]
    origin_graph: Annotated[str, "The graph of `origin_node`"]
    origin_node: Annotated[str, "The node that was being interpreted when this one was made"]

    # PyTorch's decisions
    source: Annotated[str, "Where the number or the metadata came from"]
    inherited: Annotated[list[str], "The fields copied from the tracing context"]
    tag: Annotated[str, "The node's `partitioner_tag`"]
    dead: Annotated[bool, "No output or side effect depends on the node"]
    from_node: Annotated[
        str, "The donor, replay node, winner of a duplicate number, or a copy's original"
    ]
    from_graph: Annotated[str, "The graph of `from_node`, if it is a different graph"]
    from_module: Annotated[str, "The replay node's module"]
    fields: Annotated[list[str], "The metadata fields that were written or have changed"]
    overwritten: Annotated[dict[str, Any], "The values that were replaced, by field"]
    reason: Annotated[
        str, "Why the node was passed over or erased, the cache not used, or the graph read again"
    ]
    old_name: Annotated[str, "The node's name before, or in the AOT backward graph"]
    aot_id: Annotated[int, "The AOTAutograd graph's id"]
    reuse: Annotated[int, "How often the AOT backward graph had been inlined before"]
    what: Annotated[str, "The piece of tracing state that leaked"]
    left_by: Annotated[str, "The graph whose trace left it; absent when unknown"]
    thread: Annotated[str, "The thread that set the leaked state"]
    leaked: Annotated[Labels, "The labels that leaked"]

    # Evidence of ownership
    grad_fn: Annotated[str, "The autograd node that was running"]
    grad_fn_seq_nr: Annotated[int, "The sequence number of `grad_fn`"]
    role: Annotated[
        str, "`backward`, `accumulation`, `recompute` or `inner_backward`; absent on forward nodes"
    ]
    owner: Annotated[Place, "The forward code that really made this node; absent when unknown"]
    written: Annotated[Labels, "Labels set by the backward code itself"]
    kept: Annotated[
        list[str], "Keys of labels that the node rightly has although its owner lacks them"
    ]
    foreign_labels: Annotated[
        list[str], "Keys of labels that came from code which the node is no part of"
    ]
    wrong: Annotated[list[str], "Which of `custom`, `module` and `line` differ from the owner's"]
    seen_in: Annotated[Place, "The module or line of a forward node, where PyTorch records less"]
    in_function: Annotated[
        bool, "The donor lies inside the forward() of the autograd.Function that owns the node"
    ]
    before: Annotated[Place, "The node's attribution before the change"]
    after: Annotated[Place, "The node's attribution after the change"]

    # Passes
    compile_stage: Annotated[
        str, "The part of the pipeline, such as `post_grad`; `user` under `watch_pass`"
    ]
    pass_function: Annotated[str, "The user's function or class behind a custom pass"]
    made_by: Annotated[str, "The function, file and line that made the node"]
    replaced: Annotated[list[Relative], "The nodes that the node replaced or stands for"]
    replaced_count: Annotated[int, "The number of replaced nodes, if `replaced` was cut"]
    into: Annotated[Relative, "The node that does this node's work from now on"]
    lost: Annotated[
        list[str], "What the node lacks and should have had: `custom`, `module`, `line`"
    ]
    old_target: Annotated[str, "What the node called before"]
    labelled: Annotated[
        dict[str, dict[str, int]], "Computing nodes by label key and by the JSON text of the value"
    ]
    kernel: Annotated[str, "The generated or external kernel"]
    generated_by: Annotated[str, "What wrote the code that runs the graph: `inductor` or `fx`"]
    graph_calls: Annotated[
        list[Call], "The calls that the graph's code makes, in order, each with its nodes"
    ]

    # Memory
    tensor_list: Annotated[
        TensorList, "How many tensors are listed for the graph, and what applies to them all"
    ]
    graph_tensor: Annotated[
        GraphTensor, "The node, shape, dtype, device and storage of a tensor, and its readers"
    ]
    output_storages: Annotated[
        list[Storage | None], "The storage of each output of the forward graph, in order"
    ]
    symbol_values: Annotated[dict[str, int], "The traced value of each dynamic size, by its symbol"]


ENVELOPE = ("v", "ts", "event", "artifact", "run", "rank", "pid")
NODE = ("graph", "node", "op", "target")


@dataclass(frozen=True)
class Kind:
    name: str
    artifact: str
    when: str
    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()


_EVIDENCE = ("grad_fn", "grad_fn_seq_nr", "role", "owner", "written", "kept", "foreign_labels")
_MADE = ("inferred_fields", "seen_in", "before", "origin_graph", "origin_node", *_EVIDENCE)
_CHANGE = (*NODE, "pass", "compile_stage")
_WHERE = ("subgraph", "pass_function")
_LOSS = ("replaced", "replaced_count", "lost")
_VERDICT = ("joint", "subgraph", "tag", "dead", *_EVIDENCE)

KINDS = {
    kind.name: kind
    for kind in (
        Kind("run.started", "run", "A process's first line",
             ("versions", "command", "settings", "host"),
             ("world_size", "restart", "daemonic", "sampled", "trace_state")),
        Kind("run.finished", "run", "A process's last line, on a clean exit",
             ("counts", "dropped", "filtered"), ("dropped_by",)),
        Kind("steps.profiled", "annotation", "`run --profile` has written a profiler trace",
             ("trace", "steps")),
        Kind("log.capped", "run", "The file reached `max_size`; later events are only counted",
             ("message",)),
        Kind("probe.failed", "run", "A probe could not attach or raised, so events are missing",
             ("message",)),
        Kind("compile.started", "annotation", "Dynamo starts on a frame",
             ("function", "file", "line"),
             ("function_module", "compiled_module", "reusable_by", "link")),
        Kind("compile.finished", "annotation", "The compile ends", (),
             ("module_aliases", "error", "fallback_reason")),
        Kind("phase.started", "annotation", "One of PyTorch's timed steps starts", ("phase",)),
        Kind("phase.finished", "annotation", "The phase ends", ("phase",), ("error",)),
        Kind("cache.hit", "annotation", "A compile is served without tracing", ("cache",),
             ("cache_key", "custom")),
        Kind("cache.missed", "annotation", "A cache lookup missed or was bypassed",
             ("cache", "reason"), ("cache_key", "custom")),
        Kind("graph.started", "annotation", "A trace starts", ("graph", "purpose"),
             ("parent_graph",)),
        Kind("graph.finished", "annotation", "The trace ends", ("graph", "purpose", "node_count"),
             ("error", "subgraphs")),
        Kind("source.seen", "annotation", "A source line is first named in a trace",
             ("file", "line", "text")),
        Kind("node.created", "annotation", "A node is traced and given no `seq_nr`",
             (*NODE, "inputs"), _MADE),
        Kind("seq_nr.assigned", "annotation", "A node is traced and given a `seq_nr`",
             (*NODE, "inputs", "seq_nr", "source", "inherited"), _MADE),
        Kind("gradient_acc.tagged", "annotation", "A node is marked `is_gradient_acc`", NODE,
             _EVIDENCE),
        Kind("copy.started", "annotation", "The forward-to-backward copy step starts",
             ("joint", "node_count")),
        Kind("meta.indexed", "annotation",
             "The copy step takes a forward node as the donor for its `seq_nr`", (*NODE, "seq_nr"),
             _VERDICT),
        Kind("meta.copied", "annotation", "Metadata moves from one node to another",
             (*NODE, "source", "fields", "overwritten"),
             ("from_node", "from_graph", "from_module", "in_function", "wrong", *_VERDICT)),
        Kind("meta.skipped", "annotation", "The copy step passes a node over", (*NODE, "reason"),
             ("from_node", "from_graph", *_VERDICT)),
        Kind("copy.finished", "annotation", "The copy step ends", ("joint", "counts"), ("error",)),
        Kind("meta.repaired", "annotation", "Repair corrects a node",
             (*NODE, "fields", "before", "after"), ("joint", "subgraph", *_EVIDENCE)),
        Kind("node.updated", "annotation",
             "A graph is read again, and a node is no longer as it was logged", (*NODE, "fields"),
             ("before", "old_name", "inputs", "joint", "subgraph", *_EVIDENCE)),
        Kind("node.inserted", "annotation",
             "A graph is read again, and has a node that no tracer made", (*NODE, "inputs"),
             ("replaced", "joint", "subgraph")),
        Kind("node.removed", "annotation", "A graph is read again, and a node is gone", NODE,
             ("joint", "subgraph")),
        Kind("graph.reread", "annotation",
             "A `make_fx` graph is read again for the first time, or has changed",
             ("graph", "purpose", "reason", "counts")),
        Kind("node.renamed", "annotation", "Compiled autograd inlines an AOT backward node",
             (*NODE, "old_name", "aot_id", "reuse"), ("inputs",)),
        Kind("state.leaked", "annotation", "A trace sees tracing state that it did not set",
             ("graph", "what"), ("left_by", "thread", "leaked", "node")),
        Kind("tensors.listed", "annotation",
             "The partitioner, `make_fx` or a watched pass is done with a graph that has a "
             "backward",
             ("graph", "purpose", "tensor_list"), ("pass", "symbol_values")),
        Kind("tensor.saved_for_backward", "annotation",
             "The graph keeps a tensor from its forward for its backward",
             ("graph", "graph_tensor")),
        Kind("tensor.recomputed_in_backward", "annotation",
             "The backward computes a forward value again", ("graph", "graph_tensor")),
        Kind("peak.predicted", "annotation", "The most memory that a forward or backward holds",
             ("phase", "generated_by", "peak_node", "live_tensors")),
        Kind("outputs.allocated", "annotation",
             "Inductor has laid out the outputs of the forward graph just listed",
             ("output_storages",), ("symbol_values",)),
        Kind("symbols.traced", "annotation",
             "A graph with dynamic sizes is about to be looked up in a cache", ("symbol_values",)),
        Kind("grad_fn.entered", "grad_fn", "PyTorch's tracing state enters an autograd node", (),
             ("grad_fn", "grad_fn_seq_nr", "graph")),
        Kind("grad_fn.left", "grad_fn", "PyTorch's tracing state leaves an autograd node", (),
             ("grad_fn", "grad_fn_seq_nr", "graph")),
        Kind("node.added", "passes", "A pass makes a node", (*_CHANGE, "inputs"),
             (*_WHERE, *_LOSS, "made_by")),
        Kind("node.copied", "passes",
             "A pass copies a node, as the partitioner does into its two graphs",
             (*_CHANGE, "inputs", "from_graph", "from_node"), (*_WHERE, *_LOSS)),
        Kind("node.erased", "passes", "A pass takes a node out: `replaced`, `fused` or `removed`",
             (*_CHANGE, "reason"), (*_WHERE, "into")),
        Kind("node.merged", "passes", "A pass drops a node for an equal one", (*_CHANGE, "into"),
             _WHERE),
        Kind("meta.changed", "passes",
             "A pass changes a node's labels, module, line, target or name",
             (*_CHANGE, "fields", "before"),
             (*_WHERE, "lost", "old_name", "old_target", *_EVIDENCE)),
        Kind("meta.lost", "passes", "A traced node lacks what the node it stands for had",
             (*_CHANGE, "replaced", "lost"), _WHERE),
        Kind("node.lowered", "passes", "Inductor puts a node into a kernel", (*NODE, "kernel"),
             ("subgraph",)),
        Kind("code.generated", "passes", "Inductor or FX writes the code that runs a graph",
             ("graph", "purpose", "generated_by", "graph_calls"), ("subgraph",)),
        Kind("pass.ran", "passes", "A watched pass ends", ("pass", "compile_stage", "counts"),
             ("pass_function", "error")),
        Kind("stage.reached", "passes", "A stage is done with a graph",
             ("compile_stage", "graph", "purpose", "node_count", "labelled"), ("pass",)),
        Kind("torch.log", "torch:NAME", "PyTorch logs to one of its own artifacts",
             ("message", "level", "logger")),
    )
}  # fmt: skip


def verdict_of(event: Event) -> str | None:
    """`indexed`, `copied` or the reason for a skip; None for a line that is no verdict of the copy
    step.
    """
    name = event["event"]
    if name == "meta.skipped":
        return event.get("reason", "unknown")
    if name == "meta.copied":
        return "copied" if event.get("source") == "forward_node" else None
    return "indexed" if name == "meta.indexed" else None
