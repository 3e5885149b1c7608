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


def configured(model, scale):
    """The scale multiplies a Llama's layers, and a Mixtral's experts."""
    family, sizes = "Llama", {"num_hidden_layers": max(round(LAYERS * scale), 1)}
    if model == "mixtral":
        family, sizes = "Mixtral", {"num_hidden_layers": LAYERS // 8, "num_local_experts": max(round(8 * scale), 2)}
    return getattr(transformers, f"{family}Config")(
        vocab_size=8000,
        hidden_size=1024,
        intermediate_size=2816,
        num_attention_heads=8,
        use_cache=False,
        architectures=[f"{family}ForCausalLM"],
        **sizes,
    )


def write_base(model, scale, folder):
    """With values that repeat, since drawing them all takes minutes."""
    config = configured(model, scale)
    with torch.device("meta"):
        model = getattr(transformers, config.architectures[0])(config)
    model.to(torch.bfloat16 if scale > FLOAT32_UP_TO else torch.float32).to_empty(device="cpu")
    randomise(model)
    model.save_pretrained(folder)
    return model


def trained(setup, scale, train_all=False, **overrides):
    """The Trainer after one step, and the bytes of its model.

    Ten times the model fits in 24 GiB, beside stock's copy, only in bf16 and without gradients.
    """
    if setup.backend == "distributed":  # cut as it loads
        if torch.distributed.get_rank() == 0:
            write_base(setup.model, scale, "base")
        torch.distributed.barrier()
        trainer = training.build(setup, "base")
        randomise(trainer.model)  # or its shards are pages of the file
        return trainer, sum(parameter.numel() * parameter.itemsize for parameter in trainer.model.parameters())
    trainer, size = built(setup, scale, train_all, **overrides)
    trainer.add_callback(Randomise(trainer))
    trainer.train()
    return trainer, size


def built(setup, scale, train_all=False, **overrides):
    config = configured(setup.model, scale)
    is_zero = setup.backend.startswith("zero")
    with torch.device("meta"):
        model = getattr(transformers, config.architectures[0])(config)
    model.to(torch.bfloat16 if is_zero or scale > FLOAT32_UP_TO else torch.float32)
    sizes = [parameter.nbytes for parameter in model.parameters()]
    model.to_empty(device="cpu")  # untouched pages, so that each rank pays only for its shards
    if (
        setup.backend == "zero3"
    ):  # DeepSpeed broadcasts the whole model before it shards it; let that touch one tensor's pages
        shared = torch.zeros(max(sizes) // 2, dtype=torch.bfloat16)
        for parameter in model.parameters():
            parameter.data = shared[: parameter.numel()].view(parameter.shape)
    for layer in model.model.layers:  # or the heap keeps what each all-gather freed, and 24 GiB run out
        layer.register_forward_hook(lambda *_: release_freed_memory())
    for name, parameter in model.named_parameters():
        parameter.requires_grad = train_all or name == "model.norm.weight"
    setup = dataclasses.replace(setup, args={"bf16": is_zero, "max_steps": 1, "per_device_train_batch_size": 1})
    return training.build(setup, "", model=model, **overrides), sum(sizes)


class Randomise(transformers.TrainerCallback):
    def __init__(self, trainer):
        self.trainer = trainer

    def on_train_begin(self, *args, **kwargs):
        randomise(self.trainer.model)


def randomise(model):
    """Zeros would flatter the disk."""
    noise = torch.randn(2**20) / 50
    for buffer in model.buffers():
        buffer.fill_(1)
    for parameter in model.parameters():
        shard = getattr(parameter, "ds_tensor", getattr(parameter, "_local_tensor", parameter))
        for part in shard.data.view(-1).split(len(noise)):
            part.copy_(noise[: len(part)])
