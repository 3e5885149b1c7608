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
import time
from collections.abc import Iterator
from pathlib import Path

from hfsavefix.background import Worker
from hfsavefix.checkpoints import checkpoint
from hfsavefix.errors import SaveError
from hfsavefix.log import logger
from hfsavefix.mirror import places
from hfsavefix.mirror.copies import Copy
from hfsavefix.mirror.outgoing import SCRATCH
from hfsavefix.mirror.saves import Saves
from hfsavefix.mirror.store import Store, StoreError, within
from hfsavefix.ranks.session import Session

_LATER_LOOKS = 15
_mirrors: dict[str, Mirror] = {}


def of(url: str, since: float) -> Mirror:
    """`since` is when the process first asked for a mirror."""
    if url not in _mirrors or _mirrors[url].process != os.getpid():  # a forked child has none of the threads
        _mirrors[url] = Mirror(url, since)
    return _mirrors[url]


class Mirror:
    def __init__(self, url: str, since: float) -> None:
        self._url, self._since, self.process = url, since, os.getpid()
        self.worker = Worker()  # for checkpoints
        self.has_raised = False  # so the script knows that a save is not there
        self.is_saving = False  # a call that saves a model is under way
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
        prefix, held = "", list[Copy]()
        if session.rank == 0:
            root = self._root_of(folder)
            given = None if root is None else within(self._prefixes[root], "/".join(folder.relative_to(root).parts))
            prefix, held = places.find(self.store, output_dir, self._prefixes, given)
        return session.tell("prefix", prefix, 0), held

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
                sys.addaudithook(self._before_a_deletion)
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

    def send_what_follows(self) -> None:
        """Looks again for a while, since a tokenizer or a model's other parts follow its weights.

        The end of the process would send those, but a signal may end it first.
        """

        def look_again() -> None:
            for _ in range(_LATER_LOOKS):
                time.sleep(1)
                for saves in list(self._saves.values()):
                    with contextlib.suppress(OSError):  # the next save, or the end of the process, reports it
                        if not self.is_saving:
                            saves.send(only_if_settled=True)

        threading.Thread(target=look_again, name="hfsavefix", daemon=True).start()

    def _before_a_deletion(self, event: str, arguments: tuple) -> None:
        """Is told of Python's audit events. A script that deletes or moves its `output_dir` relies on the mirror."""
        if event not in ("shutil.rmtree", "os.rename") or not isinstance(arguments[0], (str, os.PathLike)):
            return
        path = Path(os.fsdecode(arguments[0])).resolve()
        if os.getpid() == self.process and any(folder.is_relative_to(path) for folder in self._saves):
            self.send()
            if (failure := self.wait()) and not self.has_raised:
                self.has_raised = True
                raise SaveError(f"{path} stays where it is, since the mirror {self} is missing some of it: {failure}")

    def finish(self) -> None:
        """Sends the rest as the process ends. A failure that the script has not been told of makes it exit with 1."""
        if os.getpid() != self.process:  # a forked child inherits the hook
            return
        self.send()
        if (failure := self.wait()) and not self.has_raised:
            folders = ", ".join(map(str, self._saves))
            logger.error(f"the mirror {self} is missing files of {folders} ({failure}). Copy them from there")
            atexit._run_exitfuncs()
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(1)


def finish_all() -> None:
    """Does now what the end of the process would, for one that is going to leave by `os._exit`."""
    for mirror in _mirrors.values():
        mirror.finish()
