"""A checkpoint carries a marker until every rank's part of it is on disk. Only then may an older one be deleted."""

from __future__ import annotations

import contextlib
import functools
import shutil
from collections.abc import Iterator
from pathlib import Path

from transformers import Trainer

from hfsavefix import trainers
from hfsavefix.errors import SaveError, describe
from hfsavefix.formats import checkpoints
from hfsavefix.formats.checkpoints import MARKER
from hfsavefix.log import logger
from hfsavefix.ranks.agreement import Ranks, RanksMissingError
from hfsavefix.storage import disk

_PROBE = "_probe-hfsavefix"


def keeps_a_disk(trainer: Trainer) -> bool:
    """One rank on each node looks after the folder, since each node may have its own."""
    return trainer.args.local_process_index == 0 or trainer.args.should_save


@contextlib.contextmanager
def meeting(trainer: Trainer, channel: str, timeout: float | None, grace: float | None) -> Iterator[Ranks]:
    """All ranks, together. With a `grace`, a rank that has waited so many seconds for the others goes on alone."""
    ranks, own_failure = trainers.all_ranks(trainer, timeout), None
    ranks.call = "for the same checkpoint"
    patience, ranks.timeout = ranks.timeout, grace or ranks.timeout
    try:
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(ranks.together(channel))
            except RanksMissingError:
                if grace is None:
                    raise
                ranks = Ranks()
            ranks.timeout, ranks.writers = patience, [0]  # rank 0 writes the most, and may take as long as it needs
            try:
                yield ranks
            except Exception as error:
                own_failure = error
                raise SaveError(describe(error)) from error  # even a failed save_model is news to the other ranks
    except SaveError as error:
        failure = own_failure or error
    else:
        return
    if isinstance(failure, RanksMissingError):
        raise SaveError(
            f"not every rank took part in the {channel} in {trainer.args.output_dir}: {str(failure).split('. ')[0]}. "
            "Look at the missing ranks' logs, and call hfsavefix.apply() on every rank."
        )
    raise failure


@contextlib.contextmanager
def marked(trainer: Trainer, folder: Path, ranks: Ranks) -> Iterator[None]:
    """Surrounds the writing of a checkpoint. If that fails on any rank, the marker stays."""
    is_alone = ranks.size < trainer.args.world_size
    is_keeper = trainer.args.should_save if is_alone else keeps_a_disk(trainer)
    if is_keeper:
        is_torn = folder.is_dir() and checkpoints.lacks(folder)
        folder.mkdir(parents=True, exist_ok=True)
        _mark(folder)
        if is_torn and not is_alone:  # alone, it cannot know that the others have not begun to write
            _clear(folder)
    ranks.exchange("marked")
    yield
    ranks.exchange("written")
    if is_keeper:
        for path in (*folder.rglob("*"), folder, folder.parent):
            if path.name != MARKER and (path.is_file() or path.is_dir()):
                with contextlib.suppress(FileNotFoundError):
                    disk.sync(path)
    ranks.exchange("synced")
    if is_keeper:
        if (folder / MARKER).exists():
            (folder / MARKER).unlink(missing_ok=True)  # on a shared disk, another node's keeper may be first
        disk.sync(folder)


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


def counted(ordered: list[str], written: Path | None, best: str | None) -> list[str]:
    """Of upstream's list for rotation, oldest first, the checkpoints that count towards `save_total_limit`."""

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


def remove_torn(written: Path, limit: int | None, best: str | None) -> None:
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
