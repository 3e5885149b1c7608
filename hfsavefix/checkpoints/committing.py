"""A checkpoint carries a marker until every rank's part of it is on disk. Only then may an older one be deleted."""

from __future__ import annotations

import contextlib
import functools
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from transformers import Trainer

from hfsavefix import context, trainers
from hfsavefix.context import Context, Kind
from hfsavefix.errors import SaveError, describe
from hfsavefix.formats import checkpoints
from hfsavefix.formats.checkpoints import MARKER
from hfsavefix.log import logger
from hfsavefix.plan import planning
from hfsavefix.ranks.session import RanksMissingError, Session
from hfsavefix.storage import disk

_PROBE = "_probe-hfsavefix"


@contextlib.contextmanager
def meeting(session: Session, call: str, folder: Path) -> Iterator[None]:
    """A rank that fails in it raises its own error, as on stock. The others raise `SaveError`."""
    own_failure = None
    try:
        with session.meeting(call, folder):
            try:
                yield
            except Exception as error:
                own_failure = error
                raise SaveError(describe(error)) from error  # even a failed save_model is news to the other ranks
    except SaveError as error:
        failure = own_failure or error
    else:
        return
    raise SaveError(f"{folder}: {failure}.") if isinstance(failure, RanksMissingError) else failure


@contextlib.contextmanager
def protected(trainer: Trainer, trial: object, timeout: float | None) -> Iterator[None]:
    """Surrounds upstream's `_save_checkpoint`. If that fails on any rank, the marker stays."""
    args, folder = trainer.args, trainers.checkpoint_folder(trainer, trial)
    session = trainers.session_of(trainer, timeout)
    is_alone = session.size > 1 and not _all_ranks_come(trainer, trial, session)
    session = Session() if is_alone else session
    # Each node may have its own disk. Without the optimizer and the RNG, only a rank that saves writes to it.
    is_responsible = args.should_save or not (is_alone or args.save_only_model or args.local_process_index)
    postponed: list[Callable[[], object]] = []
    with meeting(session, "_save_checkpoint()", folder):
        if is_responsible:
            _begin(folder, may_clear=not is_alone)  # alone, it cannot know that the others have not begun to write
        session.wait("marked")
        with context.entered(Context(Kind.CHECKPOINT, trainer, folder, postponed)), _postponing(trainer, postponed):
            yield
        session.wait("written")
        if is_responsible:
            _sync(folder)
        session.wait("synced")
        if is_responsible and (folder / MARKER).exists():
            (folder / MARKER).unlink(missing_ok=True)  # on a shared disk, another node may be first
            disk.sync(folder)
        if postponed:
            _remove_torn(folder, args.save_total_limit, trainer.state.best_model_checkpoint)
        with context.entered(Context(Kind.CHECKPOINT, trainer, folder)):
            for call in postponed:
                call()


@contextlib.contextmanager
def _postponing(trainer: Trainer, postponed: list[Callable[[], object]]) -> Iterator[None]:
    """Notes the calls to rotate and to push. On the instance, so that an override's own work waits too."""

    def note(method: Callable, *args: object, **kwargs: object) -> None:
        postponed.append(functools.partial(method, *args, **kwargs))

    names = [name for name in ("_rotate_checkpoints", "_push_from_checkpoint") if hasattr(trainer, name)]
    own = {name: vars(trainer)[name] for name in names if name in vars(trainer)}
    vars(trainer).update({name: functools.partial(note, getattr(trainer, name)) for name in names})
    try:
        yield
    finally:
        for name in names:
            delattr(trainer, name)
        vars(trainer).update(own)


def _all_ranks_come(trainer: Trainer, trial: object, session: Session) -> bool:
    """They do if the training loop asks, or if upstream's checkpoint has a collective."""
    is_cut = trainers.is_cut_by_transformers(trainer.model)
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or is_cut or trainers.on_xla():
        return True
    stores_flos = trial is None and planning.is_code_of(trainer, "store_flos", "transformers.trainer")
    # Under DDP, a run in which only some ranks have hfsavefix is right as it is.
    return (stores_flos or trainers.is_asked_to_checkpoint(trainer)) and not session.inactive_ranks()


def _begin(folder: Path, may_clear: bool) -> None:
    is_torn = folder.is_dir() and checkpoints.lacks(folder)
    folder.mkdir(parents=True, exist_ok=True)
    _mark(folder)
    if is_torn and may_clear:
        _clear(folder)


def _sync(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder, folder.parent):
        if path.name != MARKER and (path.is_file() or path.is_dir()):
            with contextlib.suppress(FileNotFoundError):
                disk.sync(path)


def _mark(folder: Path) -> None:
    """Not on a mount that cannot delete files, where the marker would stay for good."""
    probe = folder / _PROBE
    with contextlib.suppress(FileExistsError):
        probe.touch(exist_ok=False)
    try:
        probe.unlink(missing_ok=True)
    except OSError as error:
        return _warn_once(error.strerror)
    with contextlib.suppress(FileExistsError), open(folder / MARKER, "x") as marker:
        marker.write("This checkpoint is being written, or its run died. Do not resume from it.\n")
    return disk.sync(folder)


@functools.cache
def _warn_once(cause: str | None) -> None:
    logger.warning(f"this filesystem cannot delete files ({cause}), so a torn checkpoint is known only by its files")


def _clear(folder: Path) -> None:
    """Only what Trainer writes again: an override may already have put files of its own here."""
    for path in folder.iterdir():
        if checkpoints.is_training_state(path.name):
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                with contextlib.suppress(OSError):  # it is overwritten then, as on stock
                    path.unlink()


def counted(ordered: list[str], best: str | None) -> list[str]:
    """Of upstream's list for rotation, oldest first, the checkpoints that count towards `save_total_limit`."""
    now, written = context.current(), None
    if now.kind is Kind.CHECKPOINT and now.trainer is not None:
        written, best = now.folder, now.trainer.state.best_model_checkpoint

    def counts(name: str) -> bool:
        if written is None:  # an override rotates, and its checkpoints may hold anything
            return not (Path(name) / checkpoints.MARKER).exists()
        return _is(name, written) or _is(name, best) or not checkpoints.lacks(Path(name))

    whole = list(filter(counts, ordered))
    if len(whole) == len(ordered):
        return ordered
    # Upstream spares the last two, and had put the best before a last one that may now be gone.
    newest = written or next(reversed(whole), None)
    return sorted(whole, key=lambda name: (_is(name, newest), _is(name, best)))


def _remove_torn(written: Path, limit: int | None, best: str | None) -> None:
    """Rotation does not see torn checkpoints. They go once `limit` later ones exist, as they would on stock."""
    if limit is None or limit <= 0:
        return
    for path in checkpoints.newest_first(written.parent)[limit:]:
        is_older = (checkpoints.step_in_name(path) or 0) < (checkpoints.step_in_name(written) or 0)
        if is_older and not _is(path, best) and checkpoints.lacks(path):
            logger.info(f"deleting the incomplete {path}, as save_total_limit is {limit}")
            shutil.rmtree(path, ignore_errors=True)


def _is(path: str | Path, other: str | Path | None) -> bool:
    return other is not None and Path(path).resolve() == Path(other).resolve()
