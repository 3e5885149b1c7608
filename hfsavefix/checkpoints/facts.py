"""What a record says of a live run."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from hfsavefix.model import names, optimizers, wrappers


def backend_of(accelerator: Any, model: object = None) -> str:
    """Returns the backend's name, as records have it."""
    if getattr(model, "is_distributed_loading_by_transformers", False):  # by a `DistributedConfig`
        return "distributed"
    kind, state = accelerator.distributed_type.value, accelerator.state
    if kind == "DEEPSPEED":
        return f"zero{state.deepspeed_plugin.zero_stage}"
    if kind == "FSDP":
        return f"fsdp{getattr(state.fsdp_plugin, 'fsdp_version', 1)}"
    return "xla" if kind in ("XLA", "TPU") else "ddp" if accelerator.num_processes > 1 else "single"


def splits_batches(trainer: Any) -> bool:
    """Returns whether the ranks share each batch, instead of having one each."""
    return bool(trainer.accelerator.split_batches)


def replicas_of(trainer: Any) -> int:
    """Returns how many batches the ranks take at once. Those that share a layer or a sequence take one together."""
    args = trainer.args
    if splits_batches(trainer):
        return 1
    if not hasattr(trainer, "get_total_train_batch_size"):
        return args.world_size
    rows = trainer._train_batch_size * args.gradient_accumulation_steps
    return max(trainer.get_total_train_batch_size(args) // rows, 1)


def global_batch(trainer: Any, batch_size: int) -> int:
    """Returns the rows of one step, over all ranks."""
    return int(batch_size * trainer.args.gradient_accumulation_steps * replicas_of(trainer))


def loaders_batch_size(trainer: Any) -> int:
    """Returns the batch size with which the training loop's loader was made, or 0 if it does not show one."""
    loader = trainer.callback_handler.train_dataloader
    if wrappers.is_a(getattr(loader, "dataset", None), "accelerate", "IterableDatasetShard"):
        loader = loader.dataset
    while getattr(loader, "batch_sampler", None) is not None:
        loader = loader.batch_sampler
    size = getattr(loader, "batch_size", None)
    return size if isinstance(size, int) else 0


def parameter_names(model: nn.Module, optimizer: object) -> list[list[str | None]]:
    """Returns the names of the optimizer's parameters, by group. One that is not the model's has None."""
    parameters = dict(wrappers.bare(model).named_parameters())
    known = {id(each): name for name, each in names.without_wrappers(parameters, parameters.keys()).items()}
    return [[known.get(id(parameter)) for parameter in group] for group in optimizers.groups_of(optimizer)]


@torch.no_grad()
def has_nan(models: Iterable[nn.Module]) -> bool:
    """Looks at this rank's part of what is trained. An infinite weight may be a mask, and does not count."""
    maxima: dict[torch.device, list[torch.Tensor]] = {}
    for parameter in (each for model in models for each in model.parameters() if each.requires_grad):
        part = getattr(parameter, "ds_tensor", getattr(parameter, "_local_tensor", parameter))
        is_plain = type(part) in (torch.Tensor, nn.Parameter) and part.layout == torch.strided and not part.is_meta
        if is_plain and part.numel() and part.is_floating_point() and part.element_size() > 1:
            maxima.setdefault(part.device, []).append(part.max().float())  # NaN reaches it
    return any(bool(torch.stack(values).isnan().any()) for values in maxima.values())  # one wait for each device
