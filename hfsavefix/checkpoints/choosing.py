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
from hfsavefix.formats.checkpoints import Lack
from hfsavefix.log import logger
from hfsavefix.ranks.session import Session

TRAINERS, ACCELERATES = "checkpoint-*", "checkpoint_*"
_for_want_of_better: set[Path] = set()  # what `last` has returned although it lacks files


class NoCheckpointError(SaveError, ValueError):
    """Scripts catch the `ValueError` with which transformers says that there is nothing to resume from."""


@dataclasses.dataclass
class Chooser:
    """A run's folder as all ranks see it. Every method is collective, and gives all ranks the same answer."""

    folder: Path
    pattern: str
    session: Session
    lists: bool = True  # this rank does, for its node
    rank: int | None = None  # whose files it asks for; None for those of all
    has_own_loader: bool = False  # so the names of the files say nothing, where there is no record
    needs_only_weights: bool = False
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
            is_lenient = self.needs_only_weights or (self.has_own_loader and not is_recorded)
            mine = [lack for lack in mine if lack.is_fatal or not is_lenient]
            found = self.session.step(f"judged {checkpoint.name}", mine or None, _union)
            self.lacking[checkpoint] = [Lack(*lack) for lack in found]
        return self.lacking[checkpoint]

    def latest(self, held: list[Entry]) -> tuple[Entry | None, dict[Path, str]]:
        """The latest run's latest complete checkpoint, and what is passed over."""

        def order(_: object) -> list[list[str]] | str:
            try:
                return [[each.path.name for each in part] for part in catalogue.of_the_latest_run(held)]
            except catalogue.AmbiguousError as error:
                return str(error)

        names, by_name = self.session.step("ordered", None, order), {each.path.name: each for each in held}
        if isinstance(names, str):
            raise catalogue.AmbiguousError(names)
        own, others = ([by_name[name] for name in part] for part in names)
        chosen = next((each for each in catalogue.worth_resuming(own) if not self.lacks(each.path)), None)
        return chosen, catalogue.reasons(chosen, own, others, self.lacking)

    def choose(self, asked: Path | None) -> Path | None:
        """The checkpoint to take for `asked`, which is None if the choice is ours. None leaves it to upstream."""
        held = self.held()
        # Scripts look for the newest themselves, and on separate disks their answers can differ.
        wish = None if asked is None else [(asked.name, asked.is_dir(), asked.absolute() in _for_want_of_better)]
        wishes = self.session.step("asked", wish, _union)
        if not (any(exists for _, exists, _ in wishes) if wishes else held):
            return None
        names = sorted({name for name, _, _ in wishes}, key=lambda name: checkpoints.step_in_name(Path(name)) or 0)
        if not wishes or any(was_ours for _, _, was_ours in wishes):
            return self._ours(held)
        is_numbered = all(checkpoints.step_in_name(Path(name)) is not None for name in names)
        wanted = self.folder / names[0] if is_numbered or asked is None else asked
        lacks = self.lacks(wanted) if is_numbered or len(names) == 1 else []
        if not any(lack.is_fatal for lack in lacks):
            if lacks and self.session.rank == 0:
                logger.warning(f"{wanted} {catalogue.describe(lacks)}, so the run may go on differently")
            return self._announced(wanted, {})
        if is_numbered and held and max(held, key=lambda each: each.step).path.name in names:  # it meant "the latest"
            return self._ours(held)
        whole = some((each.path.name for each in held if not self.lacks(each.path)), 8)
        remedy = f"Resume from a complete one in {self.folder}: {whole}" if whole else "There is no complete one there"
        raise NoCheckpointError(f"{wanted} is incomplete: it {catalogue.describe(lacks)}. {remedy}.")

    def _ours(self, held: list[Entry]) -> Path:
        chosen, passed_over = self.latest(held)
        if chosen is None:
            # A script that caught this would start again, and rotate away what is left.
            may_serve = any(not any(lack.is_fatal for lack in lacks) for lacks in self.lacking.values())
            may_serve = may_serve or not all(each.is_finite for each in held)
            raise (SaveError if may_serve else NoCheckpointError)(
                f"{self.folder} has no complete checkpoint of its latest run: {_listed(passed_over)}. Name one to go "
                "on from it all the same, or start again without resuming; `hfsavefix recover` may still get the "
                "weights out."
            )
        return self._announced(chosen.path, passed_over)

    def _announced(self, chosen: Path, passed_over: dict[Path, str]) -> Path:
        if self.session.rank == 0:
            found = catalogue.entry(chosen)
            line = f"resuming from {chosen}, step {checkpoints.step_of(found.contents) or found.step}"
            logger.warning(f"{line}. Passed over: {_listed(passed_over)}") if passed_over else logger.info(line)
        return chosen


def _listed(passed_over: dict[Path, str]) -> str:
    rest = f"; and {len(passed_over) - 3} more" if len(passed_over) > 3 else ""
    return "; ".join(f"{path.name}, which {why}" for path, why in list(passed_over.items())[:3]) + rest


def _merged(offers: dict[int, list[dict]]) -> list[dict]:
    """One entry for each name: the first node's."""
    return list({each["path"]: each for rank in sorted(offers, reverse=True) for each in offers[rank]}.values())


def _union(offers: dict[int, list]) -> list:
    return list({str(item): item for offer in offers.values() for item in offer}.values())


def last(run: Path) -> Path | None:
    """For `get_last_checkpoint`, which one rank may call alone, and not only to resume."""
    chooser = Chooser(run, TRAINERS, Session())
    held = chooser.held()
    chosen, passed_over = chooser.latest(held)
    if chosen is None:  # its folders may have been stripped on purpose, or be no Trainer's at all
        chosen = next((each for each in catalogue.of_the_latest_run(held)[0] if each.is_finished), None)
        _for_want_of_better.update([chosen.path.absolute()] if chosen else [])
    else:
        _for_want_of_better.discard(chosen.path.absolute())
    passed_over.pop(chosen.path if chosen else run, None)
    if passed_over and os.environ.get("RANK", "0") == "0":
        outcome = f"the last checkpoint is taken to be {chosen.path}" if chosen else f"{run} has no last checkpoint"
        logger.warning(f"{outcome}. Passed over: {_listed(passed_over)}")
    return chosen.path if chosen else None
