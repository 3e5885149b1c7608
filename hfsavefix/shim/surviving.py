"""The wrappers of `auto_resume` and `mirror`. None is installed without one of those options."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import wrapt
from transformers import Trainer

from hfsavefix import bugs, trainers
from hfsavefix.errors import SaveError, describe
from hfsavefix.log import warn_once
from hfsavefix.mirror import mirror as mirrors
from hfsavefix.mirror.of_trainer import MirroredRun, mirrored
from hfsavefix.ranks.voting import ranks_that
from hfsavefix.shim import registry
from hfsavefix.shim.preemption import around_a_save
from hfsavefix.shim.proxies import FunctionProxy
from hfsavefix.training import auto_resume as automatic
from hfsavefix.training import preflight, save_at_end, signals


def train(
    wrapped: Callable, trainer: Trainer, resume_from_checkpoint: Any = None, *args: object, **kwargs: object
) -> object:
    with contextlib.ExitStack() as entered:
        try:
            given = _begin(trainer, resume_from_checkpoint, entered)
        except Exception as error:
            if not bugs.is_a_bug(error):
                raise
            # Stock would start afresh, and rotate the run's checkpoints away.
            raise SaveError(
                f"a bug in hfsavefix has raised {describe(error)} before training. Please report it. To go on, drop "
                "auto_resume and mirror, and pass resume_from_checkpoint."
            ) from error
        return wrapped(trainer, given, *args, **kwargs)


def _begin(trainer: Trainer, given: Any, entered: contextlib.ExitStack) -> object:
    """Returns what `train` gets in place of `resume_from_checkpoint`."""
    options = registry.options
    if not trainers.has_stock_checkpoints(trainer) or getattr(trainer, "hp_search_backend", None) is not None:
        raise SaveError("auto_resume and mirror do not serve Neuron, SageMaker or hyperparameter_search. Drop them.")
    _surround_the_override(trainer)
    if options.auto_resume:
        automatic.require_possible(trainer)
    is_the_latest = options.auto_resume and automatic.means_the_latest(trainer, given)
    if options.mirror:
        vote = functools.partial(ranks_that, trainer=trainer)
        run = MirroredRun(trainer, mirrors.of(options.mirror), vote, options.timeout)
        named = Path(given) if given and isinstance(given, (str, os.PathLike)) else None
        run.begin(named, resumes=options.auto_resume or bool(given), is_automatic=options.auto_resume)
        entered.enter_context(mirrored(run, signals.Terminated))
    if options.auto_resume:
        return entered.enter_context(automatic.started(trainer, given, is_the_latest, options.timeout))
    return given


def _surround_the_override(trainer: Trainer) -> None:
    """A subclass's `save_model` may write files of its own, or never call upstream's."""

    def surrounded(wrapped: Callable, trainer: Trainer | None, args: tuple, kwargs: dict[str, Any]) -> object:
        if trainer is None:  # called on the class
            return wrapped(*args, **kwargs)
        given = args[0] if args else kwargs.get("output_dir")
        # It may not be called on every rank, even if the model is sharded.
        with around_a_save(trainer.args.output_dir if given is None else given, trainer, meets=False):
            return wrapped(*args, **kwargs)

    owner = next(kind for kind in type(trainer).__mro__ if "save_model" in vars(kind))
    if not isinstance(vars(owner)["save_model"], wrapt.FunctionWrapper):  # as Trainer's own is by now
        name = f"{owner.__module__}:{owner.__qualname__}.save_model"
        owner.save_model = FunctionProxy(name, vars(owner)["save_model"], surrounded)  # type: ignore[attr-defined]


def save_state(wrapped: Callable, *args: object, **kwargs: object) -> object:
    warn_once("auto_resume and mirror serve only Trainer: accelerate's save_state() is not mirrored or resumed")
    return wrapped(*args, **kwargs)


def start_a_worker(wrapped: Callable, *_: object) -> None:
    """It is a builtin, whose module older releases of wrapt pass on as `self`."""
    wrapped()
    signals.shield_a_worker()


def save_at_the_end(wrapped: Callable, trainer: Trainer, *args: object, **kwargs: object) -> object:
    save_at_end.forget(trainer)
    with preflight.checks(trainer, registry.options, enabled=registry.is_on("safe-write")):
        result = wrapped(trainer, *args, **kwargs)
    if registry.options.save_at_end:
        save_at_end.save(trainer)
    return result
