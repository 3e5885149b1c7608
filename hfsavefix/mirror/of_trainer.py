"""One `train()` with a mirror.

1. (all ranks) Try the store. Fetch its newest complete checkpoint, unless the disks have one as new.
2. (all ranks) After a checkpoint, once no node is busy, share its files out. So all nodes skip the same ones.
3. (one thread on each disk) Upload. Rank 0's then writes the record, and rotates.
4. (all ranks) When training ends, or a signal has stopped it, wait for the last.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from transformers import Trainer

from hfsavefix import trainers
from hfsavefix.checkpoints import committing, for_trainer
from hfsavefix.checkpoints import record as records
from hfsavefix.checkpoints.checkpoint import Checkpoint, read
from hfsavefix.checkpoints.choosing import Purpose, Request, choose
from hfsavefix.checkpoints.record import Record
from hfsavefix.errors import SaveError
from hfsavefix.formats import checkpoints
from hfsavefix.formats.checkpoints import Problem
from hfsavefix.log import logger, warn_once
from hfsavefix.mirror import copies, fetching, shares
from hfsavefix.mirror.copies import Copy
from hfsavefix.mirror.mirror import Mirror
from hfsavefix.mirror.rotation import Rotation
from hfsavefix.mirror.uploads import CheckpointUpload, Commit, Target, Upload
from hfsavefix.ranks.session import Session
from hfsavefix.ranks.voting import count_votes


class MirroredRun:
    def __init__(self, trainer: Trainer, mirror: Mirror, timeout: float | None) -> None:
        self.trainer, self.mirror, self.timeout = trainer, mirror, timeout
        self.vote = functools.partial(count_votes, trainer=trainer)
        self.folder, self.prefix = Path(trainer.args.output_dir or "").absolute(), ""
        self.leads = trainer.args.local_process_index == 0
        self.pending: Path | None = None  # the newest checkpoint, until its upload begins
        self.has_written = False  # a checkpoint, since the last step
        self.uploads: list[Upload] = []  # this rank's latest
        # Names of checkpoints. All ranks keep these alike.
        self.taken: set[str] = set()  # the mirror may have some write of them
        self.mirrored: set[str] = set()  # it has their latest write, or is getting it
        self.getting: set[str] = set()  # those of the latest uploads

    @contextlib.contextmanager
    def _meeting(self) -> Iterator[Session]:
        session = trainers.session_of(self.trainer, self.timeout)
        with committing.meeting(session, "train() with a mirror", self.folder):
            yield session

    def begin(self, named: Path | None, resumes: bool, is_automatic: bool) -> None:
        """Collective. `named` is fetched too, if it belongs in this folder."""
        with self._meeting() as session:
            self.prefix = self.mirror.serve(self.folder, self.leads, session)
            self.disks = fetching.find_disks(self.mirror.scratch(self.folder), self.leads, session)
            self.is_first_on_its_disk = session.rank in self.disks.firsts
            held = self._held(session)
            latest, is_mirrored = self._latest(held, session)
            wanted = [named.name] if named and named.absolute().parent == self.folder else []
            self._fetch([*wanted, latest] if is_mirrored else wanted, held, session)
            if is_automatic and not (latest or named):
                self._set_remnants_aside()
        self.taken, self.mirrored = set(held), set(held)
        if is_mirrored and not resumes and session.rank == 0:
            logger.warning(f"the mirror has {latest}, but this run starts afresh. To go on from it, use auto_resume")
        if latest and resumes and not is_mirrored:  # its run was killed before the upload
            self.pending = self.folder / latest
        if self.pending and len(self.disks) > 1:  # each disk needs the files that the others have
            self.flush()
            with self._meeting() as session:
                self._fetch([latest], self._held(session), session)

    def _set_remnants_aside(self) -> None:
        """Of a first checkpoint that lay on several disks, one of which was lost before its upload had ended."""
        for checkpoint in checkpoints.newest_first(self.folder) if self.is_first_on_its_disk else ():
            if (records.read(checkpoint) or Record()).disks:
                aside = checkpoint.rename(checkpoint.with_name(f"_part-of-{checkpoint.name}-{records.new_id()}"))
                logger.warning(f"moved {checkpoint} to {aside.name}: the rest of it was on a disk that is gone")

    def _held(self, session: Session) -> dict[str, Copy]:
        def look(_: object) -> list[dict]:
            with self.mirror.at_the_start():
                found = copies.listed(self.mirror.store, self.prefix)
            return [dataclasses.asdict(copy) for copy in copies.complete(found).values()]

        found = session.step("in the mirror", None, look)
        return {each["name"]: Copy(**{**each, "record": records.from_json(Record, each["record"])}) for each in found}

    def _latest(self, held: dict[str, Copy], session: Session) -> tuple[str, bool]:
        """The name of the run's latest complete checkpoint, if it has one, and whether the mirror has that."""
        listed = for_trainer.listing_of(self.trainer, self.folder, session)
        local, mirrored = [e for e in listed.held if e.run], [copy.checkpoint(self.folder) for copy in held.values()]
        if local and mirrored and {each.run_id for each in local}.isdisjoint(each.run_id for each in mirrored):
            raise SaveError(
                f"{self.folder} and the mirror {self.mirror} hold checkpoints of different runs. Give each run a "
                "mirror of its own, or move the other run's checkpoints away."
            )

        def problems_on_all_disks(each: Checkpoint) -> Sequence[Problem]:
            is_spread = each.problems and len(self.disks) > 1
            return () if is_spread and shares.of(each.path, self.is_first_on_its_disk, session) else each.problems

        on_all_disks = [dataclasses.replace(e, examine=functools.partial(problems_on_all_disks, e)) for e in local]
        found = choose([*mirrored, *on_all_disks], Request(Purpose.AUTO_RESUME)).taken
        if found is None or found not in mirrored:
            return found.path.name if found else "", False
        # The disks may have a second write of it, which knows that the run has ended.
        nonce = held[found.path.name].record.nonces[-1]  # type: ignore[union-attr]
        is_rewritten = session.tell("rewritten", nonce in (records.read(found.path) or Record()).nonces[:-1], 0)
        return found.path.name, not is_rewritten or bool(listed.at(found.path).problems)

    def _fetch(self, names: list[str], held: dict[str, Copy], session: Session) -> None:
        """Each with the best checkpoint that it names."""
        left = dict(held)
        while names:
            if copy := left.pop(names.pop(0), None):
                with self.mirror.at_the_start():
                    is_new = fetching.fetch(self.mirror.store, copy, self.folder / copy.name, self.disks, session)
                if is_new and session.rank == 0:
                    logger.info(f"fetched {copy.name} from {self.mirror}")
                best = read(self.folder / copy.name).best() if session.rank == 0 else None
                names.append(session.tell(f"best of {copy.name}", best, 0) or "")
        for name in (name for name in held if name not in left and self.leads):
            with contextlib.suppress(OSError):  # Trainer rotates by file times
                os.utime(self.folder / name)

    def note_checkpoint(self, folder: Path) -> None:
        self.mirrored.discard(folder.name)
        self.pending, self.has_written = folder, True

    def between_steps(self, log_evaluate_and_save: Callable[[], object], ends_an_epoch: bool) -> None:
        was_asked = self.trainer.control.should_save and not self.trainer.control.should_evaluate
        log_evaluate_and_save()
        if was_asked and not self.has_written and self.trainer.args.process_index == 0:
            warn_once("this Trainer writes its checkpoints in its own way, so they are not mirrored")
        self.has_written = False
        if self.pending is None:
            return
        if self.trainer.control.should_training_stop:  # Trainer may end by deleting it
            return self._submit() if ends_an_epoch else None
        queue = self.mirror.queue
        # Behind a store that hangs, more uploads would only pile up. So one is replaced only once it has failed.
        is_failing = bool(queue.failures) and any(upload in queue.open[:1] for upload in self.uploads)
        if not self.vote(self._is_busy) or self.vote(is_failing):
            self._submit()
        return None

    @property
    def _is_busy(self) -> bool:
        return any(upload in self.mirror.queue.open for upload in self.uploads)

    def _submit(self) -> None:
        """Collective. Begins the pending checkpoint's upload, and its best one's, in place of any under way."""
        newest, self.pending = self.pending, None
        assert newest is not None
        if self.vote(self._is_busy):
            self.mirror.queue.cancel(self.uploads)
            self.mirrored -= self.getting
        self.uploads, self.getting = [], set()
        with self._meeting() as session:
            best = session.tell("best", read(newest).best() if session.rank == 0 else None, 0)
            if best and best not in (*self.mirrored, newest.name):
                self._upload(self.folder / best, None, session)
            self._upload(newest, Rotation(self.prefix, self.trainer.args.save_total_limit, best), session)

    def _upload(self, checkpoint: Path, rotation: Rotation | None, session: Session) -> None:
        found, name = shares.of(checkpoint, self.is_first_on_its_disk, session), checkpoint.name
        if found is None:
            if session.rank == 0:
                logger.warning(f"{checkpoint} has no record, or lacks files that it lists, so it is not mirrored")
            return
        nonce = found.record["nonces"][-1]
        folder = self.prefix + (copies.name_for_a_second_write(name, nonce) if name in self.taken else name)
        for names in (self.taken, self.mirrored, self.getting):
            names.add(name)
        if session.rank in found.by_rank:
            target = Target(self.mirror.store, folder, self.mirror.scratch(self.folder))
            commit = None if session.rank else Commit(found.record, list(found.by_rank), rotation)
            upload = CheckpointUpload(checkpoint, found.by_rank[session.rank], target, nonce, session.rank, commit)
            self.uploads.append(upload)
            self.mirror.queue.add(upload)

    def flush(self) -> None:
        """Collective. A store that fails costs a warning."""
        if self.pending:
            self._submit()
        with self._meeting() as session:
            # Rank 0's thread waits for the other disks, so it is asked only if they have got through.
            own = self.mirror.wait() if session.rank else None
            failure = session.step(
                "copied", own, lambda failed: next(iter(failed.values()), None) or self.mirror.wait()
            )
        if failure and session.rank == 0:
            logger.warning(f"the mirror {self.mirror} lacks the last checkpoint ({failure}). {self.folder} has it")

    @contextlib.contextmanager
    def flushed(self, exit_of_all_ranks: type[BaseException]) -> Iterator[None]:
        """Surrounds `train()`, and waits for the last checkpoint however that ends."""
        try:
            yield
        except exit_of_all_ranks:
            self.flush()
            raise
        except Exception:
            if len(self.disks) == 1:  # else rank 0 might wait for a node that has died
                self.mirror.wait()
            raise
        self.flush()
