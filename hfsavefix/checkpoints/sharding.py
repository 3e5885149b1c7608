"""How a checkpoint or a live run is sharded, and whether the run's own loader can read that checkpoint."""

from __future__ import annotations

import enum
from pathlib import Path
from typing import Any, NamedTuple

from transformers import Trainer

from hfsavefix import trainers
from hfsavefix.checkpoints import facts
from hfsavefix.checkpoints import record as records
from hfsavefix.formats import checkpoints
from hfsavefix.formats import folder as folders
from hfsavefix.model import overrides, wrappers


class Format(str, enum.Enum):
    """The way in which the state of training is stored. Each value is the pattern of a file that shows it."""

    ZERO_3 = "global_step*/zero_pp_rank_*_model_states.pt"
    ZERO_1_OR_2 = "global_step*/*zero_pp_rank_*_optim_states.pt"
    ZERO_0 = "global_step*/*_model_states.pt"
    FSDP_SHARDED = "pytorch_model_fsdp_0/*"
    FSDP_FULL = "pytorch_model_fsdp.bin"
    FSDP_LOCAL = "pytorch_model_fsdp_rank*.bin"
    XLA_FSDP = "rank*-of-*-optimizer.pt"
    DISTRIBUTED = "optimizer_0/*"
    PLAIN = "optimizer.pt"
    WEIGHTS_ONLY = "*"


ZERO = (Format.ZERO_3, Format.ZERO_1_OR_2)
FSDP = (Format.FSDP_SHARDED, Format.FSDP_FULL)
READABLE = (*ZERO, *FSDP, Format.PLAIN, Format.WEIGHTS_ONLY)
_OF_FSDP = {"FULL_STATE_DICT": Format.FSDP_FULL, "LOCAL_STATE_DICT": Format.FSDP_LOCAL}
_BY_FORM = {
    Format.ZERO_3: "ZeRO-3",
    Format.ZERO_1_OR_2: "ZeRO-1 or 2",
    Format.ZERO_0: "DeepSpeed without ZeRO",
    Format.FSDP_SHARDED: "FSDP with a sharded state dict",
    Format.FSDP_FULL: "FSDP with a full state dict",
    Format.FSDP_LOCAL: "FSDP with a local state dict",
    Format.XLA_FSDP: "XLA FSDP",
    Format.DISTRIBUTED: "a DistributedConfig",
}


class Sharding(NamedTuple):
    """The format, ranks and backend of a checkpoint, or of those that a run writes."""

    format: Format
    ranks: int
    backend: str = ""  # as a record has it

    def __str__(self) -> str:
        name = _BY_FORM.get(self.format) or ("DDP" if self.ranks > 1 else "")
        if self.backend.startswith("zero") and self.format in ZERO:
            name = f"ZeRO-{self.backend[-1]}"
        if self.backend.startswith("fsdp"):
            name = name.replace("FSDP", self.backend.upper())
        if self.format is Format.WEIGHTS_ONLY:
            return "weights without an optimizer"
        return f"{name} on {self.ranks} {'ranks' if self.ranks > 1 else 'rank'}" if name else "one process"


def of_checkpoint(folder: Path, expected: Format) -> Sharding:
    """The first format that fits counts. A folder that was written twice may show two, and `expected` then wins."""
    shown = [form for form in Format if any(folder.glob(form.value))] or [Format.WEIGHTS_ONLY]
    if shown[0] is Format.WEIGHTS_ONLY and (folder / "optimizer.bin").is_file():  # FSDP's copy of them was deleted
        shown = [Format.FSDP_FULL]
    is_among_others = expected in (*FSDP, Format.FSDP_LOCAL, Format.PLAIN) and expected in shown
    record = records.read(folder)
    ranks = record.ranks if record else checkpoints.saved_arguments(folder).ranks
    return Sharding(expected if is_among_others else shown[0], ranks, record.backend if record else "")


def of_run(trainer: Trainer) -> Sharding:
    state, backend = trainer.accelerator.state, facts.backend_of(trainer.accelerator, trainer.model)
    form = Format.PLAIN
    if backend == "distributed":
        form = Format.DISTRIBUTED
    elif trainers.on_xla():
        form = Format.XLA_FSDP if getattr(trainer, "is_fsdp_xla_enabled", False) else Format.PLAIN
    elif trainer.is_deepspeed_enabled:
        form = {0: Format.ZERO_0, 3: Format.ZERO_3}.get(
            trainers.zero_settings(trainer).get("stage", 0), Format.ZERO_1_OR_2
        )
    elif trainer.is_fsdp_enabled:
        form = _OF_FSDP.get(str(state.fsdp_plugin.state_dict_type).rpartition(".")[2], Format.FSDP_SHARDED)
    return Sharding(form, trainer.args.world_size, backend)


def is_for_upstream(trainer: Trainer, checkpoint: Path, saved: Sharding) -> bool:
    """Returns whether the run's own loader does the job. Under DeepSpeed, ask once the engine exists."""
    live = of_run(trainer)
    if trainers.on_xla() or live.format is Format.DISTRIBUTED:
        return saved.format not in (*ZERO, *FSDP)
    engine: Any = trainer.model_wrapped
    if trainer.is_deepspeed_enabled and engine.load_universal_checkpoint():
        return True
    if saved.format is Format.WEIGHTS_ONLY:
        loads_adapters = trainer.is_fsdp_enabled and wrappers.has_adapter(wrappers.bare(trainers.model_of(trainer)))
        return live.format is Format.PLAIN or loads_adapters or folders.entry_point(checkpoint) is None
    has_own_files = not overrides.are_stock_methods(trainer, "_save_optimizer_and_scheduler")
    if saved.format in (Format.PLAIN, Format.FSDP_FULL) and has_own_files and saved.backend in ("", live.backend):
        return True
    if live.format in ZERO:
        return (saved.format, saved.ranks) == (live.format, live.ranks)
    return saved.format is live.format and (saved.backend, live.backend) != ("fsdp2", "fsdp1")
