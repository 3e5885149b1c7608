"""Which checkpoint a run resumes from. Each rank judges the files that it can see, and all take the same one."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from transformers import Trainer

from hfsavefix import trainers
from hfsavefix.checkpoints import committing
from hfsavefix.errors import SaveError, some
from hfsavefix.formats import checkpoints
from hfsavefix.formats.checkpoints import Lack
from hfsavefix.log import logger
from hfsavefix.ranks.session import Session


class NoCheckpointError(SaveError, ValueError):
    """Scripts catch the `ValueError` with which transformers says that there is nothing to resume from."""


class _Run:
    """A run folder as all ranks see it. Every method is collective, and gives all ranks the same answer."""

    def __init__(self, folder: Path, session: Session, rank: int, lists: bool) -> None:
        self.folder, self.session, self.rank = folder, session, rank
        mine = [path.name for path in checkpoints.newest_first(folder)] if lists else None
        names = session.step("listed", mine, _union)
        self.names = sorted(names, key=lambda name: (_step(name), name), reverse=True)
        self._lacks: dict[str, list[Lack]] = {}

    def lacks(self, name: str) -> list[Lack]:
        if name not in self._lacks:
            found = self.session.step(f"judged {name}", checkpoints.lacks(self.folder / name, self.rank), _union)
            self._lacks[name] = [Lack(*lack) for lack in found]
        return self._lacks[name]

    def first_whole(self, names: Iterable[str]) -> str | None:
        return next((name for name in names if not self.lacks(name)), None)

    def first_usable(self, names: Iterable[str]) -> str | None:
        return next((name for name in names if not any(lack.is_fatal for lack in self.lacks(name))), None)

    def faults(self, names: Iterable[str]) -> str:
        return ". ".join(fault(self.folder / name, self.lacks(name)) for name in names)


def _union(offers: dict[int, list]) -> list:
    return list({str(item): item for offer in offers.values() for item in offer}.values())


def fault(checkpoint: Path, lacks: list[Lack]) -> str:
    return f"{checkpoint} is incomplete: it lacks {'; '.join(lack.what for lack in lacks[:4])}"


def for_resuming(trainer: Trainer, given: object, timeout: float | None) -> object:
    """Collective. What `train` gets in place of `resume_from_checkpoint`."""
    if given is not True and not (given and isinstance(given, (str, os.PathLike))):
        return given
    asked, args = None if given is True else Path(given), trainer.args
    session, run = trainers.session_of(trainer, timeout), Path(args.output_dir or "")
    with committing.meeting(session, "train() with resume_from_checkpoint", run):
        lists = args.local_process_index == 0 or args.should_save  # each node may have its own disk
        chosen = _choose(asked, run, session, args.process_index, lists)
    return given if chosen in (None, asked) else str(chosen)


def _choose(asked: Path | None, output_dir: Path, session: Session, rank: int, lists: bool) -> Path | None:
    """The checkpoint to take in place of `asked`, or of the newest if that is None. None leaves it to upstream."""
    run = _Run(output_dir if asked is None else asked.parent, session, rank, lists)
    # Scripts look for the newest themselves, and on separate disks their answers can differ.
    wishes = session.step("asked", None if asked is None else [(asked.name, asked.is_dir())], _union)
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
