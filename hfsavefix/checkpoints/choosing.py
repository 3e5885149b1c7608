"""Which checkpoint a run resumes from. Each node judges the files that it can see, and all take the same one."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path

from hfsavefix.checkpoints import catalogue
from hfsavefix.checkpoints import record as records
from hfsavefix.checkpoints.catalogue import Entry
from hfsavefix.checkpoints.record import Run
from hfsavefix.errors import SaveError, some
from hfsavefix.formats import checkpoints
from hfsavefix.formats.checkpoints import Damage, Lack, worst
from hfsavefix.log import logger
from hfsavefix.ranks.session import Session

TRAINERS, ACCELERATES = "checkpoint-*", "checkpoint_*"


class NoCheckpointError(SaveError, ValueError, FileNotFoundError):
    """Scripts catch the errors with which transformers says that there is nothing to resume from."""


@dataclasses.dataclass
class Chooser:
    """A run's folder as all ranks see it. Every method is collective, and gives all ranks the same answer."""

    folder: Path
    pattern: str
    session: Session
    lists: bool = True  # this rank does, for its node
    rank: int | None = None  # whose files it asks for; None for those of all
    has_own_loader: bool = False  # which knows best what files it needs
    lacking: dict[Path, list[Lack]] = dataclasses.field(default_factory=dict)

    def held(self) -> list[Entry]:
        found = catalogue.entries(self.folder, self.pattern) if self.lists else []
        offer = [{**dataclasses.asdict(each), "path": each.path.name} for each in found]
        merged = self.session.step("listed", offer or None, _merged)
        return [Entry(**{**e, "path": self.folder / e["path"], "run": e["run"] and Run(**e["run"])}) for e in merged]

    def lacks(self, checkpoint: Path) -> list[Lack]:
        if checkpoint not in self.lacking:
            found_here = catalogue.entry(checkpoint)
            is_recorded, record = found_here.run is not None, records.read(found_here.contents)
            # A record lists the files of a whole disk. Ranks that had one of their own may now share a node.
            looks = self.lists or not is_recorded or (record is not None and str(self.rank) in record.disks)
            mine = catalogue.lacks(checkpoint, self.rank, self.session.size) if looks else []
            if self.has_own_loader and not is_recorded:  # the names of the files then say nothing
                mine = [lack for lack in mine if lack.damage != Damage.LOST]
            found = self.session.step(f"judged {checkpoint.name}", mine or None, _union)
            self.lacking[checkpoint] = [Lack(what, Damage(damage)) for what, damage in found]
        return self.lacking[checkpoint]

    def last(self, held: list[Entry], passes_over: Damage) -> Entry | None:
        """Returns the last checkpoint that has no damage of this kind, or worse."""
        for each in catalogue.last_first(held)[0]:
            if all(lack.damage < passes_over for lack in self.lacks(each.path)):
                return each
        return None

    def choose(self, asked: Path | None) -> Path | None:
        """Returns the checkpoint to take for `asked`, which is None for the last. None leaves it to upstream."""
        held = self.held()
        # Scripts look for the newest themselves, and on separate disks their answers can differ.
        wishes = self.session.step("asked", None if asked is None else [(asked.name, asked.is_dir())], _union)
        if not (any(exists for _, exists in wishes) if wishes else held):
            return None
        if not wishes:
            return self._last_to_resume(held)
        names = sorted({name for name, _ in wishes}, key=lambda name: checkpoints.step_in_name(Path(name)) or 0)
        is_numbered = all(checkpoints.step_in_name(Path(name)) is not None for name in names)
        wanted = self.folder / names[0] if is_numbered or asked is None else asked
        lacks = self.lacks(wanted) if is_numbered or len(names) == 1 else []
        if worst(lacks) <= Damage.LOST:
            return self._announced(wanted, "")
        if not is_numbered and catalogue.UNFINISHED not in lacks:  # it may be no checkpoint, and upstream says so
            return None
        if is_numbered and held and _highest(held).path.name in names:  # what `get_last_checkpoint` gives on stock
            return self._last_to_resume(held)
        remedy = self._complete_ones(held) or "start again without resuming"
        raise NoCheckpointError(f"{wanted} is incomplete: it {catalogue.describe(lacks)}. Instead, {remedy}.")

    def _last_to_resume(self, held: list[Entry]) -> Path:
        chosen = self.last(held, Damage.UNLOADABLE)
        if chosen is None:
            raise NoCheckpointError(self.why_there_is_none(held))
        lacks = self.lacks(chosen.path)
        if worst(lacks) == Damage.LOST and not self.has_own_loader:
            # Not a ValueError: a script that caught this would start again, and rotate away what is left.
            raise SaveError(
                f"{chosen.path} is the last checkpoint, and {catalogue.describe(lacks)}. If that was deleted on "
                f"purpose, pass resume_from_checkpoint={str(chosen.path)!r} to go on without it. Otherwise "
                f"{self._complete_ones(held) or 'put back what it lacks'}."
            )
        return self._announced(chosen.path, self.passed_over(chosen, held))

    def _complete_ones(self, held: list[Entry]) -> str:
        names = some((each.path.name for each in held if worst(self.lacks(each.path)) == Damage.MINOR), 8)
        return names and f"pass the path of a complete one in {self.folder}: {names}"

    def why_there_is_none(self, held: list[Entry]) -> str:
        return (
            f"{self.folder} has no complete checkpoint of its latest run. {self.passed_over(None, held)}. Name one to "
            "go on from it all the same, or start again without resuming; `hfsavefix recover` may still get the "
            "weights out."
        )

    def passed_over(self, chosen: Entry | None, held: list[Entry]) -> str:
        """Says what stock would take, and why we do not. Empty if it takes `chosen`. This is not collective."""
        stocks = _highest(held)
        if chosen == stocks:
            return ""
        reasons = catalogue.reasons(chosen, *catalogue.last_first(held), self.lacking)
        reasons = {path: why for path, why in reasons.items() if chosen is None or path != chosen.path}
        return f"Without hfsavefix, {stocks.path} would be taken. Passed over: {_listed(reasons)}"

    def _announced(self, chosen: Path, passed_over: str) -> Path:
        if self.session.rank == 0:
            found, lacks = catalogue.entry(chosen), self.lacking.get(chosen)
            line = f"resuming from {chosen}, step {checkpoints.step_of(found.contents) or found.step}"
            logger.warning(f"{line}. {passed_over}") if passed_over else logger.info(line)
            if lacks:
                logger.warning(f"{chosen} {catalogue.describe(lacks)}, so the run may go on differently")
            if not found.is_finite:
                logger.warning(f"{chosen} holds NaN weights. To go on from before that, name an earlier checkpoint")
        return chosen


def _highest(held: list[Entry]) -> Entry:
    return max(held, key=lambda each: each.step)


def _listed(passed_over: dict[Path, str]) -> str:
    rest = f"; and {len(passed_over) - 3} more" if len(passed_over) > 3 else ""
    return "; ".join(f"{path.name}, which {why}" for path, why in list(passed_over.items())[:3]) + rest


def _merged(offers: dict[int, list[dict]]) -> list[dict]:
    """One entry for each name: the first node's."""
    return list({each["path"]: each for rank in sorted(offers, reverse=True) for each in offers[rank]}.values())


def _union(offers: dict[int, list]) -> list:
    return list({str(item): item for offer in offers.values() for item in offer}.values())


def last(run: Path) -> Path | None:
    """Answers for `get_last_checkpoint`, which one rank may call alone, and not only to resume."""
    chooser = Chooser(run, TRAINERS, Session())
    held = chooser.held()
    # Given None, a script would start again. That is right only if no write has ever ended.
    finished = (each for each in catalogue.last_first(held)[0] if each.is_finished)
    chosen = chooser.last(held, Damage.TORN) or next(finished, None)
    if held and (passed_over := chooser.passed_over(chosen, held)) and os.environ.get("RANK", "0") == "0":
        outcome = f"the last checkpoint is taken to be {chosen.path}" if chosen else f"{run} has no last checkpoint"
        logger.warning(f"{outcome}. {passed_over}")
    return chosen.path if chosen else None
