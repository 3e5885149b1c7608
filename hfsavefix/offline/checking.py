"""`check`: does this folder load as a complete model? Reads headers only, unless asked to go deep."""

from __future__ import annotations

import importlib.util
import os
import shlex
from pathlib import Path

from hfsavefix.errors import SaveError, UnknownFormatError, describe, some
from hfsavefix.formats import folder as folders
from hfsavefix.formats.folder import ADAPTER_CONFIG, ADAPTER_ENTRIES, CONFIG, MODEL_ENTRIES
from hfsavefix.formats.tensors import Stored
from hfsavefix.model import names
from hfsavefix.offline import discovery, side_files
from hfsavefix.offline.report import Report
from hfsavefix.storage import manifest, staging, verify

_NOT_GATHERED = "a sharded model was written without gathering it, as by _save(state_dict=model.state_dict())."
_CUT_SHORT = "a save or a copy was interrupted, or the disk was full."


def check(path: Path, deep: bool, base: str | os.PathLike[str] | None = None) -> Report:
    report = Report(str(path))
    folder = _snapshot(path)
    if not folder.is_dir():
        cause = "FSDP with a sharded state dict makes no folder, and no error. Or the path is wrong."
        report.add("no-weights", f"{path} {'is not a folder' if path.exists() else 'does not exist'}.", cause)
    else:
        try:
            _inspect(folder, report, deep)
        except OSError as error:
            report.add(
                "damaged-file", f"A file cannot be read ({describe(error)}).", "its permissions, or a broken link."
            )
    if not report.ok:
        _advise(folder, report)
    return report


def _snapshot(path: Path) -> Path:
    """The current revision, if `path` is a model's top folder in the Hub cache."""
    revision = path / "refs/main"
    return path / "snapshots" / revision.read_text().strip() if revision.is_file() else path


def _inspect(folder: Path, report: Report, deep: bool) -> None:
    stages = staging.stages_in(folder)
    if stages:
        message = f"A save did not finish and left {stages[0].name}. The folder may still hold the model from before."
        if any(map(staging.sealed_in, stages)):
            message = (
                f"A save stopped while it was moving {stages[0].name} into place. Each weight file is whole, but "
                "subfolders may be from different saves. Save again."
            )
        report.add("interrupted-save", message, "the process was killed while saving, or is saving right now.")
    adapters, models = folders.present(folder, ADAPTER_ENTRIES), folders.present(folder, MODEL_ENTRIES)
    if not adapters + models:
        _explain_absence(folder, report)
        return
    _check_leftovers(adapters, models, report)
    for entry in adapters[:1] + models[:1]:
        _check_weights(entry, report, deep)
    if models and not adapters and (folder / ADAPTER_CONFIG).exists():
        message = f"{ADAPTER_CONFIG} has no adapter weights, and makes from_pretrained look for them."
        report.add("stale-file", message, "a full model was saved over an adapter.")
    if (folder / manifest.MANIFEST).exists():
        _check_manifest(folder, report, deep)
    elif deep:
        report.notes.append("There is no hfsavefix.json, so no digests were checked.")


def _explain_absence(folder: Path, report: Report) -> None:
    source = next(discovery.sources_in(folder), None)
    if source:
        cause = "a sharded backend wrote its own checkpoint, which from_pretrained does not read."
        report.add("raw-checkpoint", f"The folder holds {source.kind}, not a model.", cause)
    elif folders.shards_in(folder):
        report.add("damaged-file", "There are weight shards, but no index.", _CUT_SHORT)
    else:
        cause = "FSDP with a sharded state dict saves nothing, and a refused generation config stops a save halfway."
        report.add("no-weights", "The folder holds no weight file.", cause)


def _check_leftovers(adapters: list[Path], models: list[Path], report: Report) -> None:
    cause = "a later save to the same folder did not remove the earlier one's files."
    for entry in adapters[:1] + models[:1]:
        if discovery.is_stale(entry, adapters + models) and (
            entry in models or not entry.with_name(".gitattributes").exists()
        ):
            effect = "is attached to" if entry in adapters else "is loaded in place of"
            report.add("stale-file", f"The older {entry.name} {effect} the newer weights beside it.", cause)
    if [entry.name for entry in models[:2]] == [folders.SINGLE_FILE, folders.INDEX] and report.ok:
        message = f"{folders.SINGLE_FILE} is loaded, and {folders.INDEX} beside it describes another save."
        report.add("stale-file", message, cause)


def _check_weights(entry: Path, report: Report, deep: bool) -> None:
    is_adapter = entry.name in ADAPTER_ENTRIES
    config = entry.with_name(ADAPTER_CONFIG if is_adapter else CONFIG)
    has_config = _check_config(config, report)
    try:
        tensors = folders.read_weights(entry)
    except UnknownFormatError as error:
        report.notes.append(f"Skipped all tensor checks: {error}")
        return
    except SaveError as error:
        report.add("damaged-file", str(error), _CUT_SHORT + " An index may also be left from an earlier save.")
        return
    report.tensors += len(tensors)
    shapes = {name: stored.spec.shape for name, stored in tensors.items()}
    if not tensors:
        cause = "ZeRO-3 without the gather flag, or a PEFT model that was wrapped before Trainer saw it."
        report.add("empty-adapter" if is_adapter else "no-weights", f"{entry.name} holds no tensors.", cause)
    elif (empty := verify.placeholders(shapes)) and not _is_as_we_wrote_it(entry):
        report.add("placeholders", f"{len(empty)} tensors have shape [0], such as {some(empty, 2)}.", _NOT_GATHERED)
    elif flat := discovery.flattened(tensors) or [n for n in tensors if ".lora_A." in n and len(shapes[n]) == 1]:
        report.add("flattened", f"The tensors are one rank's flat shards, such as {some(flat, 1)}.", _NOT_GATHERED)
    else:
        _check_names(tensors, config if has_config and not is_adapter else None, report)
        if is_adapter:
            report.notes.append("This is an adapter; it was not compared with its base model.")
    if deep and _has("torch", report, "the search for NaN and infinity"):
        non_finite = [name for name, stored in tensors.items() if not verify.is_finite(stored.read())]
        if non_finite:
            report.add(
                "non-finite", f"NaN or infinite values in {some(non_finite)}.", "training diverged or overflowed."
            )


def _is_as_we_wrote_it(entry: Path) -> bool:
    """Then its empty tensors are empty in the model too."""
    try:
        listed = manifest.read(entry.parent)[entry]
    except (SaveError, OSError, KeyError):
        return False
    return manifest.outline(entry).items() <= listed.items()


def _check_config(config: Path, report: Report) -> bool:
    if not config.is_file():
        report.add(
            "no-config", f"{config.name} is missing.", "the model was wrapped, so only its state dict was saved."
        )
        return False
    try:
        folders.read_json(config)
    except SaveError as error:
        report.add("bad-config", str(error), "it was edited by hand, or cut short.")
        return False
    return True


def _has(package: str, report: Report, purpose: str) -> bool:
    if importlib.util.find_spec(package) is None:
        report.notes.append(f"Skipped {purpose}: {package} is not installed.")
        return False
    return True


def _check_names(tensors: dict[str, Stored], config: Path | None, report: Report) -> None:
    purpose = "the comparison of names and shapes with the architecture"
    clean, found = names.without_wrappers(tensors), None
    if config and _has("torch", report, purpose) and _has("transformers", report, purpose):
        from hfsavefix.offline.quiet import quiet
        from hfsavefix.plan import architecture

        try:
            with quiet():
                model = architecture.build(folders.read_json(config))
                clean = names.without_wrappers(tensors, model.state_dict())
                found = architecture.compare(model, {name: stored.spec for name, stored in clean.items()})
        except architecture.NotBuiltError as reason:
            report.notes.append(f"Skipped {purpose}: {reason}.")
        except architecture.BadConfigError as error:
            report.add("bad-config", str(error), "it was edited by hand, or written by a newer transformers.")
    prefixed = tensors.keys() - clean.keys()
    if prefixed:
        message = f"{len(prefixed)} tensors will not load: they have a wrapper's prefix, as in {min(prefixed)}."
        report.add("wrapper-prefix", message, "the model was wrapped by DDP, torch.compile or FSDP when it was saved.")
    if found is None:
        return
    if found.missing:
        message = f"{len(found.missing)} tensors of {type(model).__name__} are missing: {some(found.missing)}."
        report.add(
            "missing-tensors", message, "FSDP with torch_compile loses tensors. Or the config is another model's."
        )
    if found.wrong_shape:
        name, (actual, expected) = next(iter(found.wrong_shape.items()))
        message = (
            f"{len(found.wrong_shape)} shapes are wrong: {name} is {list(actual.shape)}, not {list(expected.shape)}."
        )
        if len(actual.shape) == 1 < len(expected.shape):
            report.add("flattened", message, _NOT_GATHERED)
        else:
            report.add("wrong-shape", message, "one rank's shards were saved, or the config is another model's.")
    if found.absent_but_optional:
        report.notes.append(f"Not in the file, and rarely needed: {some(found.absent_but_optional)}.")
    recorded = {folders.read_json(config).get(key) for key in ("dtype", "torch_dtype")} - {None} if config else set()
    if recorded and not recorded & {stored.spec.dtype for stored in tensors.values()}:
        report.notes.append(f"config.json says {some(recorded)}, but no tensor is. Pass a dtype to from_pretrained.")


def _check_manifest(folder: Path, report: Report, deep: bool) -> None:
    try:
        listed = manifest.read(folder)
    except SaveError as error:
        report.notes.append(f"The manifest was ignored: {error}")
        return
    written = (folder / manifest.MANIFEST).stat().st_mtime
    resaved = any(path.stat().st_mtime > written for path in folders.present(folder, (CONFIG, ADAPTER_CONFIG)))
    outdated = []
    for path, entry in listed.items():
        if not path.is_file() or manifest.outline(path) != {key: entry.get(key) for key in manifest.outline(path)}:
            outdated.append(path.name)
        elif deep and manifest.digest(path) != entry["crc32"]:
            # Another tool's save rewrites the config too; damage does not.
            if folders.is_weight_file(path) and not (resaved and path.stat().st_mtime > written):
                report.add(
                    "digest", f"{path.name} differs from what was saved.", "it was damaged on disk or in a copy."
                )
            else:
                outdated.append(path.name)
    if outdated:
        report.notes.append(f"hfsavefix.json is outdated: {some(outdated)} changed since, as by another tool's save.")


def _advise(folder: Path, report: Report) -> None:
    codes = {problem.code for problem in report.problems}
    if "bad-config" in codes:
        report.remedy = "Correct that file, then check again."
        return
    spoilt = codes & {"missing-tensors", "wrong-shape", "flattened", "non-finite", "digest"}
    failure = None
    for place in (folder, folder.parent) if not folder.exists() or "no-weights" in codes else (folder,):
        try:
            found = discovery.find(place, skip_own_files=bool(spoilt) or place != folder)
        except (SaveError, OSError) as error:
            failure = failure or str(error)
            continue
        source = found.homes[0]
        is_adapter = discovery.is_adapter(found)
        has_config = (ADAPTER_CONFIG if is_adapter else CONFIG) in side_files.collect(found.homes, is_adapter)
        target = folder.absolute().with_name(folder.absolute().name + "-recovered")
        report.command = f"hfsavefix recover {shlex.quote(str(source))} {shlex.quote(str(target))}"
        report.remedy = f"The weights are in {found.place} ({found.kind}). To recover them"
        if not has_config:
            report.command += " --base BASE"
            report.remedy += ", with BASE " + (
                f"a folder with its {ADAPTER_CONFIG}" if is_adapter else "the model you fine-tuned"
            )
        report.remedy += ":"
        return
    if failure and ("raw-checkpoint" in codes or "hfsavefix does not read" in failure):
        report.remedy = failure
    else:
        report.remedy = (
            "The complete weights are not here. If the run left a checkpoint, run `hfsavefix check` on that."
        )
