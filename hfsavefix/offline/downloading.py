"""`recover` from a URL or a mirror's folder.

A scratch folder gets each checkpoint's record, and so looks like the run. The usual search then runs in it, and a
save's files are downloaded when the search comes to them. So it chooses as it would in a full download.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import re
import tempfile
import threading
from collections.abc import Collection, Iterator
from pathlib import Path

from tqdm import tqdm

from hfsavefix import background
from hfsavefix.checkpoints import record as records
from hfsavefix.errors import SaveError, describe, some
from hfsavefix.formats import checkpoints, foreign
from hfsavefix.formats import folder as folders
from hfsavefix.formats.checkpoints import STATE
from hfsavefix.log import logger
from hfsavefix.mirror import fetching
from hfsavefix.mirror.copies import Copy
from hfsavefix.mirror.store import StoreError, partial_name
from hfsavefix.offline import discovery, needed, recovery, side_files
from hfsavefix.offline.mirrors import View
from hfsavefix.options import Options
from hfsavefix.storage import staging
from hfsavefix.storage.manifest import MANIFEST

_MAY_BE_WEIGHTS = (*foreign.SUFFIXES, ".distcp")


def recover(
    source: str, target: Path, base: str | os.PathLike[str] | None, options: Options, overwrite: bool, best: bool
) -> str:
    """Returns the URL of the weights that it has read."""
    view, target = View(source, downloads=True), target.absolute()
    if view.store.folder and target.resolve() in _folders_of(view, view.store.folder.resolve()):
        raise SaveError(f"{target} is the source, which is never changed. Choose another folder.")
    try:
        if not overwrite:
            recovery.require_no_weights(target, {})
        beside = target if os.path.ismount(target) else next(filter(Path.is_dir, target.parents))
        with tempfile.TemporaryDirectory(prefix=".hfsavefix-download-", dir=beside) as scratch:
            download = _Download(view, Path(scratch, "run"))
            with download.named_by_url():
                start = download.prepare(best)
                place = recovery.recover(start, target, base, options, overwrite, best, download.fetch)
            return download.with_urls(str(place))
    except OSError as error:
        raise SaveError(f"Could not recover {view.name_of(view.named)} to {target} ({describe(error)}).") from error


def _folders_of(view: View, top: Path) -> list[Path]:
    return [top, *(top / copy.folder for copy in view.copies)]


class _Download:
    def __init__(self, view: View, run: Path) -> None:
        self.view, self.run = view, run
        finished = [*view.latest.values(), *filter(None, [view.chosen])]
        self.saves = {run / copy.name: copy for copy in finished}  # by their folders in the scratch folder

    def with_urls(self, text: str) -> str:
        for folder, copy in self.saves.items():
            text = re.sub(rf"(?<={re.escape(str(folder))})(?!\d)", copy.folder.removeprefix(copy.name), text)
        return text.replace(str(self.run), self.view.name_of(""))

    @contextlib.contextmanager
    def named_by_url(self) -> Iterator[None]:
        """Rewrites errors and log lines, since the scratch folder will be gone when they are read."""

        def rewrite(line: logging.LogRecord) -> bool:
            line.msg, line.args = self.with_urls(line.getMessage()), ()
            return True

        logger.addFilter(rewrite)
        try:
            yield
        except StoreError as error:
            raise SaveError(self.view.unreadable(error)) from None
        except SaveError as error:
            raise SaveError(self.with_urls(str(error))) from None
        finally:
            logger.removeFilter(rewrite)

    def prepare(self, best: bool) -> Path:
        """Downloads what the search reads before it comes to any weights. Returns where it starts."""
        view = self.view
        if view.chosen and not view.chosen.is_finished:
            raise SaveError(f"{view.name_of(view.named)} was not finished. Name another checkpoint, or the run.")
        self.run.mkdir()
        for folder, copy in self.saves.items():
            folder.mkdir()
            (folder / ".finished").touch()  # an empty folder would pass for a write that has died
            if copy.record:
                records.write(folder, dataclasses.replace(copy.record, tails={}))
            if best and STATE in copy.sizes and view.chosen in (None, copy):
                self._get(copy, [STATE], folder)
        # A checkpoint may borrow the run's config, tokenizer and code.
        lent = {name: size for name, size in view.top.sizes.items() if not _may_be_weights(name)}
        if "additional_chat_templates" in view.top.folders:
            lent |= self._sizes_below("additional_chat_templates")
        self._get_the_model(Copy("", lent), self.run)
        if view.chosen:
            return self.run / view.chosen.name
        self._tell_of_other_checkpoints()
        return self.run

    def _tell_of_other_checkpoints(self) -> None:
        view, listed = self.view, {copy.folder for copy in self.view.copies}
        numbered = [name for name in view.top.folders if name not in listed and discovery.number_of(Path(name))]
        unlisted = [name for name in numbered if not name.startswith(("global_step", "checkpoint-"))]
        unlisted += [name for name in view.top.folders if name.startswith(staging.PREFIX)]
        if checkpoints.OF_A_PROJECT in view.top.folders and not listed:
            unlisted.append(checkpoints.OF_A_PROJECT)
        if unlisted:
            raise SaveError(
                f"{view.name_of('')} has saves that are not Trainer's checkpoints, in {some(unlisted)}. Name the "
                "folder or the weight file that you want."
            )
        highest = max((copy.step for copy in view.latest.values()), default=-1)
        for copy in view.copies:
            if copy.step > highest:
                logger.warning(f"skipped: {view.name_of(copy.folder)} was not finished.")

    def _sizes_below(self, child: str) -> dict[str, int]:
        return {f"{child}/{name}": size for name, size in self.view.store.sizes(child).items()}

    def _top(self) -> Copy:
        """Lists the folder's own files, and those of the subfolders that may be a part of its model."""
        sizes, phases = dict(self.view.top.sizes), self.view.later_phases()
        for child in self.view.top.folders:
            is_skipped = child in phases or child.startswith("_") or side_files.is_training_file(Path(child))
            if checkpoints.holds_backends_weights(child) or not is_skipped:
                sizes |= self._sizes_below(child)
        return Copy("", sizes)

    def fetch(self, folder: Path) -> None:
        """Downloads the save in this folder. A backend's own files come only if no plain weights can be read."""
        copy = self._top() if folder == self.run else self.saves.get(folder)
        if copy is None:
            return
        self._get_the_model(copy, folder)
        # Stock's adapter may be missing weights that were trained, which a ZeRO checkpoint lists.
        if copy.record is None and folders.present(folder, folders.ADAPTER_ENTRIES):
            lists = sorted(name for name in copy.sizes if name.endswith("mp_rank_00_model_states.pt"))
            self._get(copy, lists[:1], folder)
        with contextlib.suppress(SaveError):  # the search will say what is wrong
            if any(isinstance(each, discovery.Found) for each in discovery.in_folder(folder, None)):
                return
        self._get(copy, [name for name in copy.files if checkpoints.holds_backends_weights(name)], folder)

    def _get_the_model(self, copy: Copy, folder: Path) -> None:
        """Downloads plain weights and what goes with them. A config or code may name more files, so it repeats."""
        other_saves = tuple(f"{name}/" for name in side_files.other_saves_among(copy.files))
        files = {
            name: folders.inside(folder, name, folder)
            for name in copy.sizes
            if not (checkpoints.is_training_state(name.partition("/")[0]) or name.startswith(other_saves))
        }
        at_the_top = {name for name in files if "/" not in name and name != side_files.ARGUMENTS}
        own = {name for name in at_the_top if _may_be_weights(name) or name == MANIFEST or name.endswith(".py")}
        while wanted := [name for name in own | needed.among(files) if not files[name].exists()]:
            self._get(copy, wanted, folder)

    def _get(self, copy: Copy, names: Collection[str], folder: Path) -> None:
        names = [name for name in names if not (folder / name).exists()]
        if not names:
            return
        if record := copy.record:  # a file of another size is judged by its format, as on a disk
            resized = {name for name, size in record.files.items() if copy.sizes.get(name) != size}
            checksums = {name: checksum for name, checksum in record.checksums.items() if name not in resized}
            copy = dataclasses.replace(copy, record=dataclasses.replace(record, checksums=checksums))
        store, where = self.view.store, self.view.name_of(copy.folder)
        with _progress_bar(where, {folder / name: copy.sizes[name] for name in names}):
            if wrong := fetching.download(store, copy, names, folder):
                raise SaveError(f"{where} has a wrong checksum for {some(wrong)}. Name an earlier checkpoint.")


@contextlib.contextmanager
def _progress_bar(source: str, sizes: dict[Path, int]) -> Iterator[None]:
    """Watches the files grow, since a model may be a single one, and not every driver reports its progress."""
    has_ended = threading.Event()
    is_shown = logger.isEnabledFor(logging.INFO) and any(_may_be_weights(file.name) for file in sizes)
    bar = tqdm(desc=f"Fetching {source}", total=sum(sizes.values()), unit="B", unit_scale=True, disable=not is_shown)

    def watch() -> None:
        while not has_ended.wait(0.5):
            bar.update(max(sum(map(_bytes_arrived, sizes)) - bar.n, 0))

    with bar:
        with background.Worker() as watcher:
            watcher.submit(watch)
            try:
                yield
            finally:
                has_ended.set()
        bar.update(sum(sizes.values()) - bar.n)


def _bytes_arrived(file: Path) -> int:
    for path in (partial_name(file), file):
        with contextlib.suppress(OSError):
            status = os.stat(path)
            return min(status.st_size, status.st_blocks * 512)  # a driver may fill a sparse file
    return 0


def _may_be_weights(name: str) -> bool:
    return name.endswith(_MAY_BE_WEIGHTS) or name == ".metadata" or folders.is_index(Path(name))
