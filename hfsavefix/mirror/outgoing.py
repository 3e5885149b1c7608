"""Files on their way to the mirror. Hard links keep them from rotation and from the next save meanwhile."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterable
from pathlib import Path

from hfsavefix.checkpoints import record as records
from hfsavefix.mirror import secrets
from hfsavefix.storage import disk

SCRATCH = "_mirror-hfsavefix"  # in `output_dir`. Hub pushes skip the underscore


class Outgoing:
    """On a mount without links, the files are read where they are."""

    def __init__(self, source: Path, names: Iterable[str], output_dir: Path) -> None:
        self.links = output_dir / SCRATCH / records.new_id()
        self.files: dict[str, Path] = {}  # by their names within `source`
        while not self.links.exists():
            with contextlib.suppress(FileNotFoundError):  # another upload has just removed the empty scratch folder
                self.links.mkdir(parents=True)
        for number, name in enumerate(names):
            file, link = source / name, self.links / str(number)
            with contextlib.suppress(FileNotFoundError):  # it has been deleted since it was listed
                is_copied = file.name == secrets.ARGUMENTS and secrets.copy_without_tokens(file, link)
                self.files[name] = link if is_copied or disk.link(file.resolve(), link) else file

    def largest_first(self, names: Iterable[str]) -> list[str]:
        """Orders them so that the threads end together."""
        return sorted(names, key=lambda name: -self.files[name].stat().st_size)

    def release(self) -> None:
        shutil.rmtree(self.links, ignore_errors=True)
        with contextlib.suppress(OSError):  # scripts refuse an `output_dir` that is not empty
            self.links.parent.rmdir()
