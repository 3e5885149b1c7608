"""One `train()` with a mirror.

1. (all ranks) Before training, fetch what the run resumes from: see `starting`.
2. (all ranks) Between steps, once no node is busy, share out the files of the newest checkpoint that is not there yet.
3. (one thread on each node) Upload them: see `uploads`. Rank 0's then rotates.
4. (all ranks) When training ends, or a signal has stopped it, upload all that the disk still keeps.

Every method is collective, unless it says otherwise.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

from transformers import Trainer

from hfsavefix import trainers
from hfsavefix.checkpoints import checkpoint, choosing, committing
from hfsavefix.checkpoints import record as records
from hfsavefix.checkpoints.checkpoint import Checkpoint
from hfsavefix.checkpoints.record import Record
from hfsavefix.errors import SaveError, describe
from hfsavefix.formats import checkpoints
from hfsavefix.formats.checkpoints import RECORD
from hfsavefix.log import logger, warn_once
from hfsavefix.mirror import copies, rotation, shares
from hfsavefix.mirror.copies import Copy
from hfsavefix.mirror.mirror import Mirror
from hfsavefix.mirror.outgoing import SCRATCH, Outgoing
from hfsavefix.mirror.rotation import Rotation
from hfsavefix.mirror.shares import Shares
from hfsavefix.mirror.starting import Start
from hfsavefix.mirror.store import StoreError, within
from hfsavefix.mirror.uploads import Destination, Upload
from hfsavefix.model import overrides
from hfsavefix.ranks import disks as all_disks
from hfsavefix.ranks.disks import Disks
from hfsavefix.ranks.session import Session
from hfsavefix.ranks.voting import count_votes


class _UnderWay(NamedTuple):
    name: str
    is_a_detour: bool  # it goes to a second folder first, while an earlier write holds its name
    is_shared: bool  # among several nodes
    upload: Upload | None = None  # on the ranks that have a share
    future: Future | None = None


class MirroredRun:
    def __init__(self, trainer: Trainer, mirror: Mirror, timeout: float | None) -> None:
        self.trainer, self.mirror, self.timeout = trainer, mirror, timeout
        self.folder = Path(trainer.args.output_dir or "").absolute()
        self.prefix, self.disks = "", Disks([])
        self.held: dict[str, Copy] = {}  # on rank 0: what the mirror has, by folder. It is listed only once
        self.outcome: tuple[str, dict[str, Any]] | None = None  # on rank 0: the last checkpoint, and the figures
        self._filled: set[str] = set()  # on rank 0: the folders that it has filled
        self._has_written = False  # a checkpoint, since the last step
        # All ranks keep these alike.
        self.found: list[Checkpoint] = []  # in the mirror, at the start
        self._never_on_disk: set[str] = set()
        self._waiting: list[str] = []  # the checkpoints that are still to go, the newest last
        self._under_way: _UnderWay | None = None

    @contextlib.contextmanager
    def _meeting(self) -> Iterator[Session]:
        session = trainers.session_of(self.trainer, self.timeout)
        with committing.meeting(session, "train() with a mirror", self.folder):
            yield session

    def begin(
        self, named: Path | None, starts_from: str, resumes: bool, require_same: Callable[[Record, str], None] | None
    ) -> None:
        """Fetches the last checkpoint if the run `resumes`, and the one that it has `named`.

        Under `auto_resume`, `require_same` refuses another experiment, and `starts_from` is as in a `Request`.
        """
        with self._meeting() as session, self.mirror.at_the_start():
            leads = self.trainer.args.local_process_index == 0
            self.prefix, held = self.mirror.open_for(self.trainer.args.output_dir or "", leads, session)
            self.held, self.disks = {copy.folder: copy for copy in held}, self._find_disks(leads, session)
            start = Start(self.trainer, self.mirror.store, held, self.disks, session)
            self.found = list(start.mirrored.values())
            if not resumes:
                return
            start.require_one_run()
            last = start.fetch_the_last(starts_from, require_same)
            self._fetch_the_rest(start, last.path.name if last else None, named)
            if require_same and not (last or named or start.mirrored):
                start.set_a_first_checkpoint_aside()
            self.held.update({copy.folder: copy for copy in start.latest.values()})  # with what a fetch has shown
            self._never_on_disk = set(start.mirrored)
            self._waiting = session.step("not mirrored", None, lambda _: self._not_mirrored())
            is_spread = last is not None and len(self.disks) > 1 and last is not start.mirrored.get(last.path.name)
        if last and is_spread:
            self._bring_to_every_disk(last.path.name)

    def _find_disks(self, leads: bool, session: Session) -> Disks:
        """The first rank of each node leaves an empty file as its sign."""
        leaders, name = session.step("leaders", leads or None, lambda offers: (sorted(offers), records.new_id()))
        if len(leaders) == 1:
            return Disks([leaders])
        place = self.folder / SCRATCH / name
        if leads:
            place.mkdir(parents=True, exist_ok=True)
            (place / str(session.rank)).touch()
        disks = all_disks.find(session, leaders, lambda rank: (place / str(rank)).exists())
        if session.rank in disks.firsts:
            shutil.rmtree(place, ignore_errors=True)
            with contextlib.suppress(OSError):  # scripts refuse an `output_dir` that is not empty
                place.parent.rmdir()
        return disks

    def _fetch_the_rest(self, start: Start, last: str | None, named: Path | None) -> None:
        own = named.name if named and named.absolute().parent == self.folder else None
        for name in dict.fromkeys(filter(None, (last, own))):
            if name != last:
                start.fetch_unless_there(name)
                if last and start.session.rank == 0:
                    logger.warning(f"the script has asked for {name}, though the run's last checkpoint is {last}")
            start.fetch_the_best_of(name)
        start.order_by_time()

    def _not_mirrored(self) -> list[str]:
        """On rank 0: lists the checkpoints whose run was killed before their upload."""
        complete = {
            copy.name: copy for copy in copies.latest_of_each(self.held.values()).values() if not copy.problems
        }
        in_order = choosing.last_first(checkpoint.read_all(self.folder, "checkpoint-*"))[0]
        names = []
        for each in in_order:
            record, copy = records.read(each.path), complete.get(each.path.name)
            if not (each.is_finished and record):
                continue
            is_rotated_there = self.trainer.args.save_total_limit and any(
                c.step > each.step for c in complete.values()
            )
            if copy.nonce in record.nonces[:-1] if copy else not is_rotated_there:
                names.append(each.path.name)
        return names[::-1]

    def _bring_to_every_disk(self, name: str) -> None:
        """Sends a checkpoint that lies on several disks through the mirror, since each needs the others' files."""
        self._waiting = [*(each for each in self._waiting if each != name), name]
        with self._meeting() as session:
            self._submit(name, session)
        self._finish_the_upload()
        with self._meeting() as session, self.mirror.at_the_start():
            start = Start(self.trainer, self.mirror.store, list(self.held.values()), self.disks, session)
            start.fetch_unless_there(name)

    def require_continued(self, resumed: Path | None) -> None:
        """Lets uploads begin, unless the mirror holds the checkpoints of a run that this one does not resume."""
        with self._meeting() as session:
            run_id = session.step("resumed", None, lambda _: resumed and checkpoint.read(resumed).run_id)
        runs = {each.run_id for each in self.found if each.run}
        if self.found and (run_id is None or (runs and run_id not in runs)):
            raise SaveError(
                f"the mirror {self.mirror} holds checkpoints, and this run "
                f"{'starts at step 0' if run_id is None else f'resumes another run, from {resumed}'}. To go on from "
                "them, use auto_resume or resume_from_checkpoint=True. To start a new run, give it another mirror."
            )
        self.mirror.serve(self.folder, self.prefix, self.trainer.is_world_process_zero())

    def note_checkpoint(self, folder: Path) -> None:
        """Is not collective, but all ranks are told of the same checkpoints."""
        if folder.parent == self.folder:
            self._has_written = True
            self._waiting = [*(name for name in self._waiting if name != folder.name), folder.name]
            self._never_on_disk.discard(folder.name)

    def between_steps(self, log_evaluate_and_save: Callable[[], object]) -> None:
        was_asked = self.trainer.control.should_save and not self.trainer.control.should_evaluate
        log_evaluate_and_save()
        if was_asked and not self._has_written and self.trainer.args.process_index == 0:
            warn_once("this Trainer writes its checkpoints in its own way, so they are not mirrored")
        self._has_written = False
        if not self._waiting and not (self._under_way and self._under_way.is_a_detour):
            return
        if self._under_way:
            upload, future = self._under_way.upload, self._under_way.future
            is_busy = future is not None and not future.done()
            has_failed = bool(upload and upload.failure) or bool(future and not is_busy and future.exception())
            # Behind a store that hangs, more uploads would only pile up. So one is replaced only once it has failed.
            if count_votes(is_busy, self.trainer) and not count_votes(has_failed, self.trainer):
                return
        with self._meeting() as session:
            self._settle(session)
            self._submit_the_next(session)

    def _submit_the_next(self, session: Session) -> None:
        """Begins the upload of the newest checkpoint that the disk keeps or, before it, of the best that it names."""
        self._waiting, best = session.step("kept", None, lambda _: self._still_kept())
        while self._waiting and not self._under_way:
            self._submit(best if best in self._waiting else self._waiting[-1], session)

    def _still_kept(self) -> tuple[list[str], str | None]:
        kept = [name for name in self._waiting if (self.folder / name).is_dir()]
        return kept, self._best()

    def _best(self) -> str | None:
        best = self.trainer.state.best_model_checkpoint
        return Path(best).name if best else None

    def _submit(self, name: str, session: Session) -> None:
        self._waiting.remove(name)
        found = shares.of(self.folder / name, self.disks, session)
        if found is None:
            if session.rank == 0:
                logger.warning(f"{self.folder / name} has no record, or is missing files, so it is not mirrored")
            return
        folder, attempt, is_a_detour = session.step(f"place of {name}", None, lambda _: self._place_for(name, found))
        self._under_way = _UnderWay(name, is_a_detour, len(found.by_rank) > 1)
        if session.rank in found.by_rank:
            outgoing = Outgoing(self.folder / name, found.by_rank[session.rank], self.folder)
            upload = Upload(self.mirror.store, Destination(folder, attempt), found, session.rank, outgoing)
            job = (
                functools.partial(self._upload_and_rotate, upload, self._rotation(found))
                if session.rank == 0
                else upload.run
            )
            self._under_way = self._under_way._replace(upload=upload, future=self.mirror.worker.submit(job))

    def _place_for(self, name: str, found: Shares) -> tuple[str, str, bool]:
        """On rank 0: returns the folder for an upload, an id for that, and whether the folder is only a detour."""
        plain, nonce = within(self.prefix, name), found.record["nonces"][-1]
        second, there = f"{plain}.again-{nonce}", self.held.get(plain)
        run_id = records.from_json(Record, found.record).run.id
        is_another_runs = there and there.record and there.record.run.id != run_id
        if there and there.is_ours and not is_another_runs:  # if it is complete, it may be the only one
            is_a_detour = not there.problems and second not in self._filled
            return second if is_a_detour else plain, records.new_id(), is_a_detour
        names = {RECORD, *(name for names in found.by_rank.values() for name in names)}
        return second if there and not names.isdisjoint(there.sizes) else plain, records.new_id(), False

    def _rotation(self, found: Shares) -> Rotation:
        on_disk = {path.name for path in checkpoints.newest_first(self.folder)}
        self._never_on_disk -= on_disk
        methods = [name for name in ("_rotate_checkpoints", "_sorted_checkpoints") if hasattr(self.trainer, name)]
        undecided = set() if overrides.are_stock_methods(self.trainer, *methods) else set(self._never_on_disk)
        run_id = records.from_json(Record, found.record).run.id
        return Rotation(run_id, on_disk, undecided, self.trainer.args.save_total_limit, self._best())

    def _upload_and_rotate(self, upload: Upload, rotated: Rotation) -> None:
        """Runs in rank 0's thread, and keeps `held` true at every moment."""
        store, folder = self.mirror.store, upload.destination.folder
        self.held[folder] = upload.as_begun()
        self.held[folder] = upload.run()
        self._filled.add(folder)
        try:
            for copy in rotation.to_delete(list(self.held.values()), rotated):
                self.held[copy.folder] = dataclasses.replace(copy, problems=(checkpoint.UNFINISHED,))
                copies.delete(store, copy.folder)
                del self.held[copy.folder]
        except StoreError as error:
            logger.warning(f"could not delete an old checkpoint from {store} ({error}). It will be tried again")

    def _settle(self, session: Session) -> str | None:
        """Ends the upload under way. If it is not committed, cancels it, lets it wait again and returns the cause."""
        ended, self._under_way = self._under_way, None
        if ended is None:
            return None
        failure = session.step("settled", _failure_of(ended), _first_cause)
        if failure and ended.upload:
            ended.upload.cancel()
        if (failure or ended.is_a_detour) and ended.name not in self._waiting:
            self._waiting = sorted([*self._waiting, ended.name], key=lambda name: int(name.partition("-")[2]))
        return failure

    def _finish_the_upload(self) -> str | None:
        """Waits for the upload under way, through the c10d store. Returns why it has failed, if it has."""
        under_way = self._under_way
        if under_way is None:
            return None
        with self._meeting() as session:
            if under_way.upload:
                under_way.upload.hurry()
            # Rank 0's thread waits for the other nodes, so it is awaited only if they have got through.
            if session.rank and under_way.future:
                under_way.future.exception()
            others_have_failed = session.step("others", _failure_of(under_way) if session.rank else None, bool)
            if under_way.future and not others_have_failed:
                under_way.future.exception()
            return self._settle(session)

    def flush(self) -> None:
        """Uploads all that the disk keeps. A store that fails costs a warning."""
        while not (failure := self._finish_the_upload()) and self._waiting:
            with self._meeting() as session:
                self._submit_the_next(session)
        if failure and self.trainer.args.process_index == 0:
            logger.warning(
                f"the mirror {self.mirror} is missing {self._waiting[-1]} ({failure}). {self.folder} has it"
            )
        elif self.outcome:
            self._add_the_outcome(*self.outcome)

    def _add_the_outcome(self, name: str, figures: dict[str, Any]) -> None:
        """On rank 0: adds it to the last checkpoint's record, which may have been uploaded before it was known."""
        copy = copies.latest_of_each(self.held.values()).get(name)
        if copy and copy.record and copy.is_ours and not copy.problems:
            with contextlib.suppress(StoreError):  # the checkpoint itself is there
                self.mirror.store.write(
                    f"{copy.folder}/{RECORD}", records.as_json(dataclasses.replace(copy.record, outcome=figures))
                )

    @contextlib.contextmanager
    def flushed(self, exit_of_all_ranks: type[BaseException]) -> Iterator[None]:
        """Surrounds `train()`, and waits for its checkpoints however that ends."""
        try:
            yield
        except exit_of_all_ranks:
            self.flush()
            raise
        except BaseException as error:
            self._leave(waits=isinstance(error, Exception))
            raise
        self.flush()

    def _leave(self, waits: bool) -> None:
        """Ends the uploads after an error, which the other ranks may know nothing of."""
        under_way = self._under_way
        if waits and self.trainer.args.world_size == 1:
            self.flush()
        elif under_way and under_way.upload and under_way.future:
            if waits and not (under_way.is_shared and under_way.upload.rank == 0):  # it might wait for a dead node
                under_way.upload.hurry()
                under_way.future.exception()
            under_way.upload.cancel()


def _failure_of(under_way: _UnderWay) -> str | None:
    if under_way.upload is None or under_way.future is None:
        return None
    if not under_way.future.done():
        return under_way.upload.failure or ""
    error = under_way.future.exception()
    return None if error is None else describe(error)


def _first_cause(failures: dict[int, str]) -> str | None:
    """Rank 0 ends last, so the upload is committed unless it has offered something."""
    return next(filter(None, failures.values()), "it was replaced") if 0 in failures else None
