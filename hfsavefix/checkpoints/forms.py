"""The form in which a checkpoint holds the state of training, and whether a run's own loader reads that form."""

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


class Form(str, enum.Enum):
    """Each has the pattern of a file that shows it. The first that fits counts."""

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


ZERO = (Form.ZERO_3, Form.ZERO_1_OR_2)
FSDP = (Form.FSDP_SHARDED, Form.FSDP_FULL)
READABLE = (*ZERO, *FSDP, Form.PLAIN, Form.WEIGHTS_ONLY)
_OF_FSDP = {"FULL_STATE_DICT": Form.FSDP_FULL, "LOCAL_STATE_DICT": Form.FSDP_LOCAL}
_BY_FORM = {
    Form.ZERO_3: "ZeRO-3",
    Form.ZERO_1_OR_2: "ZeRO-1 or 2",
    Form.ZERO_0: "DeepSpeed without ZeRO",
    Form.FSDP_SHARDED: "FSDP with a sharded state dict",
    Form.FSDP_FULL: "FSDP with a full state dict",
    Form.FSDP_LOCAL: "FSDP with a local state dict",
    Form.XLA_FSDP: "XLA FSDP",
    Form.DISTRIBUTED: "a DistributedConfig",
}


class Shape(NamedTuple):
    """Of a checkpoint, or of the checkpoints that a run writes."""

    form: Form
    ranks: int
    backend: str = ""  # as a record has it

    def __str__(self) -> str:
        name = _BY_FORM.get(self.form) or ("DDP" if self.ranks > 1 else "")
        if self.backend.startswith("zero") and self.form in ZERO:
            name = f"ZeRO-{self.backend[-1]}"
        if self.backend.startswith("fsdp"):
            name = name.replace("FSDP", self.backend.upper())
        if self.form is Form.WEIGHTS_ONLY:
            return "weights without an optimizer"
        return f"{name} on {self.ranks} rank{'s' * (self.ranks > 1)}" if name else "one process"


def of_checkpoint(folder: Path, expected: Form) -> Shape:
    """A folder that was written twice may show two forms. `expected` then wins."""
    shown = [form for form in Form if any(folder.glob(form.value))] or [Form.WEIGHTS_ONLY]
    if shown[0] is Form.WEIGHTS_ONLY and (folder / "optimizer.bin").is_file():  # FSDP's copy of them was deleted
        shown = [Form.FSDP_FULL]
    is_among_others = expected in (*FSDP, Form.FSDP_LOCAL, Form.PLAIN) and expected in shown
    record = records.read(folder)
    ranks = record.ranks if record else checkpoints.saved_arguments(folder).ranks
    return Shape(expected if is_among_others else shown[0], ranks, record.backend if record else "")


def of_run(trainer: Trainer) -> Shape:
    state, backend = trainer.accelerator.state, facts.backend_of(trainer.accelerator)
    form = Form.PLAIN
    if trainers.is_cut_by_transformers(trainer.model):
        form = Form.DISTRIBUTED
    elif trainers.on_xla():
        form = Form.XLA_FSDP if getattr(trainer, "is_fsdp_xla_enabled", False) else Form.PLAIN
    elif trainer.is_deepspeed_enabled:
        form = {0: Form.ZERO_0, 3: Form.ZERO_3}.get(trainers.zero_settings(trainer).get("stage", 0), Form.ZERO_1_OR_2)
    elif trainer.is_fsdp_enabled:
        form = _OF_FSDP.get(str(state.fsdp_plugin.state_dict_type).rpartition(".")[2], Form.FSDP_SHARDED)
    return Shape(form, trainer.args.world_size, backend)


def is_for_upstream(trainer: Trainer, checkpoint: Path, saved: Shape) -> bool:
    """Whether the run's own loader does the job. Under DeepSpeed, ask once the engine exists."""
    live = of_run(trainer)
    if trainers.on_xla() or live.form is Form.DISTRIBUTED:
        return saved.form not in (*ZERO, *FSDP)
    engine: Any = trainer.model_wrapped
    if trainer.is_deepspeed_enabled and engine.load_universal_checkpoint():
        return True
    if saved.form is Form.WEIGHTS_ONLY:
        loads_adapters = trainer.is_fsdp_enabled and wrappers.has_adapter(wrappers.bare(trainers.model_of(trainer)))
        return live.form is Form.PLAIN or loads_adapters or folders.entry_point(checkpoint) is None
    has_own_files = not overrides.are_trainers(trainer, "_save_optimizer_and_scheduler")
    if saved.form in (Form.PLAIN, Form.FSDP_FULL) and has_own_files and saved.backend in ("", live.backend):
        return True
    if live.form in ZERO:
        return (saved.form, saved.ranks) == (live.form, live.ranks)
    return saved.form is live.form and (saved.backend, live.backend) != ("fsdp2", "fsdp1")
