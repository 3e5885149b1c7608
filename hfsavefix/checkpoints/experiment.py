"""What tells one experiment from another, in values that are the same on every machine and for any number of ranks."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary
from transformers import Trainer

from hfsavefix import trainers
from hfsavefix.checkpoints import record as records
from hfsavefix.checkpoints.record import Record
from hfsavefix.errors import SaveError
from hfsavefix.formats import checkpoints
from hfsavefix.model import optimizers, wrappers

Experiment = dict[str, Any]  # None stands for a value that is not known
_IN_THE_HUBS_CACHE = re.compile(r"models--(?:.*--)?([^/]+)/snapshots/[^/]+")
_VARIANTS = re.compile(r"_(hf|torch|fused|xla|npu|apex)")  # of one algorithm. The default changes with the release
_trained = WeakIdKeyDictionary()  # by model. It has its base's name now, and its own if the next start loads it
_scripts_optimizers = WeakIdKeyDictionary()  # by Trainer. By a second `train()`, it has made one of its own


def _of(trainer: Trainer, record: Record | None) -> Experiment:
    """Describes a run that would go on from `record`. Call it before Trainer has made its optimizer."""
    args, base = trainer.args, _base_of(trainer)
    own = next(kind for kind in type(base).__mro__ if not kind.__module__.startswith("torch.distributed."))
    optimizer, rate = _scripts_optimizers.setdefault(trainer, _of_the_scripts_optimizer(trainer.optimizer))
    return {
        "model": own.__name__,
        "base": None if base in _trained else _name_of(getattr(base, "name_or_path", None), trainer, record),
        "adapter": _adapters_of(base),
        "rows": _length_of(trainer.train_dataset),
        "seed": args.seed,
        "data_seed": args.seed if args.data_seed is None else args.data_seed,
        "optimizer": optimizer or _VARIANTS.sub("", _text_of(args.optim)),
        "learning_rate": rate if optimizer else args.learning_rate,
        "schedule": _text_of(args.lr_scheduler_type),
    }


def _base_of(trainer: Trainer) -> Any:
    model: Any = wrappers.bare(trainers.model_of(trainer))
    return model.get_base_model() if wrappers.is_a(model, "peft", "PeftModel") else model


def _adapters_of(base: object) -> str:
    """Returns the ranks and scales. Weights that were trained at one scale give another model at another."""
    configs = getattr(base, "peft_config", None) or {}
    lora = (each for each in configs.values() if hasattr(each, "lora_alpha"))
    return ", ".join(sorted({f"LoRA of rank {each.r} and alpha {each.lora_alpha:g}" for each in lora})) or "no LoRA"


def _of_the_scripts_optimizer(optimizer: Any) -> tuple[str, float | None]:
    groups = getattr(optimizer, "param_groups", None)
    if not groups:
        return "", None
    rate = groups[0].get("initial_lr", groups[0].get("lr"))
    return optimizers.class_of(optimizer), None if rate is None else float(rate)


def _name_of(name_or_path: object, trainer: Trainer, record: Record | None) -> str | None:
    """Returns the last part of the base's name, or None if the model was loaded from what this run has written."""
    if not isinstance(name_or_path, (str, os.PathLike)) or not os.fspath(name_or_path):
        return None
    path = Path(name_or_path)
    if path.is_dir():
        output_dir, its_record = Path(trainer.args.output_dir or "").resolve(), records.read(path)
        is_here = output_dir == (path.resolve().parent if checkpoints.is_checkpoint(path) else path.resolve())
        if is_here or (record and its_record and its_record.run.id == record.run.id):
            return None
    cached = _IN_THE_HUBS_CACHE.search(path.as_posix())
    return cached[1] if cached and path.as_posix().endswith(cached[0]) else path.name


def _length_of(dataset: Any) -> int | None:
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(dataset)
    return None


def _text_of(choice: object) -> str:
    return str(getattr(choice, "value", choice))


def begin(trainer: Trainer, resumed: Record | None) -> Experiment:
    """Describes a run that starts now. What it cannot know comes from the record of the checkpoint that it resumes."""
    before, now = resumed.experiment if resumed else {}, _of(trainer, resumed)
    _trained[_base_of(trainer)] = True
    return {name: before.get(name) if value is None else value for name, value in now.items()}


def require_the_same(trainer: Trainer, record: Record, where: str) -> None:
    """Raises if the record is that of another experiment. One that does not describe its own passes."""
    before, now = record.experiment, _of(trainer, record)
    differing = [name for name in now if None not in (before.get(name), now[name]) and before[name] != now[name]]
    if "seed" in differing and before["seed"] == before.get("data_seed") and now["seed"] == now["data_seed"]:
        differing.remove("data_seed")
    ranks = trainer.args.world_size
    if "rows" in differing and abs(before["rows"] * record.ranks - now["rows"] * ranks) < max(record.ranks, ranks):
        differing.remove("rows")  # the script gives each rank its own part of the data
    if differing:
        changes = "; ".join(f"{name} was {before[name]}, and is {now[name]} now" for name in differing)
        raise SaveError(
            f"{where} is from another experiment: {changes}. Nothing was changed. To start a new one, give it an "
            "output_dir and a mirror of its own. To go on with the old one, set these values back. To go on from that "
            "checkpoint with the new values, drop auto_resume for one start, and pass resume_from_checkpoint=True."
        )
