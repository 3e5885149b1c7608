"""`Trainer.save_model`, as a job for the engine, and the push that may follow it."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from torch import nn
from transformers import Trainer

from hfsavefix import bugs, trainers
from hfsavefix.backends import claiming, xla
from hfsavefix.context import Folder
from hfsavefix.errors import SaveError
from hfsavefix.formats.fingerprints import FAULTY
from hfsavefix.log import logger
from hfsavefix.model.stand_ins import twin as twins
from hfsavefix.model.stand_ins.trainer import copy_of
from hfsavefix.model.tensors import Tensors
from hfsavefix.options import Options
from hfsavefix.ranks.session import Session
from hfsavefix.saving import engine, side_files
from hfsavefix.saving.job import Exporter, Place, SaveJob

_COLLECTIVE = ("evaluate", "predict", "_save_optimizer_and_scheduler")  # an override may call these on every rank


@dataclasses.dataclass(frozen=True)
class Call:
    """One call of `save_model`."""

    trainer: Trainer
    options: Options
    upstream: Callable[[Trainer, Folder], object]  # upstream's `save_model`, without a push
    all_ranks_enter_save: bool  # in this release, `_save` itself asks whether the rank writes
    verdict: str = FAULTY


class TrainerExporter(Exporter):
    """The Trainer's `_save`."""

    call = "save_model()"

    def __init__(self, call: Call, folder: Folder) -> None:
        trainer, args = call.trainer, call.trainer.args
        self._call, self._trainer, self._folder, self.verdict = call, trainer, folder, call.verdict
        self.may_write = trainers.may_write(trainer)
        self.is_streamable = getattr(args, "save_safetensors", True)
        self.is_override = trainers.has_an_override(trainer)
        self.saves_plain_models = trainers.saves_its_model_as_it_is(trainer)
        self.wants_base = not trainers.has_stock_writer(trainer) and trainers.stock_gathers(trainer)
        # Under FSDP a node other than the first may hold no weights yet. On XLA upstream's save has a rendezvous.
        is_on_each_node = trainer.is_fsdp_enabled and args.save_on_each_node
        self.is_collective = is_on_each_node or (trainers.on_xla() and call.verdict != FAULTY)
        self.waits_for_push = Path(folder).resolve().is_relative_to(Path(args.output_dir or "").resolve())

    def write(self, place: Place, twin: nn.Module | None, state: Tensors | None) -> None:
        def save(trainer: Trainer, **more: object) -> None:
            # transformers 5 empties the dict that it is given, and this may be tried twice.
            with side_files.writing(self, place, self._folder, trainer, **more) as folder, bugs.theirs():
                trainer._save(folder) if state is None else trainer._save(folder, state_dict=dict(state))

        if not self.is_override:
            return side_files.write(self._trainer, twin, place, save)
        if twin is None or twin is self._trainer.model:
            return save(self._trainer)
        if trainers.is_cut_by_transformers(self._trainer.model):
            state = None  # as on stock
        on_the_live_model = {name: getattr(self._trainer, name) for name in _COLLECTIVE}
        with copy_of(self._trainer, model=twin, **on_the_live_model) as clone:
            return save(clone, require_current=partial(self._require_unchanged, self._sample()))

    def _sample(self) -> object:
        return claiming.claim(trainers.model_of(self._trainer)).sample()

    def _require_unchanged(self, before: object) -> None:
        if self._sample() != before:
            raise SaveError(
                "an override has changed the sharded model after it was gathered. Change self.model's own parameters "
                "there, or make the change before you call save_model()"
            )

    def stand_by(self, place: Place, twin: nn.Module | None) -> None:
        """An override may hold a barrier, or write a file for each rank."""
        if not self._call.all_ranks_enter_save:
            return
        if twin is not None and not trainers.has_stock_writer(self._trainer):
            twins.mute(twin)
        try:
            self.write(place, twin, None if twin is None else {})
        except Exception as error:
            if twin is None or isinstance(error, OSError):  # other errors come from the weights that the twin lacks
                raise

    def save_live(self, place: Place) -> None:
        side_files.stage_the_model_card(trainers.model_of(self._trainer), place)
        with side_files.writing(self, place, self._folder, self._trainer) as folder, bugs.theirs():
            self._call.upstream(self._trainer, folder)

    def before_publishing(self) -> None:
        if self.waits_for_push and hasattr(self._trainer, "_finish_current_push"):
            self._trainer._finish_current_push()  # it may still be reading the files that are about to be replaced


def export(call: Call, folder: Folder, exporter: Exporter | None = None) -> None:
    """Saves the Trainer's model, on every rank that calls it."""
    engine.save(job_for(call, folder, exporter), trainers.session_of(call.trainer, call.options.timeout))


def job_for(call: Call, folder: Folder, exporter: Exporter | None = None) -> SaveJob:
    if trainers.on_xla():
        xla.settle()
    trainer, args, path = call.trainer, call.trainer.args, Path(folder).absolute()
    model = trainers.model_of(trainer)
    options = call.options._replace(progress=not args.disable_tqdm, rescue_in=Path(args.output_dir or "").absolute())
    with engine.reported(path):
        claim = claiming.claim(model)
    exporter = exporter or TrainerExporter(call, folder)
    return SaveJob(model, path, options, exporter, claim, trainer.state.global_step, trainers.optimizer_of(trainer))


def save(call: Call, output_dir: Folder | None) -> None:
    """A script's own call."""
    folder = trainers.target(call.trainer, output_dir)
    if trainers.on_xla() and xla.is_later_host() and not call.trainer.args.save_on_each_node:
        return _read_along(call, folder)
    export(call, folder)
    if call.trainer.args.push_to_hub:
        push(call.trainer, folder, lambda other: export(call, other))
    return None


def _read_along(call: Call, folder: Folder) -> None:
    """On an SPMD pod each host takes itself for the main one. The first publishes, but reading takes them all."""
    args = call.trainer.args
    is_saved_twice = args.push_to_hub and Path(folder).absolute() != Path(args.output_dir or "").absolute()
    exporter = TrainerExporter(call, folder)
    exporter.only_reads = True
    for _ in range(1 + is_saved_twice):
        with tempfile.TemporaryDirectory() as scratch:
            export(call, folder if exporter.is_override else scratch, exporter)


def save_for_a_logger(call: Call, output_dir: Folder | None) -> None:
    """W&B and DVCLive save through a second Trainer on rank 0 alone, so no other rank will come."""
    folder = trainers.target(call.trainer, output_dir)
    job = job_for(dataclasses.replace(call, verdict=FAULTY), folder)
    if not job.claim.is_split or call.trainer.accelerator.num_processes == 1:
        return engine.save(job, Session())
    job.folder.mkdir(parents=True, exist_ok=True)
    logger.warning(
        f"no weights were written to {job.folder}: another Trainer sharded this model, and one rank cannot gather "
        "it. Call save_model() on that Trainer, on every rank."
    )
    return None


def push(trainer: Trainer, exported: Folder, export: Callable[[Folder], object]) -> None:
    """`push_to_hub` saves into `args.output_dir` and uploads that; spare it a second export."""

    def save_model(output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = trainers.target(trainer, output_dir)
        if Path(folder).absolute() != Path(exported).absolute():
            export(folder)

    revision = {"revision": trainer.args.hub_revision} if hasattr(trainer.args, "hub_revision") else {}
    with copy_of(trainer, save_model=save_model) as clone, bugs.theirs():
        clone.push_to_hub(commit_message="Model save", **revision)  # type: ignore[arg-type]
