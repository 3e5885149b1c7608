"""The mirror of this process: its store, the `output_dir`s that it serves, and what is sent when the process ends."""

from __future__ import annotations

import atexit
import concurrent.futures.thread  # noqa: F401  (its exit hook is then older than ours, and so runs after it)
import contextlib
import functools
import os
import shutil
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from hfsavefix.background import Worker
from hfsavefix.checkpoints import checkpoint, choosing
from hfsavefix.checkpoints.record import Record
from hfsavefix.errors import SaveError
from hfsavefix.log import logger
from hfsavefix.mirror import copies, places
from hfsavefix.mirror.copies import Copy
from hfsavefix.mirror.outgoing import SCRATCH
from hfsavefix.mirror.saves import Saves
from hfsavefix.mirror.store import Store, StoreError, within
from hfsavefix.ranks.session import Session

_mirrors: dict[str, Mirror] = {}


def of(url: str, since: float) -> Mirror:
    """`since` is when the process first asked for a mirror."""
    if url not in _mirrors:
        _mirrors[url] = Mirror(url, since)
    return _mirrors[url]


class Mirror:
    def __init__(self, url: str, since: float) -> None:
        self._url, self._since, self._process = url, since, os.getpid()
        self.worker = Worker()  # for checkpoints
        self.has_raised = False  # so the script knows that a save is not there
        self._prefixes: dict[Path, str] = {}  # by `output_dir`
        self._saves: dict[Path, Saves] = {}  # on rank 0

    def __str__(self) -> str:
        return str(self.store)

    @functools.cached_property
    def store(self) -> Store:
        try:
            return Store(self._url)
        except StoreError as error:
            raise SaveError(
                f"cannot open the mirror: {str(error).rstrip('.')}. Install its driver, or correct its URL."
            ) from None

    @contextlib.contextmanager
    def at_the_start(self) -> Iterator[None]:
        """A run that cannot see its mirror must not take it for empty."""
        try:
            yield
        except StoreError as error:
            remedy = "Check its address and the credentials, and that it may be read, written and deleted from"
            raise SaveError(f"cannot use the mirror {self}: {str(error).rstrip('.')}. {remedy}.") from None

    def open_for(self, output_dir: str, leads: bool, session: Session) -> tuple[str, list[Copy]]:
        """Collective. Returns the folder's place in the mirror and, on rank 0, the checkpoints there."""
        folder = Path(output_dir).resolve()
        if self.store.folder and self.store.folder.resolve().is_relative_to(folder):
            raise SaveError(
                f"the mirror {self} is inside output_dir, and would be lost with it. Choose another place."
            )
        if leads and self._root_of(folder) is None:
            shutil.rmtree(folder / SCRATCH, ignore_errors=True)  # the links of a run that was killed
        if leads and session.rank != 0:
            self.store.proven_contents()
        prefix, held = self._find_the_place(output_dir) if session.rank == 0 else ("", [])
        return session.tell("prefix", prefix, 0), held

    def _find_the_place(self, output_dir: str) -> tuple[str, list[Copy]]:
        store, folder = self.store, Path(output_dir).resolve()
        top = store.proven_contents()
        known, root = places.remembered(store, top.sizes), self._root_of(folder)
        if str(folder) in known:
            prefix = known[str(folder)]
        elif root:
            prefix = within(self._prefixes[root], "/".join(folder.relative_to(root).parts))
        elif self._prefixes:
            prefix = places.subfolder_for(folder, self._prefixes)
        else:
            held = copies.read_all(store, "", top.folders)
            last = _last_record_among(held)
            if last is None or not places.has_finished_elsewhere(last, output_dir):
                return "", held
            prefix = places.subfolder_for(folder, [Path(last.output_dir)])
            logger.warning(
                f"the run in the mirror {self} has finished, in {last.output_dir}. So {output_dir} is taken for "
                f"another run, and goes to {prefix}/ there"
            )
        if prefix and str(folder) not in known:
            places.remember(store, {**known, str(folder): prefix})
        return prefix, copies.read_all(store, prefix, store.proven_contents(prefix).folders if prefix else top.folders)

    def _root_of(self, folder: Path) -> Path | None:
        """Returns the outermost served `output_dir` that holds the folder."""
        return next((root for root in (*reversed(folder.parents), folder) if root in self._prefixes), None)

    def serve(self, output_dir: Path, prefix: str, sends: bool) -> None:
        """From now on, the rank that `sends` copies what the process writes there."""
        folder = output_dir.resolve()
        is_new = self._root_of(folder) is None
        self._prefixes[folder] = prefix
        if sends and is_new:
            if not self._saves:
                # Not `atexit`: by then thread pools take no work, and the drivers look up hosts in those.
                threading._register_atexit(self.finish)  # type: ignore[attr-defined]
            self._saves[folder] = Saves(self.store, folder, prefix, self._since)
        self.send()

    def serve_without_training(self, output_dir: str) -> str | None:
        """On rank 0, for a save before any `train()`. Returns why the folder is not served, if it is not."""
        folder = Path(output_dir).resolve()
        if self._root_of(folder):
            return None
        with self.at_the_start():
            prefix, held = self.open_for(output_dir, True, Session())
        mirrored = {copy.as_checkpoint(folder).run_id for copy in held if copy.is_finished}
        if mirrored and mirrored.isdisjoint(each.run_id for each in checkpoint.read_all(folder)):
            return "the mirror holds the checkpoints of a run that this process has not resumed"
        self.serve(folder, prefix, sends=True)
        return None

    def holds(self, folder: Path) -> bool:
        return self._root_of(folder.resolve()) is not None

    def send(self) -> None:
        """Begins to upload what has changed outside the checkpoints."""
        for saves in self._saves.values():
            saves.send()

    def wait(self) -> str | None:
        """Waits for those uploads, and returns why one has failed, if any has."""
        return next(filter(None, [saves.wait() for saves in self._saves.values()]), None)

    def finish(self) -> None:
        """Sends the rest as the process ends. A failure that the script has not been told of makes it exit with 1."""
        if os.getpid() != self._process:  # a forked child inherits the hook
            return
        self.send()
        if (failure := self.wait()) and not self.has_raised:
            folders = ", ".join(map(str, self._saves))
            logger.error(f"the mirror {self} is missing files of {folders} ({failure}). Copy them from there")
            atexit._run_exitfuncs()
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(1)


def _last_record_among(held: list[Copy]) -> Record | None:
    latest = copies.latest_of_each(held)
    in_order = choosing.last_first(copy.as_checkpoint(Path()) for copy in latest.values() if copy.record)[0]
    return latest[in_order[0].path.name].record if in_order else None


def finish_all() -> None:
    """Does now what the end of the process would, for one that is going to leave by `os._exit`."""
    for mirror in _mirrors.values():
        mirror.finish()
