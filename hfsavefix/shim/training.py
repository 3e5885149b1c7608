"""The wrappers of `Trainer.__init__` and `train`, and of the functions with which a resume skips batches."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers import Trainer

from hfsavefix import bugs, context
from hfsavefix.errors import SaveError, describe
from hfsavefix.model import wrappers
from hfsavefix.resume import distributed_optimizer
from hfsavefix.saving import history
from hfsavefix.shim import hooks, preloading, registry, unwrapping
from hfsavefix.shim.table import During
from hfsavefix.training import run as runs
from hfsavefix.training.run import TrainingRun
from hfsavefix.training.signals import Terminated


def init(wrapped: Callable, trainer: Any, model: Any = None, *args: Any, **kwargs: Any) -> None:
    settings = args[0] if args else kwargs.get("args")
    with (
        distributed_optimizer.accepted(model, settings)
        if registry.is_on("safe-checkpoint")
        else contextlib.nullcontext()
    ):
        if registry.is_on("ddp-unwrap") and unwrapping.is_only_replicated_or_compiled(model):
            unwrapping.init_with_the_bare_model(wrapped, trainer, model, *args, **kwargs)
        else:
            wrapped(trainer, model, *args, **kwargs)


def train(
    wrapped: Callable, trainer: Trainer, resume_from_checkpoint: object = None, *args: object, **kwargs: object
) -> object:
    options, has_begun = registry.options, False

    def upstream(run: TrainingRun) -> object:
        nonlocal has_begun
        has_begun = True
        return wrapped(trainer, run.plan.argument, *args, **kwargs)

    try:
        return _train(TrainingRun(trainer, resume_from_checkpoint, options, registry.active_fixes()), upstream)
    except Exception as error:
        if has_begun or not (bugs.is_a_bug(error) and (options.auto_resume or options.mirror)):
            raise
        # Stock would start afresh, and rotate the run's checkpoints away.
        raise SaveError(
            f"a bug in hfsavefix has raised {describe(error)} before training. Please report it. To go on, drop "
            "auto_resume and mirror, and pass resume_from_checkpoint."
        ) from error


def _train(run: TrainingRun, upstream: Callable[[TrainingRun], object]) -> object:
    if run.trainer.model is not None:
        history.note_training(run.trainer.model, run.trainer)
        with bugs.optional("import what the last save will need"):
            preloading.for_the_end_of(run.trainer, run.options)
    try:
        with hooks.installed(During.TRAINING, run):
            return run.train(functools.partial(upstream, run))
    except Terminated:
        registry.until_revert.enter_context(hooks.installed(During.EXIT, run))
        if run.auto_resume:
            registry.until_revert.callback(run.auto_resume.handlers.remove)
        raise


def skip_first_batches(wrapped: Callable, dataloader: object, num_batches: int = 0, **newer: object) -> object:
    def skip(loader: Any) -> object:
        if registry.is_on("xla-fsdp") and _is_an_old_xla_loader(loader):
            rest = type(loader)(wrapped(loader._loader, num_batches, **newer), loader._device)
        else:
            rest = wrapped(loader, num_batches, **newer)
        # Older releases of accelerate forget the epoch, so a resume in a later one reads the first one's order.
        if registry.is_on("safe-checkpoint") and hasattr(rest, "iteration") and hasattr(loader, "iteration"):
            rest.iteration = loader.iteration
        return rest

    run = runs.of(context.current().trainer)
    if run and run.position and run.position.is_resuming(dataloader):
        return run.position.skip_batches(skip, num_batches)
    return skip(dataloader)


def get_dataloader_sampler(wrapped: Callable, dataloader: Any) -> Any:
    """Shown no sampler, a resuming Trainer starts each past epoch, and so draws the seeds that the first run drew."""
    sampler = wrapped(dataloader)
    return None if _is_an_old_xla_loader(dataloader) and type(sampler) is torch.utils.data.RandomSampler else sampler


def _is_an_old_xla_loader(dataloader: Any) -> bool:
    """Returns whether it is that of accelerate before 0.34, which cannot skip its batches."""
    return wrappers.is_a(dataloader, "accelerate", "MpDeviceLoaderWrapper") and not hasattr(dataloader, "dataloader")
