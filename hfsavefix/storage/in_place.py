"""Finds and checks what an override has written directly to a folder, as it does on stock."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from pathlib import Path

from hfsavefix.errors import SaveError
from hfsavefix.formats import folder as folders
from hfsavefix.storage import manifest, versions
from hfsavefix.storage.manifest import MANIFEST
from hfsavefix.storage.stale import Stale
from hfsavefix.storage.versions import Versions

_WATCHED_IN_SUBFOLDERS = (MANIFEST, *folders.ADAPTER_ENTRIES, *folders.MODEL_ENTRIES)


class InPlace:
    """Notes the folder's files on entry. It changes nothing, so the override finds the folder as on stock."""

    def __init__(self, folder: Path) -> None:
        self.folder = self.path = folder
        self.left_out: list[str] = []  # a message for each side file that could not be written
        self._before: Versions = {}

    def __enter__(self) -> InPlace:
        self._before = self._versions()
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def clear(self) -> None:
        """Does nothing, since no file here is ours to remove."""

    def _versions(self) -> Versions:
        """Looks at the folder's files, and at the weights one level down, where adapters and modules put theirs."""
        below = (path for name in _WATCHED_IN_SUBFOLDERS for path in self.folder.glob(f"[!_]*/{name}"))
        return versions.of(self.folder, (*self.folder.glob("*"), *below))

    def changed(self) -> list[Path]:
        return sorted(self.folder / name for name in versions.changed(self._before, self._versions()))

    def published(self) -> dict[Path, str]:
        """Returns the digests of the files that the override saved through staged writers and left unchanged."""
        digests = {}
        for listing in (path for path in self.changed() if path.name == MANIFEST):
            with contextlib.suppress(SaveError, OSError):
                sealed_at = listing.stat().st_mtime_ns
                for path, entry in manifest.read(listing.parent).items():
                    is_older = path.is_file() and path.stat().st_mtime_ns <= sealed_at
                    if is_older and manifest.outline(path).items() <= entry.items():
                        digests[path] = str(entry["crc32"])
        return digests

    def written_directly(self) -> list[Path]:
        published = self.published()
        return [path for path in self.changed() if path not in published and path.name != MANIFEST]

    def entry_points(self) -> list[Path]:
        names = folders.ADAPTER_ENTRIES + folders.MODEL_ENTRIES
        return [path for path in self.written_directly() if path.name in names]

    def finish(self, step: int | None, is_partial: bool, spared: Collection[Path]) -> int | None:
        """Clears away what would shadow weights that were written directly, and leaves one manifest for the rest.

        Returns the size of the save, if there are such weights in it.
        """
        changed, digests, entries = self.changed(), self.published(), self.entry_points()
        size = sum(version.size for version in versions.of(self.folder, changed).values())
        for level in {entry.parent for entry in entries}:
            new = [path for path in changed if path.parent == level]
            if level == self.folder or not any(map(folders.is_index, new)):  # shards below are not watched
                with contextlib.suppress(FileNotFoundError):  # where every rank writes, another is doing this too
                    below = [path for path in changed if path.parent != level]
                    stale = Stale(level, new, is_partial, [*spared, *below])
                    stale.remove_entry_points()
                    stale.remove_the_rest()
        for listing in (path for path in changed if path.name == MANIFEST and path.parent != self.folder):
            listing.unlink(missing_ok=True)  # it would mark that subfolder as another save
        if digests:
            base = manifest.base_in(self.folder) if self.folder / MANIFEST in changed else None
            manifest.write(self.folder, digests, step, base)
        elif entries:
            (self.folder / MANIFEST).unlink(missing_ok=True)
        return size if entries else None
