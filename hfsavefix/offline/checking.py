"""`check`: does this folder load as a complete model? Reads little but headers, unless asked to go deep."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from hfsavefix.errors import SaveError, describe, some
from hfsavefix.formats import checkpoints, foreign
from hfsavefix.formats import folder as folders
from hfsavefix.formats.folder import ADAPTER_CONFIG, ADAPTER_ENTRIES, CONFIG
from hfsavefix.offline import (
    advice,
    bases,
    check_side_files,
    check_tokens,
    check_weights,
    discovery,
    mirrors,
    only_in_base,
    records,
    resumability,
    rivals,
    side_files,
    trained,
)
from hfsavefix.offline.records import FileState
from hfsavefix.offline.report import Report
from hfsavefix.storage import manifest, staging

_STOPPED = "the run was stopped or is still going, or the script did not call save_model."
_LEFT_OVER = "a later save to the same folder did not remove the earlier one's files."


def check(path: Path, deep: bool, base: str | os.PathLike[str] | None = None) -> Report:
    report, folder = Report(str(path)), bases.snapshot(path).absolute()
    try:
        base_folder = bases.folder(base) if base else None
    except SaveError as error:
        report.add("no-base", str(error), "a misspelt path, or no access to the Hub.")
        return report
    view = None
    if not folder.is_dir():
        cause = f"the path is wrong, or {_why_no_model(folder.parent)}"
        report.add("no-weights", f"{path} {'is not a folder' if path.exists() else 'does not exist'}.", cause)
    else:
        try:
            _inspect(folder, base_folder, deep, report)
            if mirrors.has_uploads(folder):
                view = _describe_mirror(folder, report)
            else:
                resumability.describe(folder, report)
                if report.ok:
                    advice.note_later_steps(folder, base_folder, report)
                if report.ok and base and base_folder:
                    only_in_base.describe(folder, base_folder, os.fspath(base), report)
        except OSError as error:
            cause = "its permissions, or a broken link."
            report.add("damaged-file", f"A file cannot be read ({describe(error)}).", cause)
    if view and {problem.code for problem in report.problems} == {"no-weights"}:
        mirrors.advise(view, report)
    elif not report.ok:
        with contextlib.suppress(OSError):  # reported above
            advice.add(folder, base_folder, report)
    return report


def _inspect(folder: Path, base: Path | None, deep: bool, report: Report) -> None:
    _check_stages(folder, report)
    has_parts = folders.present(folder, (side_files.MODULES, check_side_files.PIPELINE))
    has_own = _check_level(folder, base, deep, report)
    if not (has_own or (has_parts and not (folder / CONFIG).exists()) or discovery.named_adapters(folder)):
        return _explain_absence(folder, report)
    try:
        files = side_files.listing(folder)
    except side_files.TooManyFilesError as error:
        report.skip("the other files", error)
        files = {}
    # Other subfolders are only checked for damage: no loader is known to read them.
    levels = {path.parent for path in files.values() if folders.is_any_weight_file(path)}
    parts = [level for level in sorted(levels) if has_parts or (level / ADAPTER_CONFIG).exists()]
    for part in parts:
        _check_level(part, base, deep, report)
    if not (has_own or parts):
        _explain_absence(folder, report)
    tokenizer = check_side_files.check(files, report)
    if (folder / manifest.MANIFEST).exists():
        _check_manifest(folder, deep, report)
    elif deep:
        report.notes.append("There is no hfsavefix.json, so no digests were checked.")
    if not report.ok:
        return
    for level in dict.fromkeys([folder, *parts]):
        models = folders.model_entries(level)
        for entry in (folders.present(level, ADAPTER_ENTRIES) or models or folders.other_entries(level))[:1]:
            check_tokens.check(entry, folder, tokenizer, base or (level if models else None), report)


def _check_stages(folder: Path, report: Report) -> None:
    stages = staging.stages_in(folder)
    if not stages:
        return
    message = f"A save did not finish and left {stages[0].name}. The folder may still hold the model from before."
    if any(map(staging.sealed_in, stages)):
        message = (
            f"A save stopped while it was moving {stages[0].name} into place, so the folder may hold the model from "
            "before, or none. Save again, or let `hfsavefix recover` complete it."
        )
    report.add("interrupted-save", message, "the process was killed while saving, or is saving right now.")


def _check_level(folder: Path, base: Path | None, deep: bool, report: Report) -> bool:
    """Checks the weight files in one folder. Returns whether there are any."""
    adapters, models = folders.present(folder, ADAPTER_ENTRIES), folders.model_entries(folder)
    others = [] if adapters or models else folders.other_entries(folder)
    for entry in adapters[:1] + models[:1] + others:
        check_weights.check(entry, base or (folder if models else None), deep, report)
    if left_out := adapters and trained.missing_from(adapters[0]):
        message = f"{adapters[0]} is missing {some(left_out)}, which the optimizer has trained."
        report.add("missing-tensors", message, "they were unfrozen by hand, and PEFT saves only its own tensors.")
    if variants := [entry.name for entry in others if entry.name.count(".") > (3 if folders.is_index(entry) else 1)]:
        report.notes.append(f"from_pretrained needs variant= to load {some(variants)}.")
    for entries in (adapters, models):
        _check_rivals(entries, report)
    if adapters and models:
        is_base = rivals.is_base_of(adapters[0], models[0], base)
        if is_base is False:
            message = (
                f"{adapters[0].name} lies beside {models[0].name}, which is not its base, and is attached on loading."
            )
            report.add(
                "stale-file", message, "a full or merged model was saved over an adapter, or the other way round."
            )
        elif is_base is None:
            report.skip(f"whether {models[0].name} is the adapter's base", "it needs torch, and --base with that base")
    elif models and (folder / ADAPTER_CONFIG).exists():
        message = f"{ADAPTER_CONFIG} has no adapter weights, and makes from_pretrained look for them."
        report.add("stale-file", message, "a full model was saved over an adapter.")
    return bool(adapters or models or others)


def _check_rivals(entries: list[Path], report: Report) -> None:
    if ignored := [entry.name for entry in entries[1:]]:
        report.notes.append(f"from_pretrained loads {entries[0]} and ignores {some(ignored)}. Other programs may not.")
    for other, verdict in rivals.among(entries):
        if verdict is False:
            message = f"{entries[0]} is loaded, and {other.name} beside it has other weights."
            report.add("stale-file", message, _LEFT_OVER)
        else:
            report.skip(f"the comparison of {entries[0].name} with {other.name}", "it needs torch, and the same names")


def _explain_absence(folder: Path, report: Report) -> None:
    source = next(discovery.sources_in(folder), None) or foreign.checkpoint_in(folder)
    stray = sorted(filter(folders.is_any_weight_file, folder.iterdir()))
    if source:
        cause = "a sharded backend wrote its own checkpoint, which from_pretrained does not read."
        report.add("raw-checkpoint", f"The folder holds {source.kind}, not a model.", cause)
    elif broken := [path.name for path in stray if not path.exists()]:
        report.add("damaged-file", f"{some(broken)}: broken links.", "they were copied out of the Hub cache as links.")
    elif unnamed := [path.name for path in folders.present(folder, folders.MODEL_ENTRIES)]:
        message = f"{folders.NAMED_WEIGHTS} in {folder / CONFIG} names a file that is not there, and not {unnamed[0]}."
        report.add("bad-config", message, "the config is from another save.")
    elif stray:
        report.add("damaged-file", "There are weight shards, but no index.", check_side_files.TRUNCATED)
    elif discovery.unknown_in(folder) and not checkpoints.newest_first(checkpoints.run_folder(folder)):
        cause = "another program wrote its files, or the models are in subfolders."
        report.add("unknown-format", "The folder has no weight file that hfsavefix knows.", cause)
    elif checkpoints.newest_first(checkpoints.run_folder(folder)):
        report.add("no-weights", "The run has checkpoints, but no final model.", _why_no_model(folder))
    elif (folder / CONFIG).exists():
        cause = "a save stopped halfway: it was killed, or its generation config was refused."
        report.add("no-weights", "The folder holds a config, but no weight file.", cause)
    else:
        report.add("no-weights", "The folder holds no weight file.", _why_no_model(folder.parent))


def _why_no_model(run: Path) -> str:
    """Returns the likely cause of a missing model. The checkpoints show whether FSDP had a part in it."""
    saved = checkpoints.newest_first(checkpoints.run_folder(run))
    if any(any(checkpoint.glob("pytorch_model_fsdp_*")) for checkpoint in saved):
        return f"{_STOPPED} Or it did: FSDP with a sharded state dict saves nothing, and gives no error."
    return _STOPPED if saved else f"{_STOPPED} FSDP with a sharded state dict also saves nothing."


def _check_manifest(folder: Path, deep: bool, report: Report) -> None:
    try:
        listed = manifest.read(folder)
    except SaveError as error:
        return report.notes.append(f"The manifest was ignored: {error}")
    states = {str(path.relative_to(folder)): records.state_of(path, entry, deep) for path, entry in listed.items()}
    if damaged := [name for name, state in states.items() if state is FileState.DAMAGED]:
        cause = "damage on disk or in a copy. If another tool has saved here since, delete hfsavefix.json."
        report.add("digest", f"{some(damaged)} differs from what was saved.", cause)
    if outdated := [name for name, state in states.items() if state is FileState.REWRITTEN]:
        report.notes.append(f"hfsavefix.json is outdated: {some(outdated)} changed since, as by another tool's save.")


def _describe_mirror(folder: Path, report: Report) -> mirrors.View | None:
    try:
        view = mirrors.View(str(folder))
        mirrors.describe(view, report)
    except SaveError as error:
        report.resumable, report.resume = False, resumability.in_words(None, {folder: resumability.unexamined(error)})
        return None
    return view
