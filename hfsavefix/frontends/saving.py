"""What a call of `save_model` means: a checkpoint, a full save, a push, or a callback's second Trainer."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hfsavefix.errors import SaveError
from hfsavefix.frontends import backend, neuron, pipeline, routes, side_files
from hfsavefix.frontends.pipeline import Upstream
from hfsavefix.frontends.swapping import swapped
from hfsavefix.log import logger
from hfsavefix.model import wrappers
from hfsavefix.options import Options
from hfsavefix.ranks.ranks import RanksMissingError
from hfsavefix.storage import staging
from hfsavefix.storage.staging import Stage

GRACE_SECONDS = 3.0


def save(trainer: Any, output_dir: str | os.PathLike | None, options: Options, first: Upstream | None = None) -> None:
    folder = pipeline.target(trainer, output_dir)
    if neuron.is_neuron(trainer):
        if neuron.writes_shards(trainer):
            raise SaveError(f"Could not save to {folder}: Neuron's shards need hfsavefix.apply() and save_model().")
        neuron.export(trainer, folder, options, first)
        return
    unsupported = backend.unsupported_because(trainer)
    if unsupported:
        raise SaveError(f"Could not save to {folder}: hfsavefix does not handle {unsupported}. Use save_model().")
    pipeline.export(trainer, folder, options, first)
    if trainer.args.push_to_hub:
        push(trainer, folder, lambda other: pipeline.export(trainer, other, options, first))


def push(trainer: Any, exported: Path, export: Callable[[Path], None]) -> None:
    """`push_to_hub` saves into `args.output_dir` and uploads that; spare it a second export."""

    def save_model(output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = pipeline.target(trainer, output_dir)
        if folder != exported:
            export(folder)

    revision = {"revision": trainer.args.hub_revision} if hasattr(trainer.args, "hub_revision") else {}
    with swapped(trainer, save_model=save_model):
        trainer.push_to_hub(commit_message="Model save", **revision)


def checkpoint(trainer: Any, output_dir: str, options: Options, upstream: Upstream, upstream_first: bool) -> None:
    folder = pipeline.target(trainer, output_dir)
    has_adapter = routes.has_adapter(wrappers.bare(trainer.model))
    if backend.of(trainer) is backend.Backend.XLA:
        folder.mkdir(parents=True, exist_ok=True)  # every rank adds its optimizer shard, shared disk or not
    if backend.stock_gathers(trainer) or trainer.args.save_only_model or has_adapter:
        # A checkpoint is for resuming, so it keeps the model's own precision.
        pipeline.export(trainer, folder, Options(timeout=options.timeout), upstream if upstream_first else None)
        return
    # The weights stay sharded. With the config beside them, `recover` needs nothing else.
    source = backend.source_of(trainer)
    ours = routes.has_only_stock_code(trainer, source.hollow)
    if ours and trainer.args.should_save:
        with pipeline.reported(folder), Stage(folder) as stage:
            routes.write_side_files(trainer, source, stage)
            shutil.copytree(stage.path, folder, ignore=shutil.ignore_patterns(staging.OWNER), dirs_exist_ok=True)
    # Under ZeRO upstream would write them again, and raise over one that we have just worked round.
    with swapped(trainer, **({"_save": lambda *_, **__: None} if ours else {})), side_files.calling_upstream():
        upstream(output_dir)


def save_borrowed(trainer: Any, output_dir: str | os.PathLike | None, options: Options) -> bool:
    """W&B and DVCLive save through a second Trainer, from rank 0 alone. Returns False if the model is not sharded."""
    if not backend.source_of(trainer).is_split:
        return False
    folder = pipeline.target(trainer, output_dir)
    with contextlib.suppress(RanksMissingError):
        # On a channel of its own, so that this rank is not paired with the others' next real save.
        if backend.all_ranks(trainer, GRACE_SECONDS, channel="borrowed").roll_call():
            pipeline.export(trainer, folder, options)
            return True
    folder.mkdir(parents=True, exist_ok=True)
    logger.warning(
        f"no weights were written to {folder}: another Trainer sharded this model, and one rank cannot gather it. "
        "Call save_model() on that Trainer, on every rank."
    )
    return True
