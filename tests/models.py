"""Tiny Hugging Face models, built from configs."""

import torch
import transformers as hf

_TEXT = {"vocab_size": 32, "use_cache": False, "bos_token_id": 1, "eos_token_id": 2}
_LAYERS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, **_TEXT}
_BUILDERS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(intermediate_size=16, **_LAYERS)),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**_LAYERS)),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(intermediate_size=16, **_LAYERS)),
    "bloom": lambda: hf.BloomForCausalLM(hf.BloomConfig(**_LAYERS)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(
            d_model=16,
            d_kv=8,
            d_ff=16,
            num_layers=1,
            num_heads=2,
            decoder_start_token_id=0,
            **_TEXT,
        )
    ),
    "resnet": lambda: hf.ResNetForImageClassification(
        hf.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[2])
    ),
}


def train_step(name, checkpointing=False):
    model = _BUILDERS[name]().train()
    if name == "resnet":
        inputs = {"pixel_values": torch.randn(2, 3, 16, 16)}
    else:
        ids = torch.randint(3, 32, (2, 6))
        inputs = {"input_ids": ids, "labels": ids}
    forward = model
    if checkpointing and name == "resnet":

        def forward(**inputs):
            return torch.utils.checkpoint.checkpoint(
                lambda: model(**inputs).logits, use_reentrant=False
            )
    elif checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    # Left unset, a warning breaks the graph.
    model.loss_type = "ForMaskedLM" if name == "bert" else "ForCausalLM"
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        output = torch.compile(forward, backend="aot_eager")(**inputs)
    (output if isinstance(output, torch.Tensor) else output[0]).sum().backward()
