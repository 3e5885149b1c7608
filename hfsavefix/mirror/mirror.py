"""The mirror of this process: which local folders it serves, and the saves in those."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from hfsavefix.errors import SaveError
from hfsavefix.formats import checkpoints
from hfsavefix.mirror.queue import Queue
from hfsavefix.mirror.store import Store, StoreError
from hfsavefix.mirror.uploads import SaveUpload, Target
from hfsavefix.ranks.session import Session
from hfsavefix.storage import versions
from hfsavefix.storage.versions import Versions

_SCRATCH = "_mirror-hfsavefix"  # Hub pushes skip the underscore
_PHASES = "_output-dirs-hfsavefix.json"


class Mirror:
    def __init__(self, url: str) -> None:
        self._url, self.queue = url, Queue()
        self._prefixes: dict[Path, str] = {}  # by `output_dir`
        self._early: dict[Path, set[str]] = {}  # saves that no `output_dir` has been known to hold

    def __str__(self) -> str:
        return str(self.store)

    @functools.cached_property
    def store(self) -> Store:
        try:
            return Store(self._url)
        except StoreError as error:
            raise SaveError(
                f"cannot open the mirror: {str(error).rstrip('.')}. Install its driver, or mend its URL."
            ) from None

    @contextlib.contextmanager
    def at_the_start(self) -> Iterator[None]:
        """A run that cannot see its mirror must not take it for empty."""
        try:
            yield
        except StoreError as error:
            remedy = "Check its address and the credentials, and that it may be read, written and deleted from"
            raise SaveError(f"cannot use the mirror {self}: {str(error).rstrip('.')}. {remedy}.") from None

    def scratch(self, output_dir: Path) -> Path:
        return output_dir / _SCRATCH

    def serve(self, output_dir: Path, leads: bool, session: Session) -> str:
        """Collective, before training. Returns the folder's prefix in the mirror."""
        if self.store.folder and self.store.folder.resolve().is_relative_to(output_dir.resolve()):
            raise SaveError(
                f"the mirror {self} is inside output_dir, and would be lost with it. Choose another place."
            )
        if leads:
            with self.at_the_start():
                self.store.require_writable()
            if not self.queue.open:
                shutil.rmtree(self.scratch(output_dir), ignore_errors=True)  # the links of a run that was killed
        prefix = session.step("prefix", None, lambda _: self._remembered_prefix(output_dir.resolve()))
        self._prefixes[output_dir.resolve()] = prefix
        for saved in [saved for saved in self._early if self._place_of(saved)]:
            self.add(saved, [name for name in self._early.pop(saved) if (saved / name).is_file()])
        return prefix

    def _remembered_prefix(self, output_dir: Path) -> str:
        """A later start may skip the first phase of a script, and begin with this folder."""
        with self.at_the_start():
            known = self.store.read(_PHASES)
            prefix = known.get(str(output_dir)) or self.prefix_of(output_dir)
            if prefix and str(output_dir) not in known:
                self.store.write(_PHASES, {**known, str(output_dir): prefix})
        return prefix

    def prefix_of(self, output_dir: Path) -> str:
        """The first `output_dir` is the mirror itself. A later one gets a folder there, with the end of its path."""
        resolved, prefix = output_dir.resolve(), ""
        if place := self._place_of(resolved):
            prefix = place[1] and f"{place[1]}/"
        elif self._prefixes:
            ends = (resolved.parts[start:] for start in range(len(resolved.parts) - 1, 0, -1))
            own = (end for end in ends if all(other.parts[-len(end) :] != end for other in self._prefixes))
            prefix = "/".join(next(own, resolved.parts[1:])) + "/"
        return self._prefixes.setdefault(resolved, prefix)

    def _place_of(self, folder: Path) -> tuple[Path, str] | None:
        """The `output_dir` that holds it, and its name in the mirror."""
        for root in (folder, *folder.parents):
            if root in self._prefixes:
                inside = "" if root == folder else folder.relative_to(root).as_posix()
                return root, (self._prefixes[root] + inside).rstrip("/")
        return None

    def add(self, folder: Path, names: list[str]) -> bool:
        """Begins to copy these files of a save. False if they are outside every `output_dir`."""
        place = self._place_of(folder)
        if place is None:
            self._early.setdefault(folder, set()).update(names)
        elif names:
            outdated = [each for each in self.queue.open if isinstance(each, SaveUpload) and each.source == folder]
            self.queue.cancel([each for each in outdated[1:] if each.files.keys() <= set(names)])
            self.queue.add(SaveUpload(folder, names, Target(self.store, place[1], self.scratch(place[0]))))
        return place is not None

    def wait(self) -> str | None:
        """Until all is copied, or else says why not."""
        failure = self.queue.wait()
        for output_dir in self._prefixes if failure is None else ():
            with contextlib.suppress(OSError):
                self.scratch(output_dir).rmdir()
        return failure


of = functools.cache(Mirror)


def files_of_saves(folder: Path) -> Versions:
    """Returns the versions of the files that a save may write there. Whatever changes is taken to be the save's."""
    paths: list[Path] = []
    for parent, children, names in os.walk(folder):
        children[:] = [n for n in children if n[0] not in "._" and checkpoints.step_in_name(Path(n)) is None]
        paths += (Path(parent, name) for name in names if name[0] not in "._")
    return versions.of(folder, paths)
