"""When an export from a sharded model fails, the backend's own checkpoint may still get the weights onto disk."""

from __future__ import annotations

import contextlib
import copy
import shutil
from pathlib import Path
from typing import Any

from hfsavefix.errors import SaveError
from hfsavefix.frontends import backend
from hfsavefix.frontends.backend import Backend
from hfsavefix.frontends.swapping import swapped
from hfsavefix.model.live_model import LiveModel
from hfsavefix.plan import layout
from hfsavefix.ranks.ranks import Ranks


def native_checkpoint(trainer: Any, source: LiveModel, folder: Path, ranks: Ranks) -> str:
    """Collective. Returns a sentence that says where the checkpoint is, or why there is none."""
    ranks.writers = list(range(ranks.size))  # all of them now wait for a disk
    failure = ""
    for parent in dict.fromkeys([Path(trainer.args.output_dir).absolute(), folder]):
        place = parent / f"_rescue-step-{trainer.state.global_step}"
        is_new = not place.exists()
        try:
            with ranks.together():
                ranks.exchange()
                place.mkdir(parents=True, exist_ok=True)
                ranks.exchange()
                _WRITERS[backend.of(trainer)](trainer, place)
        except SaveError as error:
            failure = str(error)
            if is_new:
                shutil.rmtree(place, ignore_errors=True)
            continue
        if ranks.rank == 0:
            with contextlib.suppress(Exception), layout.quiet():
                describe_model(source.hollow, place)
        return f"The backend's own checkpoint is in {place}; `hfsavefix recover {place} DST` turns it into a model"
    return f"The backend's own checkpoint failed too ({failure[:300]})"


def describe_model(model: Any, folder: Path) -> None:
    for adapter_config in list(getattr(model, "peft_config", {}).values())[:1]:
        adapter_config.save_pretrained(folder)
        return
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)


def _fsdp(trainer: Any, place: Path) -> None:
    from accelerate.utils import save_fsdp_model
    from torch.distributed.fsdp import ShardedOptimStateDictConfig, ShardedStateDictConfig, StateDictType

    plugin = copy.copy(trainer.accelerator.state.fsdp_plugin)
    plugin.state_dict_type = StateDictType.SHARDED_STATE_DICT
    plugin.state_dict_config = ShardedStateDictConfig()
    plugin.optim_state_dict_config = ShardedOptimStateDictConfig()
    try:
        save_fsdp_model(plugin, trainer.accelerator, trainer.model, str(place))
    except BaseException as error:
        if type(error).__name__ == "CheckpointException":  # raised on all ranks, and not an Exception
            raise SaveError(str(error).strip().splitlines()[-1]) from error
        raise


def _zero(trainer: Any, place: Path) -> None:
    engine, errors = trainer.deepspeed, []
    if engine is None:
        raise SaveError("DeepSpeed has not started yet")

    def carrying_on(write: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> None:
            try:
                write(*args, **kwargs)
            except Exception as error:  # leaving now would strand the other ranks at DeepSpeed's barrier
                errors.append(error)

        return run

    files = engine.checkpoint_engine
    writes = swapped(files, save=carrying_on(files.save), makedirs=carrying_on(files.makedirs))
    with writes, swapped(engine, _copy_recovery_script=carrying_on(engine._copy_recovery_script)):
        engine.save_checkpoint(str(place), save_latest=False)
    if errors:
        raise errors[0]
    (place / "latest").write_text(f"global_step{engine.global_steps}")


def _xla(trainer: Any, place: Path) -> None:
    import torch_xla.core.xla_model as xm

    shard = {"model": trainer.model.state_dict(), "shard_metadata": trainer.model.get_shard_metadata()}
    name = f"rank{trainer.args.process_index}-of-{trainer.args.world_size}-pytorch_model.bin"
    xm.save(shard, str(place / name), master_only=False)


def _none(trainer: Any, place: Path) -> None:
    raise SaveError("this Trainer did not shard the model")


_WRITERS = {Backend.FSDP: _fsdp, Backend.ZERO3: _zero, Backend.XLA: _xla, Backend.UNSHARDED: _none}
