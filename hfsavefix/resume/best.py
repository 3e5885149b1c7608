"""The best checkpoint of a resumed run, whose recorded path is stale if the run's folder has moved."""

from __future__ import annotations

import os
from pathlib import Path

from transformers import Trainer

from hfsavefix.checkpoints import checkpoint
from hfsavefix.log import logger


def find_again(trainer: Trainer, resumed: Path, recorded: object) -> None:
    """If the `recorded` path is gone, points Trainer to the checkpoint of that name beside the resumed one."""
    if not isinstance(recorded, str) or not Path(recorded).name or os.path.isdir(recorded):
        return
    args, state, beside = trainer.args, trainer.state, resumed.with_name(Path(recorded).name)
    if beside.is_dir() and checkpoint.read(resumed).run_id in ("", checkpoint.read(beside).run_id):
        state.best_model_checkpoint = str(beside)
        return
    if args.load_best_model_at_end or args.save_total_limit == 1:  # Trainer would look for it at the end
        state.best_model_checkpoint = None
    if state.is_world_process_zero:
        logger.warning(f"the best checkpoint, {beside.name}, is gone, so only a better one can be loaded at the end")
