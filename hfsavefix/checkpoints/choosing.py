"""Which checkpoint a run resumes from. Each rank judges the files that it can see, and all take the same one."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from hfsavefix.errors import SaveError, some
from hfsavefix.formats import checkpoints
from hfsavefix.formats.checkpoints import Lack
from hfsavefix.log import logger
from hfsavefix.ranks.agreement import Ranks


class NoCheckpointError(SaveError, ValueError):
    """Scripts catch the `ValueError` with which transformers says that there is nothing to resume from."""


class _Run:
    """A run folder as all ranks see it. Every method is collective, and gives all ranks the same answer."""

    def __init__(self, folder: Path, ranks: Ranks, rank: int, lists: bool) -> None:
        self.folder, self.ranks, self.rank = folder, ranks, rank
        mine = [path.name for path in checkpoints.newest_first(folder)] if lists else None
        names = {name for each in ranks.exchange("listed", mine).values() for name in each}
        self.names = sorted(names, key=lambda name: (_step(name), name), reverse=True)
        self._lacks: dict[str, list[Lack]] = {}

    def lacks(self, name: str) -> list[Lack]:
        if name not in self._lacks:
            found = self.ranks.exchange(f"judged {name}", checkpoints.lacks(self.folder / name, self.rank) or None)
            self._lacks[name] = list(dict.fromkeys(Lack(*lack) for each in found.values() for lack in each))
        return self._lacks[name]

    def first_whole(self, names: Iterable[str]) -> str | None:
        return next((name for name in names if not self.lacks(name)), None)

    def first_usable(self, names: Iterable[str]) -> str | None:
        return next((name for name in names if not any(lack.is_fatal for lack in self.lacks(name))), None)

    def faults(self, names: Iterable[str]) -> str:
        return ". ".join(fault(self.folder / name, self.lacks(name)) for name in names)


def fault(checkpoint: Path, lacks: list[Lack]) -> str:
    return f"{checkpoint} is incomplete: it lacks {'; '.join(lack.what for lack in lacks[:4])}"


def choose(asked: Path | None, output_dir: Path, ranks: Ranks, rank: int, lists: bool) -> Path | None:
    """The checkpoint to take in place of `asked`, or of the newest if that is None. None leaves it to upstream."""
    run = _Run(output_dir if asked is None else asked.parent, ranks, rank, lists)
    # Scripts look for the newest themselves, and on separate disks their answers can differ.
    wishes = ranks.exchange("asked", None if asked is None else (asked.name, asked.is_dir())).values()
    if not (any(exists for _, exists in wishes) if wishes else run.names):
        return None
    if any(checkpoints.step_in_name(Path(name)) is None for name, _ in wishes):
        return _as_given(asked, rank)
    wanted = min((name for name, _ in wishes), key=_step) if wishes else run.names[0]
    is_newest = wanted in run.names and (not wishes or run.names[0] in [name for name, _ in wishes])
    candidates = run.names[run.names.index(wanted) :] if is_newest else [wanted]

    chosen = run.first_whole(candidates)
    if chosen is None and not is_newest and run.first_whole(run.names):
        whole = some((name for name in run.names if not run.lacks(name)), 8)
        raise SaveError(f"{run.faults([wanted])}. Resume from a whole one in {run.folder}: {whole}.")
    chosen = chosen or run.first_usable(candidates)
    if chosen is None:
        raise NoCheckpointError(
            f"{run.faults(candidates[:3])}. There is no whole checkpoint to take in its place. Train without "
            "resume_from_checkpoint to start again; `hfsavefix recover` may still get the weights out."
        )
    passed_over = candidates[: candidates.index(chosen)]
    if rank == 0 and run.lacks(chosen):
        faults = run.faults([*passed_over[:3], chosen])
        logger.warning(f"{faults}. Resuming from {chosen} for want of a whole one, so the run may go on differently")
    elif rank == 0 and passed_over:
        logger.warning(f"{run.faults(passed_over[:3])}. Resuming from {chosen}")
    return run.folder / chosen


def _as_given(asked: Path | None, rank: int) -> Path | None:
    """A folder with a name of its own, such as the Hub's `last-checkpoint`, has no earlier one to fall back on."""
    lacks = checkpoints.lacks(asked, rank) if asked else []
    if asked and any(lack.is_fatal for lack in lacks):
        whole = some((path.name for path in checkpoints.newest_first(asked.parent) if not checkpoints.lacks(path)), 8)
        raise SaveError(f"{fault(asked, lacks)}. Resume from a whole checkpoint{whole and ': ' + whole}.")
    if asked and lacks:
        logger.warning(f"{fault(asked, lacks)}. The run may go on differently")
    return asked


def last(run: Path) -> Path | None:
    """For `get_last_checkpoint`, which one rank may call alone. Its folders need not be a Trainer's at all."""
    found = checkpoints.newest_first(run)
    chosen = next((path for path in found if not checkpoints.lacks(path)), None)
    chosen = chosen or next((path for path in found if not checkpoints.is_marked(path)), None)
    if found and chosen != found[0] and os.environ.get("RANK", "0") == "0":
        outcome = f"The last checkpoint is taken to be {chosen.name}" if chosen else "There is no other"
        logger.warning(f"{fault(found[0], checkpoints.lacks(found[0]))}. {outcome}")
    return chosen


def _step(name: str) -> int:
    return checkpoints.step_in_name(Path(name)) or 0
