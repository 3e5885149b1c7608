"""Makes Hugging Face `Trainer.save_model()` write the whole model, or raise and lose nothing.

Importing this package patches nothing, and imports neither torch nor transformers.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from hfsavefix import options as _options
from hfsavefix.errors import SaveError

if TYPE_CHECKING:
    from pathlib import Path

    import torch
    from transformers import Trainer

    from hfsavefix.offline.report import Report
    from hfsavefix.shim.registry import Status

__version__ = "0.3.0"
__all__ = ["SaveError", "apply", "check", "recover", "revert", "save", "status"]


def apply(
    *,
    skip: Iterable[str] = (),
    strict: bool = False,
    dtype: str | torch.dtype | None = None,
    max_shard_size: int | str | None = None,
    timeout: float | None = None,
    save_at_end: bool = False,
    writers: int | None = None,
    auto_resume: bool = False,
    mirror: str | os.PathLike[str] | None = None,
) -> dict[str, Status]:
    """Turn the fixes on, before or after importing transformers, on every rank. The latest call's options hold.

    Args:
        skip: ids of fixes to leave off.
        strict: raise `SaveError`, in place of a warning, if the installed code is not known to this release. A bug
            in hfsavefix then raises too.
        dtype: "bfloat16", "float16" or "float32" to cast floating weights on the way out. Checkpoints are not cast.
        max_shard_size: the size at which a new weight file is started. None means upstream's, or 5GB if sharded.
        timeout: seconds to wait for the other ranks to call `save_model`. None means `args.ddp_timeout`.
        save_at_end: also save to `args.output_dir` when `train()` ends.
        writers: how many ranks write a sharded model's files. None means one on each node that sees the folder.
        auto_resume: `train()` goes on from its latest checkpoint, and SIGTERM or SIGUSR1 ends it with a new one.
        mirror: a folder, or any URL that fsspec opens, that keeps a copy of the checkpoints and saves in `output_dir`.
    """
    from hfsavefix.shim import registry

    # A script's own call must not switch off what `hfsavefix run` was told.
    of_run = json.loads(os.environ.get("HFSAVEFIX_OPTIONS", "{}"))
    auto_resume, mirror = auto_resume or of_run.get("auto_resume", False), mirror or of_run.get("mirror") or mirror
    chosen = _options.parse(dtype, max_shard_size, timeout, save_at_end, writers, auto_resume, mirror)
    registry.apply(skip, strict, chosen)
    return status()


def status() -> dict[str, Status]:
    """Each fix's `.state` and the `.reason` for it, by fix id."""
    from hfsavefix.shim import registry

    return registry.status()


def revert() -> None:
    """Turn all fixes off again."""
    from hfsavefix.shim import registry

    registry.revert()


def save(
    trainer: Trainer | torch.nn.Module,
    path: str | os.PathLike[str] | None = None,
    *,
    dtype: str | torch.dtype | None = None,
    max_shard_size: int | str | None = None,
    timeout: float | None = None,
    merge_lora: bool = False,
    processing_class: object = None,
    writers: int | None = None,
) -> None:
    """The same save as `trainer.save_model(path)` after `apply()`, with nothing patched. Call it on every rank.

    Args:
        trainer: a Trainer, or a model, however it is wrapped or sharded.
        merge_lora: save the base with the active adapter merged into it. The live model does not change.
        processing_class: a tokenizer or processor to save too, in place of the Trainer's.
    """
    import torch

    from hfsavefix.saving.calls import hfsavefix_save
    from hfsavefix.shim import pins, preemption

    options = _options.parse(dtype, max_shard_size, timeout, writers=writers)._replace(merge_lora=merge_lora)
    if not isinstance(trainer, torch.nn.Module):
        with preemption.around_a_save(trainer.args.output_dir if path is None else path, trainer):
            hfsavefix_save.save_trainer(trainer, path, options, processing_class, pins.holds("all ranks enter _save"))
    elif path is None:
        raise ValueError("path is needed to save a model without a Trainer.")
    else:
        with preemption.around_a_save(path):
            hfsavefix_save.save_model_alone(trainer, path, options, processing_class)


def check(path: str | os.PathLike[str], base: str | os.PathLike[str] | None = None, *, deep: bool = False) -> Report:
    """Whether the folder loads as a complete model: see the report's `.ok` and `.problems`, or print it.

    `base`, a folder or a Hub name, is the model with which an adapter is compared.
    `deep` also reads the data, to check the manifest's digests and look for NaN and infinity.
    `path` may be a URL that fsspec opens. No weights are downloaded then, so `deep` and `base` raise `ValueError`.
    """
    from pathlib import Path

    from hfsavefix.offline import checking, mirrors

    if mirrors.is_url(path):
        if deep or base:
            raise ValueError(mirrors.NEEDS_THE_WEIGHTS)
        return mirrors.check(os.fspath(path))
    return checking.check(Path(path), deep, base)


def recover(
    src: str | os.PathLike[str],
    dst: str | os.PathLike[str],
    base: str | os.PathLike[str] | None = None,
    dtype: str | torch.dtype | None = None,
    *,
    overwrite: bool = False,
    max_shard_size: int | str | None = None,
    merge_lora: bool = False,
    best: bool = False,
) -> Path | str:
    """Turn a run folder, a checkpoint, a badly saved folder or a weight file into a model in `dst`.

    Returns where the weights were. `base`, a folder or a Hub name, supplies a missing config and tokenizer.
    With `merge_lora`, the adapter in `src` is merged into the weights of `base`, by default the one that it names.
    With `best`, the run's best checkpoint is taken in place of its latest save.
    `src` may be a URL that fsspec opens. Only what is needed is downloaded, and the result is then a URL too.
    """
    from pathlib import Path

    from hfsavefix.offline import downloading, mirrors, recovery

    options = _options.parse(dtype, max_shard_size)._replace(merge_lora=merge_lora)
    if mirrors.is_url(src):
        return downloading.recover(os.fspath(src), Path(dst), base, options, overwrite, best)
    if mirrors.has_uploads(Path(src)):
        return Path(downloading.recover(os.path.abspath(src), Path(dst), base, options, overwrite, best))
    return recovery.recover(Path(src), Path(dst), base, options, overwrite, best)
