"""`Accelerator.save_state` and `load_state`, in a loop without a Trainer."""

from __future__ import annotations

import contextlib
import copy
import functools
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hfsavefix import bugs, context
from hfsavefix.checkpoints import (
    checkpoint,
    committing,
    facts,
    interruptions,
    lineage,
    listing,
    replacing,
    rotation,
)
from hfsavefix.checkpoints.record import Record
from hfsavefix.context import Folder, Kind
from hfsavefix.errors import SaveError
from hfsavefix.formats import checkpoints
from hfsavefix.log import logger
from hfsavefix.model.stand_ins.trainer import copy_of
from hfsavefix.ranks import finding
from hfsavefix.ranks.session import Session

TIMEOUT_SECONDS = 1800  # as Trainer's ddp_timeout
_WEIGHTS = ("model.safetensors", "model_[0-9]*.safetensors", "pytorch_model.bin", "pytorch_model_[0-9]*.bin")
_OTHER_WAYS = ("XLA", "TPU", "MEGATRON_LM")


class NameTakenError(SaveError, ValueError):
    """Scripts catch the `ValueError` with which accelerate refuses to write over a numbered checkpoint."""


def _is_ours(accelerator: Any, folder: Path) -> bool:
    """Returns whether a loop is saving or loading, and not a script that adds to a Trainer's checkpoint."""
    is_a_loop = context.current().kind is Kind.SCRIPT and not (folder / checkpoints.STATE).exists()
    return is_a_loop and accelerator.distributed_type.value not in _OTHER_WAYS


def _is_sharded(accelerator: Any) -> bool:
    return accelerator.distributed_type.value in ("FSDP", "DEEPSPEED")


def save(upstream: Callable[[Any, Any], object], accelerator: Any, given: Folder | None, timeout: float | None) -> Any:
    project = accelerator.project_configuration
    is_numbered = bool(project.automatic_checkpoint_naming)
    name = Path(project.project_dir or "", checkpoints.OF_A_PROJECT, f"checkpoint_{project.iteration}")
    folder = (name if is_numbered else Path(given or "")).absolute()
    if not ((project.project_dir if is_numbered else given) and _is_ours(accelerator, folder)):
        return upstream(accelerator, given)
    if not (is_numbered or _is_sharded(accelerator) or accelerator.num_processes == 1):
        # Upstream has no collective, so a script may call it on one rank.
        writes = accelerator.is_local_main_process if project.save_on_each_node else accelerator.is_main_process
        with committing.marked(folder, _file_set_of(accelerator)) if writes else contextlib.nullcontext():
            return upstream(accelerator, given)

    session = finding.in_process_group(timeout or TIMEOUT_SECONDS) if accelerator.num_processes > 1 else Session()
    plain = copy.copy(project)
    plain.automatic_checkpoint_naming = False  # upstream would delete the older checkpoints first
    file_set = _file_set_of(accelerator)
    write = committing.Write(
        folder,
        file_set,
        accelerator.is_local_main_process,
        functools.partial(lineage.run_of, accelerator, folder.parent),
        functools.partial(_facts, accelerator),
        functools.partial(facts.has_nan, accelerator._models),
    )
    with committing.meeting(session, "save_state()", folder):
        if is_numbered:
            _require_a_free_name(folder, project.total_limit, session)
        with committing.protected(write, session), copy_of(accelerator, project_configuration=plain) as clone:
            result = upstream(clone, str(name) if is_numbered else given)
        project.iteration = plain.iteration
        if is_numbered and accelerator.is_main_process and project.total_limit is not None:
            with bugs.survived():
                _rotate(folder, project.total_limit)
    return result


def _file_set_of(accelerator: Any) -> replacing.FileSet:
    count = len(accelerator._custom_objects)
    last = f"custom_checkpoint_{count - 1}.pkl" if count else "random_states_0.pkl"
    has_hooks = bool(accelerator._save_model_state_pre_hook)
    return replacing.FileSet(() if _is_sharded(accelerator) else _WEIGHTS, last, has_hooks, shadows=False)


def _facts(accelerator: Any) -> Record:
    pairs = zip(accelerator._models[:1], accelerator._optimizers)
    return Record(
        step=accelerator.project_configuration.iteration,
        backend=facts.backend_of(accelerator),
        ranks=accelerator.num_processes,
        accumulation=accelerator.gradient_accumulation_steps,
        parameters=next((facts.parameter_names(*pair) for pair in pairs), []),
    )


def _oldest_first(run: Path) -> list[str]:
    return [str(path) for path in reversed(checkpoints.newest_first(run, listing.ACCELERATES))]


def _require_a_free_name(folder: Path, limit: int | None, session: Session) -> None:
    """Raises as stock does if a finished checkpoint has this name, unless rotation would have deleted it."""

    def is_taken(_: object) -> bool:
        held = _oldest_first(folder.parent)
        kept = held if limit is None else held[max(len(held) + 1 - limit, 0) :]
        return str(folder) in kept and not checkpoint.read(folder).has(checkpoints.Damage.UNLOADABLE)

    if session.step("named", None, is_taken):
        raise NameTakenError(
            f"{folder} already exists, and nothing was changed. After load_state(), set "
            "accelerator.project_configuration.iteration to the number of the next checkpoint."
        )


def _rotate(written: Path, limit: int) -> None:
    held = rotation.offered(_oldest_first(written.parent), written)
    others = [name for name in held if name != str(written)]
    for name in others[: max(len(others) + 1 - limit, 0)]:
        logger.info(f"deleting {name}, as total_limit is {limit}")
        shutil.rmtree(name, ignore_errors=True)


def to_load(accelerator: Any, given: Folder | None, timeout: float | None) -> Folder | None:
    """Returns what `load_state` gets in place of its `input_dir`."""
    project = accelerator.project_configuration
    run = Path(project.project_dir or "", checkpoints.OF_A_PROJECT)
    chosen = None if given is None else Path(given).expanduser()
    if not (chosen or run).is_dir() or not _is_ours(accelerator, chosen or run):
        return given
    # Stock takes the highest number in any name.
    has_usual_names = chosen or all(re.fullmatch(r"checkpoint_\d+|\D*", path.name) for path in run.iterdir())
    if chosen is None and project.automatic_checkpoint_naming and has_usual_names:
        meets = _is_sharded(accelerator) and accelerator.num_processes > 1
        session = finding.in_process_group(timeout or TIMEOUT_SECONDS) if meets else Session(accelerator.process_index)
        # accelerate loads only what the script has prepared, and raises if any of that is missing.
        listed = listing.Listing(
            run, listing.ACCELERATES, session, rank=accelerator.process_index, loads_in_its_own_way=True
        )
        with committing.meeting(session, "load_state()", run):
            taken = listed.take_to_resume(None)
        chosen = taken.path if taken else None
    if chosen is None:
        return None
    if accelerator.num_processes == 1:  # several need not meet, so they read the earlier write where it lies
        replacing.put_back(chosen, _file_set_of(accelerator))
    found = checkpoint.read(chosen)
    if interruptions.is_interrupted(chosen) and not found.is_finished:
        raise SaveError(f"{chosen} is incomplete: its save did not end. Load an earlier checkpoint.")
    lineage.note_start(accelerator, chosen)
    return given if given is not None and found.contents == chosen else str(found.contents)
