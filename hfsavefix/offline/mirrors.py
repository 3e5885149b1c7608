"""Looks into a mirror, or any place that fsspec opens. It reads listings and JSON files, and never writes."""

from __future__ import annotations

import dataclasses
import os
import re
import shlex
from pathlib import Path

from hfsavefix.checkpoints import choosing
from hfsavefix.checkpoints.checkpoint import Checkpoint
from hfsavefix.checkpoints.choosing import Purpose, Request
from hfsavefix.errors import SaveError, some
from hfsavefix.formats import checkpoints
from hfsavefix.formats import folder as folders
from hfsavefix.formats.folder import ADAPTER_CONFIG, ADAPTER_ENTRIES, CONFIG, MODEL_ENTRIES
from hfsavefix.mirror import copies, places, secrets
from hfsavefix.mirror.copies import Copy
from hfsavefix.mirror.store import Contents, Store, StoreError, within
from hfsavefix.offline import resumability
from hfsavefix.offline.report import Report, Row
from hfsavefix.storage.manifest import MANIFEST

_IN_A_RUN = re.compile(r"(?P<run>.*[^/])/(?P<name>checkpoint-\d+(\.again-[0-9a-f]+)?)/*(?P<query>\?.*)?")
_RECEIPTS = "_uploaded-*.json"
NEEDS_THE_WEIGHTS = (
    "--deep and --base need the weights, which check does not download from a URL. Run `hfsavefix recover URL DST`, "
    "which verifies their checksums, and then check DST."
)


def is_url(source: str | os.PathLike[str]) -> bool:
    return "://" in os.fspath(source)


def has_uploads(folder: Path) -> bool:
    """Returns whether this is a mirror in a plain folder, a download of a mirror, or a checkpoint in either."""
    is_a_checkpoint = _IN_A_RUN.fullmatch(os.path.abspath(folder))
    return any(folder.glob(_RECEIPTS if is_a_checkpoint else f"checkpoint-*/{_RECEIPTS}"))


class _Folder(Store):
    """Reads a plain folder without fsspec, which a machine without torch may not have."""

    def __init__(self, folder: str) -> None:
        self._url, self._root = folder, folder

    def contents(self, folder: str = "") -> Contents:
        paths = list(Path(self._path(folder)).iterdir())
        sizes = {path.name: path.stat().st_size for path in paths if path.is_file()}
        return Contents(sizes, [path.name for path in paths if path.is_dir() and not path.is_symlink()])

    def read(self, name: str) -> dict | None:
        try:
            return folders.read_json(Path(self._path(name)))
        except SaveError:
            return None


class View:
    """The listing of a run's or a model's folder. If the source is a checkpoint, it lists the run around that."""

    def __init__(self, source: str, downloads: bool = False) -> None:
        match = _IN_A_RUN.fullmatch(source)
        run = match["run"] + (match["query"] or "") if match else source
        self.named = match["name"] if match else ""  # the checkpoint's folder
        self._shown = secrets.shown(run).removesuffix("?***").rstrip("/") if is_url(run) else run
        try:
            self.store = Store(run) if downloads or is_url(run) else _Folder(run)
        except StoreError as error:
            raise SaveError(
                f"Cannot open {self.name_of(self.named)}: {str(error).rstrip('.')}. Install its fsspec driver, such "
                "as s3fs or gcsfs, or correct the URL."
            ) from None
        try:
            self.top = self.store.contents()
            self.copies = copies.read_all(self.store, "", self.top.folders)
        except StoreError as error:
            raise SaveError(self.unreadable(error)) from None
        self.chosen = next((copy for copy in self.copies if copy.folder == self.named), None)
        if not (self.chosen if self.named else self.top.sizes or self.top.folders):
            raise SaveError(f"{self.name_of(self.named)} does not exist, or is not a folder with files in it.")
        self.latest = {copy.folder: copy for copy in copies.latest_of_each(self.copies).values()}

    def name_of(self, name: str) -> str:
        """Returns the URL of something in the folder, without credentials."""
        return within(self._shown, name)

    def unreadable(self, error: StoreError) -> str:
        cause = str(error).rstrip(".")
        return f"Cannot read {self.name_of(self.named)}: {cause}. Check its address and the credentials."

    def held(self) -> list[Checkpoint]:
        """Returns the checkpoints among which a resume chooses. Each one's path is its folder in the store."""
        return [_as_checkpoint(copy) for copy in ([self.chosen] if self.chosen else self.latest.values())]

    def later_phases(self) -> list[str]:
        return sorted(set(places.remembered(self.store, self.top.sizes).values()))


def _as_checkpoint(copy: Copy) -> Checkpoint:
    return dataclasses.replace(copy.as_checkpoint(Path()), path=Path(copy.folder))


def check(url: str) -> Report:
    report = Report(secrets.shown(url))
    try:
        view = View(url)
        try:
            _check_model(view, report)
            describe(view, report)
        except StoreError as error:
            raise SaveError(view.unreadable(error)) from None
    except SaveError as error:
        cause = "a wrong URL, a missing driver, or no access to the store."
        report = Report(report.path)
        report.add("unreadable", str(error), cause)
        return report
    if not report.ok:
        advise(view, report)
    return report


def _check_model(view: View, report: Report) -> None:
    """Compares the names and sizes of the folder's own model with its index and its manifest."""
    sizes = dict(view.chosen.sizes if view.chosen else view.top.sizes)

    def listed_in(name: str, key: str) -> dict | None:
        found = (view.store.read(within(view.named, name)) or {}).get(key)
        return found if isinstance(found, dict) else None

    saved = (listed_in(MANIFEST, "files") if MANIFEST in sizes else None) or {}
    for child in {name.partition("/")[0] for name in saved} & set(view.top.folders):
        below = view.store.sizes(within(view.named, child))
        sizes.update({f"{child}/{name}": size for name, size in below.items()})
    entry = next((name for name in (*ADAPTER_ENTRIES, *MODEL_ENTRIES) if name in sizes), None)
    if entry is None:
        return _explain_absence(view, sizes, report)
    config, weights = ADAPTER_CONFIG if entry in ADAPTER_ENTRIES else CONFIG, {entry}
    if config not in sizes:
        report.add("no-config", f"{entry} has no {config} beside it.", "the upload or the save stopped halfway.")
    if folders.is_index(Path(entry)):
        weights = set(map(str, (listed_in(entry, "weight_map") or {}).values()))
        if not weights:
            report.add("damaged-file", f"{entry} cannot be read.", "it was truncated or edited.")
    recorded = {name: each.get("size") for name, each in saved.items() if isinstance(each, dict)}
    if view.chosen and view.chosen.record:
        recorded |= {name: size for name, size in view.chosen.record.files.items() if name in weights}
    changed = {name for name, size in recorded.items() if sizes.get(name) != size}
    if absent := weights - sizes.keys():
        report.add("damaged-file", f"{entry} names files that are not there: {some(absent)}.", "they were deleted.")
    elif resized := {name for name in weights if name in changed or not sizes[name]}:
        cause = f"it was truncated. If another tool has saved here since, delete {MANIFEST}."
        report.add("damaged-file", f"{some(resized)} does not have the size that was saved.", cause)
    elif changed:
        report.notes.append(f"{MANIFEST} is outdated: {some(changed)} changed or went missing since the save.")
    if report.ok:
        compared = "have the sizes that were saved" if weights <= recorded.keys() else "have no recorded sizes"
        report.notes.append(f"{config} and the weight files are there, and those {compared}.")
    reason = "no weights are downloaded. `hfsavefix recover` fetches and verifies them"
    report.skip("the tensors, their checksums, the config's content and the tokenizer", reason)


def _explain_absence(view: View, sizes: dict[str, int], report: Report) -> None:
    names = [*sizes, *([] if view.chosen else view.top.folders)]
    if any(map(checkpoints.holds_backends_weights, names)):
        cause = "a sharded backend wrote its own checkpoint, which from_pretrained does not read."
        report.add("raw-checkpoint", "The folder holds a backend's checkpoint, not a model.", cause)
    elif view.copies and not view.chosen:
        cause = "the run was stopped or is still going, its model is being uploaded, or it saved to a subfolder."
        report.add("no-weights", "The run has checkpoints, but no final model.", cause)
    else:
        cause = "an upload has not ended, another program wrote its files, or the models are in subfolders."
        report.add("unknown-format", "The folder has no weight file that from_pretrained loads by default.", cause)


def describe(view: View, report: Report) -> None:
    """Adds the table of checkpoints, the one that a resume takes, and the subfolders."""
    if shown := [view.chosen] if view.chosen else view.copies[::-1]:
        _describe_checkpoints(view, shown, report)
    if view.chosen:
        return
    if phases := view.later_phases():
        report.notes.append(f"Later phases are in {some(map(view.name_of, phases), 20)}. Check each by its name.")
    known = {*(copy.folder for copy in view.copies), *phases}
    others = [name for name in view.top.folders if name not in known and not name.startswith(("_", "."))]
    if others and is_url(report.path):
        report.notes.append(f"These subfolders were not checked as models: {some(others, 20)}.")
    last = choosing.choose(view.held(), Request(Purpose.RECOVER)).checkpoint
    if last and report.ok:
        step = (view.store.read(MANIFEST) or {}).get("step") if MANIFEST in view.top.sizes else None
        if not isinstance(step, int):
            report.notes.append(f"The model does not record its step, so {last.path} may be later.")
        elif step < last.step:
            report.notes.append(f"{last.path} is from a later step than this model.")


def _describe_checkpoints(view: View, shown: list[Copy], report: Report) -> None:
    held = view.held()
    # A start with a mirror goes back to the last checkpoint that has no problem at all.
    choice = choosing.choose(held, Request(Purpose.RESUME if view.chosen else Purpose.AUTO_RESUME))
    taken, best = choice.taken, _best_among(view, held)
    remarks = resumability.remarks_on(choice, held)
    for copy in shown:
        found, record = _as_checkpoint(copy), copy.record
        state = resumability.state_of(found, choice)
        if found not in held and copy.is_finished:
            state = found.describe_problems() or "is replaced by another write of this step"
        elif not copy.is_finished and (taken is None or copy.step > taken.step):
            remarks[found.path] = state
        backend, ranks = (record.backend or None, record.ranks) if record else (None, None)
        size, is_best = sum(copy.files.values()), found in held and copy.name == best
        row = Row(copy.folder, copy.step, state, not copy.problems, size, backend, ranks, is_best, found == taken)
        report.checkpoints.append(row)
    report.resumable = taken is not None
    report.resume = resumability.in_words((taken.step, view.name_of(taken.path.name)) if taken else None, remarks)


def _best_among(view: View, held: list[Checkpoint]) -> str | None:
    by_folder = {copy.folder: copy for copy in view.copies}
    for each in sorted(choosing.last_first(held)[0], key=lambda each: not each.is_finite):
        has_state = checkpoints.STATE in by_folder[each.path.name].sizes
        if has_state and (state := view.store.read(f"{each.path.name}/{checkpoints.STATE}")):
            best = state.get("best_model_checkpoint")
            return Path(best).name if isinstance(best, str) else None
    return None


def advise(view: View, report: Report) -> None:
    """Recommends the last checkpoint, for a folder whose own model does not load."""
    last = choosing.choose(view.held(), Request(Purpose.RECOVER)).checkpoint
    codes = {problem.code for problem in report.problems}
    if last and not view.chosen:
        report.remedy = "To recover the model from the last checkpoint with complete weights:"
        source = view.name_of("" if codes == {"no-weights"} else last.path.name)
    elif "raw-checkpoint" in codes:
        report.remedy, source = "To recover the model:", view.name_of(view.named)
    else:
        return
    report.command = shlex.join(["hfsavefix", "recover", source, f"{Path(view.name_of('')).name}-recovered"])
