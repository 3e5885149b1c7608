"""Loads a checkpoint into a run that is sharded differently.

1. (all ranks) Read the headers, match them with the run by name, and refuse what cannot be carried. All meet.
2. (all ranks) Read this rank's part of each weight, one at a time.
3. (all ranks) Do the same for each slot of the optimizer. Set the schedule and the loss scale.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer

from hfsavefix import trainers
from hfsavefix.backends import claiming, fsdp1, shards
from hfsavefix.checkpoints import record as records
from hfsavefix.checkpoints import sharding
from hfsavefix.checkpoints.sharding import Format, Sharding
from hfsavefix.errors import SaveError, some
from hfsavefix.formats import checkpoints
from hfsavefix.log import logger
from hfsavefix.model import names as tensor_names
from hfsavefix.model import optimizers, wrappers
from hfsavefix.ranks.session import AgreedError, RanksMissingError, Session
from hfsavefix.reshard import naming, parts, saved_state, saved_weights, schedule
from hfsavefix.reshard.slots import Slots
from hfsavefix.saving import proving


class Resharder:
    """Carries one checkpoint into the live run. Making one is collective, and changes nothing."""

    def __init__(
        self, trainer: Trainer, checkpoint: Path, source: Sharding, session: Session, with_state: bool
    ) -> None:
        self.trainer, self.checkpoint, self.source, self.target = trainer, checkpoint, source, sharding.of_run(trainer)
        self.step = checkpoints.step_of(checkpoint) or 0
        self.engine: Any = trainer.deepspeed
        with self._refusing():
            if source.format not in sharding.READABLE or self.target.format not in (
                *sharding.READABLE,
                Format.FSDP_LOCAL,
            ):
                raise SaveError("hfsavefix converts only between one process, DDP, FSDP and ZeRO-1, 2 and 3")
            if trainers.on_xla():
                raise SaveError("hfsavefix cannot convert it on XLA")
            self._find_the_parts(session)
            self._match_the_weights()
            self._match_the_extra_state()
            self.state = saved_state.read(checkpoint, source.format) if with_state else None
            if self.state:
                self._match_the_state(self.state)

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except (AgreedError, RanksMissingError):
            raise
        except SaveError as error:
            raise SaveError(
                f"{self.checkpoint} was written by {self.source}, and cannot go on with {self.target}: "
                f"{str(error).rstrip('.')}. Nothing was loaded. Resume it as it was written, or take its weights with "
                "`hfsavefix recover` and start a new run."
            ) from error

    def _find_the_parts(self, session: Session) -> None:
        model = trainers.model_of(self.trainer)
        shards.free_gathered(model)
        fsdp1.free_gathered(model)
        self.claim = claiming.claim(model)
        if self.claim.unclaimed:
            raise SaveError(f"this run's model is sharded by {self.claim.unclaimed.way}")
        self.live = self.claim.inventory(model)
        if doubt := proving.doubt_about(self.claim.weights.values(), session):
            raise SaveError(f"this run's weights cannot be filled, since {doubt}")
        self.saved = saved_weights.read(self.checkpoint, self.source.format, self.live)
        wanted = [(w, name) for w, name in self.live.first_names.items() if w in self.saved or self._is_trained(name)]
        self.parts = {weight: parts.of_weight(name, weight) for weight, name in wanted}
        self.masters = []
        if self.trainer.is_deepspeed_enabled:
            self.masters = parts.of_zero(self.engine.optimizer, self.live, self.parts)

    def _is_trained(self, name: str) -> bool:
        return self.live.stand_ins[name].requires_grad

    def _match_the_weights(self) -> None:
        names = self.live.first_names
        if wrong := [names[w] for w, saved in self.saved.items() if saved.spec.shape != w.spec.shape]:
            raise SaveError(f"it has other parameters: the shape of {some(wrong)} is not this model's")
        if trained := [name for weight, name in names.items() if weight not in self.saved and self._is_trained(name)]:
            raise SaveError(f"it has other parameters: it is missing {some(trained)}")

    def _match_the_extra_state(self) -> None:
        modules = wrappers.bare(trainers.model_of(self.trainer)).named_modules()
        own = {
            f"{path}._extra_state".lstrip("."): module
            for path, module in modules
            if type(module).set_extra_state is not torch.nn.Module.set_extra_state
        }
        own = tensor_names.without_wrappers(own, own.keys())
        saved = saved_weights.extra_state(self.checkpoint, self.source.format, self.live, own)
        if (lacking := own.keys() - saved.keys()) and not wrappers.has_adapter(self.live.twin):  # PEFT saves none
            raise SaveError(f"{some(lacking)} is not in it, or is not a tensor")
        self.extra_state = [(own[name], value) for name, value in saved.items()]

    def _match_the_state(self, saved: saved_state.SavedState) -> None:
        trainer, record = self.trainer, records.read(self.checkpoint)
        if trainer.is_deepspeed_enabled:
            optimizer, stepped = self.engine.optimizer.optimizer, self.masters
        else:
            optimizer = optimizers.inner(trainer.optimizer)
            stepped = parts.of_optimizer(optimizer, self.live, self.parts)
        self.slots = Slots(optimizer, stepped)
        self.slots.require_same_optimizer(saved, record.optimizer if record else "", self.step)
        self.state = naming.by_weight(saved, record, trainer, self.live, stepped)
        self.slots.require_same_shapes(self.state, self.live)
        self.groups = schedule.Groups(optimizer, stepped, self.state)

    @torch.no_grad()
    def load_weights(self) -> None:
        """Collective under ZeRO-3, which gathers its small parameters again."""
        with self.claim.reading():
            for weight, source in self.saved.items():
                parts.fill(self.parts[weight], source)
            for master in self.masters:
                for weight in master.runs:
                    parts.fill(master.part_in(master.tensor, weight), self.saved[weight])
        for module, value in self.extra_state:
            module.set_extra_state(value.read())
        missing = [name for weight, name in self.live.first_names.items() if weight not in self.saved]
        if missing and not wrappers.has_adapter(self.live.twin) and self.trainer.args.process_index == 0:
            logger.warning(f"{self.checkpoint} is missing {some(missing)}, which keep their present values")

    @torch.no_grad()
    def load_state(self) -> None:
        trainer, carried = self.trainer, "the weights"
        if self.state:
            self.slots.load(self.state)
            scheduler: Any = trainer.lr_scheduler
            if self.groups.undecided and trainer.args.process_index == 0:
                differing = some(self.groups.undecided)
                logger.warning(f"parameters that differed in {differing} are now in one group, and get this run's")
            self.groups.load(getattr(scheduler, "scheduler", scheduler))  # without accelerate's wrapper
            if self.state.loss_scale:
                schedule.load_loss_scale(trainer, self.state.loss_scale)
            carried = "the weights, the optimizer and the schedule"
        if trainer.is_deepspeed_enabled:  # it names its checkpoints by this
            self.engine.global_steps = self.step
            self.engine.global_samples = self.step * self.engine.train_batch_size()
        if trainer.args.process_index == 0:
            logger.info(f"converted {carried} of {self.checkpoint} from {self.source} to {self.target}")
