"""`Checkpoint`: what is known of one, whether hfsavefix or stock has written it, on a disk or in the mirror.

Nothing here changes a file.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hfsavefix.checkpoints import interruptions
from hfsavefix.checkpoints import record as records
from hfsavefix.checkpoints.interruptions import ALL_MOVED
from hfsavefix.checkpoints.record import Marker, Record, Run
from hfsavefix.errors import SaveError
from hfsavefix.formats import checkpoints
from hfsavefix.formats import folder as folders
from hfsavefix.formats.checkpoints import PREVIOUS, STATE, Damage, Problem

UNFINISHED = Problem("was not finished", Damage.TORN)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    run: Run | None = None  # None if it has neither a record nor a marker of ours
    is_finished: bool = True  # no write of it is under way, or the one before can be put back
    is_finite: bool = True  # no trained weight is NaN
    # A run may have hundreds of checkpoints with a file for each rank, so only those that matter are examined.
    examine: Callable[[], Sequence[Problem]] = field(default=tuple, compare=False, repr=False)

    @functools.cached_property
    def problems(self) -> Sequence[Problem]:
        """Lists what keeps it from resuming exactly."""
        return self.examine()

    def has(self, damage: Damage) -> bool:
        """Returns whether it has a problem that is at least this bad."""
        return any(problem.damage >= damage for problem in self.problems)

    def describe_problems(self) -> str:
        return ", and ".join(problem.text for problem in self.problems[:4])

    @property
    def run_id(self) -> str:
        return self.run.id if self.run else ""

    @property
    def start(self) -> int:
        return self.run.start if self.run else 0

    @property
    def contents(self) -> Path:
        """Returns where the finished write's files are. An interrupted second write has moved them aside."""
        has_previous = self.is_finished and (self.path / PREVIOUS / ALL_MOVED).exists()
        return self.path / PREVIOUS if has_previous and interruptions.is_interrupted(self.path) else self.path

    @property
    def resumed_step(self) -> int:
        """Returns the step from which Trainer would go on. A person may have edited it, or renamed the folder."""
        return checkpoints.step_of(self.contents) or self.step

    def best(self) -> str | None:
        """Returns the name of its run's best checkpoint so far. Trainer's path is stale after a move."""
        with contextlib.suppress(SaveError, OSError):
            best = folders.read_json(self.contents / STATE).get("best_model_checkpoint")
            return Path(best).name if isinstance(best, str) else None
        return None


def read(path: Path) -> Checkpoint:
    """Describes the checkpoint in a local folder, as this rank sees it."""
    marker, is_torn = records.read_marker(path), interruptions.is_interrupted(path)
    has_previous = is_torn and interruptions.can_be_put_back(path)
    record = (records.read(path / PREVIOUS) if has_previous else None) or records.read(path)
    step = checkpoints.step_in_name(path)
    step = (checkpoints.step_of(path) or 0) if step is None else step
    examine = functools.partial(problems_of, path)
    if is_torn and not has_previous:
        return Checkpoint(path, step, marker.run if marker and marker.nonces else None, False, examine=examine)
    is_finished = any(path.glob("[!_]*"))  # an empty folder's writer died before it could put the marker in
    is_finite = (record or marker or Marker()).finite
    return Checkpoint(path, step, record.run if record else None, is_finished, is_finite, examine)


def read_all(folder: Path, pattern: str = "checkpoint[-_]*") -> list[Checkpoint]:
    """Describes the checkpoints in a run's folder, the highest step first."""
    return [read(path) for path in checkpoints.newest_first(folder, pattern)]


def problems_of(path: Path, rank: int | None = None, ranks: int = 0) -> list[Problem]:
    """Examines the files. Given a `rank` of so many `ranks`, only those that it reads are asked for."""
    if not path.is_dir():
        return [Problem("is missing its folder", Damage.UNLOADABLE)]
    try:
        found = read(path)
        if not found.is_finished:
            return [UNFINISHED]
        if (record := records.read(found.contents)) is None or not record.files:
            return checkpoints.problems_in_files(found.contents, rank)
        each_disk = (list(_problems_among(names, found.contents, record)) for names in record.files_of(rank, ranks))
        return min(each_disk, key=len)
    except OSError as error:
        return [Problem(f"has files that cannot be read ({error})", Damage.LOST)]


def _problems_among(names: list[str], folder: Path, record: Record) -> Iterator[Problem]:
    present = {name for name in names if (folder / name).is_file()}
    if truncated := [name for name in present if checkpoints.is_truncated(folder / name, record.files[name])]:
        yield checkpoints.truncated(truncated)
    absent = set(names) - present
    # The weights may have been split into shards, or converted to the other format.
    if absent and folders.entry_point(folder) and not any(checkpoints.absent_weights(folder)):
        absent = {name for name in absent if "/" in name or not folders.is_any_weight_file(Path(name))}
    yield from checkpoints.missing(absent)
