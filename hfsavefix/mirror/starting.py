"""What the mirror does before training. Whatever it cannot see or trust makes it raise, and never start afresh.

1. (each node) Try the store. (rank 0) List it.
2. (all ranks) `choose` among the checkpoints of the mirror and of the disks.
3. (each node) If it is the mirror's, fetch and verify it. If that shows damage, choose again.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from transformers import Trainer

from hfsavefix.checkpoints import checkpoint, choosing, for_trainer
from hfsavefix.checkpoints import record as records
from hfsavefix.checkpoints.checkpoint import Checkpoint
from hfsavefix.checkpoints.choosing import Choice, Purpose, Request
from hfsavefix.checkpoints.record import Record, Run
from hfsavefix.errors import SaveError
from hfsavefix.formats import checkpoints
from hfsavefix.formats.checkpoints import Damage, Problem
from hfsavefix.log import logger
from hfsavefix.mirror import copies, fetching, shares
from hfsavefix.mirror.copies import Copy
from hfsavefix.mirror.store import Store
from hfsavefix.ranks.disks import Disks
from hfsavefix.ranks.session import Session


class Start:
    """Every method is collective, within one meeting. Only rank 0 has the copies, whose records may be large."""

    def __init__(self, trainer: Trainer, store: Store, held: list[Copy], disks: Disks, session: Session) -> None:
        self.store, self.disks, self.session = store, disks, session
        self.folder = Path(trainer.args.output_dir or "").absolute()
        self.latest = copies.latest_of_each(held)
        self.listed = for_trainer.listing_of(trainer, self.folder, session)
        self.mirrored = {each.path.name: each for each in self._as_all_see_them()}
        self._fetched: set[str] = set()
        self._torn: set[str] = set()  # a fetch of these has failed, and has left its marker on the disks
        self._outdated: set[str] = set()  # the disks have a later write of these
        self._steps = itertools.count()  # no two steps of a meeting may have one name

    def _as_all_see_them(self) -> list[Checkpoint]:
        found = [copy.as_checkpoint(self.folder) for copy in self.latest.values()]
        offer = [(e.path.name, e.step, e.run and dataclasses.asdict(e.run), e.is_finite, e.problems) for e in found]
        told: list[Any] = self.session.tell("in the mirror", offer, 0)
        return [
            Checkpoint(self.folder / name, step, run and Run(**run), True, is_finite, _given(problems))
            for name, step, run, is_finite, problems in told
        ]

    def require_one_run(self) -> None:
        local, mirrored = ({e.run_id for e in each if e.run} for each in (self.listed.held, self.mirrored.values()))
        if local and mirrored and local.isdisjoint(mirrored):
            raise SaveError(
                f"{self.folder} and the mirror {self.store} hold checkpoints of different runs. Give each run a "
                "mirror of its own, or move the other run's checkpoints away."
            )

    def fetch_the_last(
        self, starts_from: str, require_same: Callable[[Record, str], None] | None
    ) -> Checkpoint | None:
        """Returns the run's last complete checkpoint. `require_same` may refuse its record before it is fetched."""
        local = [dataclasses.replace(e, examine=functools.partial(self._on_all_disks, e)) for e in self.listed.held]
        while True:
            mirrored = [each for name, each in self.mirrored.items() if name not in self._outdated]
            choice = choosing.choose([*mirrored, *local], Request(Purpose.AUTO_RESUME, starts_from=starts_from))
            last = choice.taken
            if last is None or last is not self.mirrored.get(last.path.name):
                break
            if not self._is_worth_fetching(last.path.name):
                if last.path.name in self._outdated:
                    continue
                break
            if require_same and self.session.rank == 0 and (record := self.latest[last.path.name].record):
                require_same(record, f"{last.path.name} in the mirror {self.store}")
            if self.fetch(last.path.name):
                break
        untouched = [each for each in local if each.path.name not in self._torn]
        self._explain(choice, has_local=any(each.is_finished for each in untouched))
        return last

    def _on_all_disks(self, local: Checkpoint) -> Sequence[Problem]:
        """Files that one disk is missing may be on another, and can come through the mirror."""
        is_spread = local.problems and len(self.disks) > 1
        return () if is_spread and shares.of(local.path, self.disks, self.session) else local.problems

    def _is_worth_fetching(self, name: str) -> bool:
        """Returns False if the disks have all of a later write of it, or if the only disk has all of the same."""
        if not any(each.path.name == name and not each.problems for each in self.listed.held):
            return True

        def compare(_: object) -> tuple[bool, bool]:
            nonces, theirs = (records.read(self.folder / name) or Record()).nonces, self.latest[name].nonce
            return theirs in nonces[-1:], theirs in (*nonces[:-1], "")

        is_the_same, is_outdated = self.session.step(f"compared {next(self._steps)}", None, compare)
        if is_outdated:
            self._outdated.add(name)
        return not (is_outdated or (is_the_same and len(self.disks) == 1))

    def _explain(self, choice: Choice, has_local: bool) -> None:
        damaged = [each for each in self.mirrored.values() if each.problems and each in choice.skipped]
        reasons = "; ".join(f"{each.path.name} {each.describe_problems()}" for each in damaged[:3])
        if choice.refusal and self.mirrored and not has_local:
            raise SaveError(
                f"the mirror {self.store} has no complete checkpoint of its latest run: {reasons}. Nothing was "
                "changed there. Put back what is missing, or use another mirror to start afresh."
            )
        if damaged and self.session.rank == 0:
            logger.warning(f"skipped in the mirror {self.store}: {reasons}")

    def fetch(self, name: str) -> bool:
        """Fetches a checkpoint if the mirror has it whole. Returns False if not, and remembers why."""
        found = self.mirrored.get(name)
        if found is None or found.has(Damage.UNLOADABLE):
            return False
        if name not in self._fetched:
            copy = self._told(name)
            if problem := fetching.fetch(self.store, copy, found.path, self.disks, self.session):
                self._torn.add(name)
                self.mirrored[name] = dataclasses.replace(found, examine=_given([problem]))
                if self.session.rank == 0:
                    self.latest[name] = dataclasses.replace(copy, problems=(problem,))
                return False
            self._fetched.add(name)
        return True

    def _told(self, name: str) -> Copy:
        told = self.session.step(f"copy of {name}", None, lambda _: dataclasses.asdict(self.latest[name]))
        return Copy(told["folder"], told["sizes"], told["record"] and records.from_json(Record, told["record"]))

    def fetch_unless_there(self, name: str) -> None:
        """Fetches a checkpoint that is asked for by name. One that a single disk has is taken as it is."""
        is_there = any(each.path.name == name and each.is_finished for each in self.listed.held)
        if name not in self.mirrored or name in self._fetched or (is_there and len(self.disks) == 1):
            return
        if self._is_worth_fetching(name) and not self.fetch(name) and self.session.rank == 0:
            logger.warning(f"{name} in the mirror {self.store} {self.mirrored[name].describe_problems()}")

    def fetch_the_best_of(self, name: str) -> None:
        best = self.session.step(
            f"best {next(self._steps)}", None, lambda _: checkpoint.read(self.folder / name).best()
        )
        if best and best != name:
            self.fetch_unless_there(best)

    def order_by_time(self) -> None:
        """Trainer rotates by the folders' times, which a fetch has set."""
        if self.session.rank in self.disks.firsts and self._fetched:
            for each in reversed(choosing.last_first(checkpoint.read_all(self.folder))[0]):
                with contextlib.suppress(OSError):
                    os.utime(each.path)

    def set_a_first_checkpoint_aside(self) -> None:
        """Lets a run start again whose only checkpoint has lost a disk before it was uploaded."""
        is_alone = sum(each.is_finished for each in self.listed.held) == 1
        if not is_alone or self.session.rank not in self.disks.firsts:
            return
        for path in checkpoints.newest_first(self.folder):
            record = records.read(path)
            if record and record.disks and record.is_first:
                target = path.rename(path.with_name(f"_part-of-{path.name}-{records.new_id()}"))
                logger.warning(f"moved {path} to {target.name}: the rest of it was on a disk that is gone")


def _given(problems: Sequence[Sequence]) -> Callable[[], list[Problem]]:
    return lambda: [Problem(text, Damage(damage)) for text, damage in problems]
