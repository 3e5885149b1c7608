"""`Trainer.save_model`, as a job for the engine, and the push that may follow it."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from transformers import Trainer

from hfsavefix import engine, trainers
from hfsavefix.backends import xla
from hfsavefix.errors import SaveError
from hfsavefix.formats.fingerprints import FAULTY
from hfsavefix.frontends import models, side_files
from hfsavefix.job import SaveJob, Upstream, Writes
from hfsavefix.model.tensors import Tensors
from hfsavefix.options import Options
from hfsavefix.storage.staging import Stage
from hfsavefix.trainers import Folder


@dataclasses.dataclass(frozen=True)
class Call:
    """One call of `save_model`."""

    trainer: Trainer
    options: Options
    upstream: Callable[[Trainer, Folder], object]  # upstream's `save_model`, without a push
    verdict: str = FAULTY
    processing_class: object = None  # in place of the Trainer's

    def job(self, given: Folder) -> SaveJob:
        trainer, folder, args = self.trainer, Path(given).absolute(), self.trainer.args
        is_stock, output_dir = trainers.has_stock_writer(trainer), Path(args.output_dir or "").absolute()
        stock = Writes.PLAINLY if getattr(args, "save_safetensors", True) else Writes.AS_STOCK
        # Under FSDP a node other than the first may hold no weights yet; on XLA upstream's save has a rendezvous.
        needs_all_ranks = trainer.is_fsdp_enabled and args.save_on_each_node
        is_uploaded = folder.resolve().is_relative_to(output_dir.resolve())
        return SaveJob(
            trainers.model_of(trainer),
            folder,
            self.options,
            partial(self._write, given),
            stock if is_stock else Writes.ITS_OWN_WAY,
            wants_base=not is_stock and trainers.stock_gathers(trainer),
            upstream=Upstream(partial(self._let_upstream_save, given), self.verdict),
            within=models.wrapper_of(trainers.model_of(trainer)),
            ranks=trainers.all_ranks(trainer, self.options.timeout),
            may_write=trainers.may_write(trainer),
            needs_all_ranks=needs_all_ranks or (trainers.on_xla() and self.verdict != FAULTY),
            stand_by=None if is_stock or not trainers.all_ranks_enter_save() else partial(_stand_by, trainer, given),
            step=trainer.state.global_step,
            progress=not args.disable_tqdm,
            # An upload may still be reading the files that are about to be replaced.
            before_publishing=getattr(trainer, "_finish_current_push", None) if is_uploaded else None,
            rescue_in=output_dir,
        )

    def export(self, given: Folder, **changes: object) -> None:
        if trainers.on_xla():
            xla.settle()
        engine.save(dataclasses.replace(self.job(given), **changes))  # type: ignore[arg-type]

    def _write(self, given: Folder, stage: Stage, model: nn.Module | None, state: Tensors | None) -> None:
        def save(clone: Trainer) -> None:
            folder = trainers.spelled_like(given, stage.path)
            # transformers 5 empties the dict that it is given, and this may be tried twice.
            clone._save(folder) if state is None else clone._save(folder, state_dict=dict(state))

        other = (
            {}
            if self.processing_class is None
            else {side_files.processor_attribute(self.trainer): self.processing_class}
        )
        with trainers.copy_of(self.trainer, **other) if other else contextlib.nullcontext(self.trainer) as trainer:
            side_files.write(trainer, model, stage, save)

    def _let_upstream_save(self, given: Folder, path: Path) -> None:
        with trainers.copy_of(self.trainer) as clone:
            self.upstream(clone, trainers.spelled_like(given, path))


def save(call: Call, output_dir: Folder | None) -> None:
    given = trainers.target(call.trainer, output_dir)
    if trainers.on_xla() and xla.is_later_host() and not call.trainer.args.save_on_each_node:
        return _read_along(call, given)
    call.export(given)
    if call.trainer.args.push_to_hub:
        push(call.trainer, given, call.export)
    return None


def _read_along(call: Call, given: Folder) -> None:
    """On an SPMD pod each host takes itself for the main one. The first publishes, but reading takes them all."""
    args = call.trainer.args
    is_saved_twice = args.push_to_hub and Path(given).absolute() != Path(args.output_dir or "").absolute()
    for _ in range(1 + is_saved_twice):
        with tempfile.TemporaryDirectory() as scratch:
            call.export(Path(scratch, Path(given).name), only_reads=True)


def without_patching(trainer: Trainer, options: Options, processing_class: object = None) -> Call:
    if trainers.on_sagemaker():
        raise SaveError("hfsavefix does not handle SageMaker model parallelism. Use trainer.save_model().")

    def upstream(clone: Trainer, folder: Any) -> None:
        Trainer.save_model(clone, folder, True)

    return Call(trainer, options, upstream, FAULTY, processing_class)


def push(trainer: Trainer, exported: Folder, export: Callable[[Folder], object]) -> None:
    """`push_to_hub` saves into `args.output_dir` and uploads that; spare it a second export."""

    def save_model(output_dir: str | None = None, _internal_call: bool = False) -> None:
        given = trainers.target(trainer, output_dir)
        if Path(given).absolute() != Path(exported).absolute():
            export(given)

    revision = {"revision": trainer.args.hub_revision} if hasattr(trainer.args, "hub_revision") else {}
    with trainers.copy_of(trainer, save_model=save_model) as clone:
        clone.push_to_hub(commit_message="Model save", **revision)  # type: ignore[arg-type]


def _stand_by(trainer: Trainer, given: Folder, weightless: nn.Module | None) -> None:
    """An overridden `_save` may hold a barrier, at which the writer is waiting for this rank."""
    if weightless is None:
        with trainers.copy_of(trainer) as clone:
            return clone._save(given)  # type: ignore[arg-type]
    # Whatever this rank writes is worthless, and so is an error about that.
    copy = trainers.copy_of(trainer, model=weightless)
    with tempfile.TemporaryDirectory() as scratch, copy as clone, contextlib.suppress(Exception):
        clone._save(f"{scratch}/{Path(given).name}", state_dict={})
    return None
