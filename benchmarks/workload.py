"""The benchmarks' model: Llama, width 1024. At scale 1 it has 32 layers and 427M parameters."""

import ctypes
import dataclasses

import torch
import transformers

from hfsavefix.selftest import training

LAYERS = 32
FLOAT32_UP_TO = 3  # in scale


def release_freed_memory():
    ctypes.CDLL(None).malloc_trim(0)


def trained(setup, scale, train_all=False, **overrides):
    """The Trainer after one step, and the bytes of the largest tensor.

    Ten times the model fits in 24 GiB, beside stock's copy, only in bf16 and without gradients.
    """
    family, experts = ("Mixtral", 8) if setup.model == "mixtral" else ("Llama", 1)
    config = getattr(transformers, f"{family}Config")(
        vocab_size=8000,
        hidden_size=1024,
        intermediate_size=2816,
        num_hidden_layers=max(round(LAYERS * scale / experts), 1),
        num_attention_heads=8,
        use_cache=False,
        architectures=[f"{family}ForCausalLM"],
    )
    is_zero = setup.backend == "zero3"
    with torch.device("meta"):
        model = getattr(transformers, f"{family}ForCausalLM")(config)
    model.to(torch.bfloat16 if is_zero or scale > FLOAT32_UP_TO else torch.float32)
    largest = max(parameter.nbytes for parameter in model.parameters())
    model.to_empty(device="cpu")  # untouched pages, so that each rank pays only for its shards
    if is_zero:  # DeepSpeed broadcasts the whole model before it shards it; let that touch one tensor's pages
        shared = torch.zeros(largest // 2, dtype=torch.bfloat16)
        for parameter in model.parameters():
            parameter.data = shared[: parameter.numel()].view(parameter.shape)
    for layer in model.model.layers:  # or the heap keeps what each all-gather freed, and 24 GiB run out
        layer.register_forward_hook(lambda *_: release_freed_memory())
    for name, parameter in model.named_parameters():
        parameter.requires_grad = train_all or name == "model.norm.weight"
    setup = dataclasses.replace(setup, args={"bf16": is_zero, "max_steps": 1, "per_device_train_batch_size": 1})
    trainer = training.build(setup, "", model=model, **overrides)
    trainer.add_callback(Randomise(trainer))
    trainer.train()
    return trainer, largest


class Randomise(transformers.TrainerCallback):
    """Zeros would flatter the disk."""

    def __init__(self, trainer):
        self.trainer = trainer

    def on_train_begin(self, *args, **kwargs):
        noise = torch.randn(2**20) / 50
        for buffer in self.trainer.model.buffers():
            buffer.fill_(1)
        for parameter in self.trainer.model.parameters():
            shard = getattr(parameter, "ds_tensor", getattr(parameter, "_local_tensor", parameter))
            for part in shard.data.view(-1).split(len(noise)):
                part.copy_(noise[: len(part)])
