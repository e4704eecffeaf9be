"""Profiles three steps of a small model for profile_join.py. Its operators dwarf Python's overhead.

python benchmarks/profile_models.py MODEL BACKEND DEVICE TRACE
"""

import json
import sys
from pathlib import Path

import torch
import transformers as hf
from torch.profiler._utils import map_recorded_events_to_aten_ops_with_stack_trace

BACKENDS = {
    "inductor": {},
    "aot_eager": {"backend": "aot_eager"},
    "cudagraphs": {"mode": "reduce-overhead"},
}
_TEXT = {"vocab_size": 1024, "use_cache": False, "bos_token_id": 1, "eos_token_id": 2}
_LAYERS = {"hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4, **_TEXT}
MODELS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(attn_pdrop=0, embd_pdrop=0, resid_pdrop=0, **_LAYERS)
    ),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(intermediate_size=768, **_LAYERS)),
    "resnet": lambda: hf.ResNetForImageClassification(
        hf.ResNetConfig(
            embedding_size=64, hidden_sizes=[64, 128], depths=[2, 1], layer_type="basic"
        )
    ),
}


def training_step(name, device, **options):
    """Returns a function that runs one compiled step."""
    torch.manual_seed(0)
    model = MODELS[name]().train().to(device)
    if name == "resnet":
        inputs = {
            "pixel_values": torch.randn(16, 3, 128, 128),
            "labels": torch.randint(0, 2, (16,)),
        }
    else:
        model.loss_type = "ForCausalLM"  # left unset, a warning breaks the graph
        ids = torch.randint(3, 1024, (8, 256))
        inputs = {"input_ids": ids, "labels": ids}
    inputs = {key: value.to(device) for key, value in inputs.items()}
    compiled, optimizer = (
        torch.compile(model, **options),
        torch.optim.SGD(model.parameters(), lr=1e-3),
    )

    def step():
        torch.compiler.cudagraph_mark_step_begin()
        compiled(**inputs).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def main(name, backend, device, path):
    torch.fx.experimental._config.enrich_profiler_metadata = True
    step = training_step(name, device, **BACKENDS[backend])
    for _ in range(3):
        step()
    with torch.profiler.profile() as profiler:
        for _ in range(3):
            step()
    profiler.export_chrome_trace(path)
    trace = json.loads(Path(path).read_text())
    # PyTorch's function takes Inductor's range for the range of a node, and raises.
    events = [
        event
        for event in trace["traceEvents"]
        if not event.get("name", "").startswith("## Call Compiled")
    ]
    map_recorded_events_to_aten_ops_with_stack_trace({"traceEvents": events})
    Path(path).write_text(json.dumps(trace))


if __name__ == "__main__":
    main(*sys.argv[1:])
