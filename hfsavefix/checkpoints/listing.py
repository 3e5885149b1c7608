"""The checkpoints of a folder as all ranks see them. Each node examines its own disk, and all get the same answer."""

from __future__ import annotations

import dataclasses
import functools
import os
from pathlib import Path

from hfsavefix.checkpoints import checkpoint, choosing, explaining
from hfsavefix.checkpoints import record as records
from hfsavefix.checkpoints.checkpoint import Checkpoint
from hfsavefix.checkpoints.choosing import Purpose, Request
from hfsavefix.checkpoints.record import Run
from hfsavefix.formats import checkpoints
from hfsavefix.formats.checkpoints import Damage, Problem
from hfsavefix.log import logger
from hfsavefix.ranks.session import Session

TRAINERS, ACCELERATES = "checkpoint-*", "checkpoint_*"


@dataclasses.dataclass
class Listing:
    """Every method is collective, and so is the first look at the `problems` of a checkpoint that it gives."""

    folder: Path
    pattern: str
    session: Session
    lists_for_its_node: bool = True
    rank: int | None = None  # whose files it asks for; None for those of all
    loads_in_its_own_way: bool = False  # so the script knows best what files it needs
    label: str = ""  # tells its steps from those of another listing in the same meeting
    _problems: dict[Path, list[Problem]] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def held(self) -> list[Checkpoint]:
        found = checkpoint.read_all(self.folder, self.pattern) if self.lists_for_its_node else []
        offer = [
            (each.path.name, each.step, each.run and dataclasses.asdict(each.run), each.is_finished, each.is_finite)
            for each in found
        ]
        merged = self.session.step(f"{self.label}listed", offer or None, _merged)
        return [
            self._examined_by_all(Checkpoint(self.folder / name, step, run and Run(**run), is_finished, is_finite))
            for name, step, run, is_finished, is_finite in merged
        ]

    def at(self, path: Path) -> Checkpoint:
        return self._examined_by_all(checkpoint.read(path))

    def take(self, request: Request) -> Checkpoint | None:
        """Chooses, and raises or logs the result. Returns None if the call goes on as it would without hfsavefix."""
        choice = choosing.choose(self.held, request)
        if choice.refusal:
            raise explaining.error_for(choice, self.held, self.folder, request.purpose)
        if choice.checkpoint and self.session.rank == 0:
            explaining.announce(choice, self.held)
        return choice.checkpoint

    def take_to_resume(self, asked: Path | None) -> Checkpoint | None:
        """Takes the checkpoint for a script that has asked for this path or, with None, for the last one."""
        held, request = self.held, Request(Purpose.RESUME, loads_in_its_own_way=self.loads_in_its_own_way)
        # Scripts look for the newest themselves, and on separate disks their answers can differ.
        offer = None if asked is None else [(asked.name, asked.is_dir())]
        wishes = self.session.step(f"{self.label}asked", offer, _union)
        if not wishes:
            return self.take(request)
        if not any(exists for _, exists in wishes):
            return None
        names = sorted({name for name, _ in wishes}, key=lambda name: checkpoints.step_in_name(Path(name)) or 0)
        are_numbered = all(checkpoints.step_in_name(Path(name)) is not None for name in names)
        named = self.at(self.folder / names[0] if are_numbered or asked is None else asked)
        if len(names) > 1 and not are_numbered:  # each rank has a folder of its own, so they have nothing to compare
            named = dataclasses.replace(named, examine=tuple)
        is_highest = are_numbered and bool(held) and max(held, key=lambda each: each.step).path.name in names
        return self.take(dataclasses.replace(request, named=named, named_is_highest=is_highest))

    def _examined_by_all(self, found: Checkpoint) -> Checkpoint:
        return dataclasses.replace(found, examine=functools.partial(self._problems_of, found.path))

    def _problems_of(self, path: Path) -> list[Problem]:
        if path not in self._problems:
            found = self.session.step(f"{self.label}examined {path.name}", self._problems_here(path) or None, _union)
            self._problems[path] = [Problem(text, Damage(damage)) for text, damage in found]
        return self._problems[path]

    def _problems_here(self, path: Path) -> list[Problem]:
        found = checkpoint.read(path)
        is_recorded, record = found.run is not None, records.read(found.contents)
        # A record lists the files of a whole disk. Ranks that had one of their own may now share a node.
        looks = self.lists_for_its_node or not is_recorded or (record is not None and str(self.rank) in record.disks)
        problems = checkpoint.problems_of(path, self.rank, self.session.size) if looks else []
        if self.loads_in_its_own_way and not is_recorded:  # the names of the files then say nothing
            return [problem for problem in problems if problem.damage != Damage.LOST]
        return problems


def _merged(offers: dict[int, list]) -> list:
    """Keeps one checkpoint of each name, which is that of the first node to have it."""
    return list({each[0]: each for rank in sorted(offers, reverse=True) for each in offers[rank]}.values())


def _union(offers: dict[int, list]) -> list:
    return list({str(item): item for offer in offers.values() for item in offer}.values())


def look_up_the_last(folder: Path) -> Path | None:
    """Answers for `get_last_checkpoint`, which one rank may call alone."""
    held = checkpoint.read_all(folder, TRAINERS)
    choice = choosing.choose(held, Request(Purpose.LOOK_UP))
    last = choice.checkpoint.path if choice.checkpoint else None
    if (difference := explaining.unlike_stock(choice, held)) and os.environ.get("RANK", "0") == "0":
        outcome = f"the last checkpoint is taken to be {last}" if last else f"{folder} has no last checkpoint"
        logger.warning(f"{outcome}. {difference}")
    return last
