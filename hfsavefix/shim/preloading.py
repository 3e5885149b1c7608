"""Imports, when training starts, what its last save will need.

Much is imported only where it is used. An upgrade of hfsavefix during a long run must not mix two releases in a save.
"""

from __future__ import annotations

import importlib

from transformers import Trainer

from hfsavefix import trainers
from hfsavefix.backends import claiming
from hfsavefix.model import wrappers
from hfsavefix.options import Options

_ALWAYS = ("shim.saving", "shim.checkpointing", "saving.routes.live")
_FOR_OUR_WRITER = ("saving.routes.streamed", "saving.routes.gathered", "saving.routes.upstream", "backends.rescue")
_FOR_AN_ADAPTER = ("saving.plan.unfrozen", "saving.plan.absent", "saving.plan.base_settings")


def for_the_end_of(trainer: Trainer, options: Options) -> None:
    model, names = trainers.model_of(trainer), list(_ALWAYS)
    is_plain = trainers.saves_its_model_as_it_is(trainer) and claiming.claim(model).is_plain
    if not is_plain or options.dtype or options.max_shard_bytes:
        names += _FOR_OUR_WRITER
    if wrappers.has_adapter(wrappers.bare(model)):
        names += _FOR_AN_ADAPTER
    if trainer.args.load_best_model_at_end:
        names.append("shim.loading")
    if options.mirror:
        names.append("mirror.calls")
    for name in names:
        importlib.import_module(f"hfsavefix.{name}")
