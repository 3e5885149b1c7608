"""`recover`: from a checkpoint or a badly saved folder to one that `from_pretrained` loads."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

from torch import nn

from hfsavefix.errors import SaveError, describe, some
from hfsavefix.formats import base_model, foreign
from hfsavefix.formats import folder as folders
from hfsavefix.formats.folder import ADAPTER_CONFIG, CONFIG
from hfsavefix.log import logger
from hfsavefix.model.stand_ins import probe
from hfsavefix.model.tensors import Tensors
from hfsavefix.offline import (
    bases,
    check_side_files,
    choosing,
    copying,
    discovery,
    only_in_base,
    records,
    recover_adapter,
    recover_model,
    side_files,
)
from hfsavefix.offline.discovery import Found
from hfsavefix.offline.quiet import quiet
from hfsavefix.offline.report import Report
from hfsavefix.offline.side_files import Files
from hfsavefix.options import Options
from hfsavefix.saving import engine
from hfsavefix.saving.plan import base_settings
from hfsavefix.saving.request import SaveRequest, into_a_path


def recover(
    source: Path,
    target: Path,
    base: str | os.PathLike[str] | None,
    options: Options,
    overwrite: bool,
    best: bool,
    fetch: choosing.Fetch | None = None,
) -> Path:
    try:
        with quiet():
            source, base_folder = bases.snapshot(source).absolute(), _base_folder(base)
            found = choosing.find(choosing.best_checkpoint(source) if best else source, base_folder, fetch=fetch)
            for reason in found.passed_over:
                logger.warning(f"skipped: {reason}")
            logger.info(f"recovering from {found.place} ({found.kind})")
            files, is_adapter = files_of(found, base_folder, target)
            _require_free_target(source, found, files, target, overwrite)
            _require_undamaged(found, files)
            if options.merge_lora:
                _require_the_active_adapter(source, found)
                engine.save(_merging_request(found, files, base, target.absolute(), options))
            else:
                engine.save(_request(found, files, is_adapter, base, base_folder, target.absolute(), options))
    except OSError as error:
        raise SaveError(f"Could not recover {source} to {target} ({describe(error)}).") from error
    return found.place


def _base_folder(base: str | os.PathLike[str] | None) -> Path | None:
    try:
        return bases.folder(base) if base else None
    except SaveError as error:
        logger.warning(str(error))  # the source may need nothing from it
        return None


def files_of(found: Found, base: Path | None, target: Path) -> tuple[Files, bool]:
    """Returns the files that go with the weights, and whether those are an adapter's."""
    files = {name: path for name, path in found.own_files().items() if not _is_earlier_result(path, target, found)}
    is_adapter = discovery.is_adapter(found, files)
    config = ADAPTER_CONFIG if is_adapter else CONFIG
    if not is_adapter:
        files.pop(ADAPTER_CONFIG, None)
    elif beside := [entry for entry in folders.model_entries(found.folder) if entry != found.place]:
        files.pop(CONFIG, None)  # with it, transformers would look for the base's weights in the result
        logger.warning(f"skipped: {beside[0]}, which the adapter may need as its base")
    entries = folders.other_entries(found.folder) + ([] if is_adapter else folders.model_entries(found.folder))
    if others := [entry.name for entry in entries if entry != found.place]:
        logger.warning(f"skipped: {some(others)}")
    files = side_files.completed(files, [*found.homes[1:], *filter(None, [base])], config)
    if config not in files:
        remedy = "a folder that holds it" if is_adapter else "the model you fine-tuned"
        raise SaveError(f"{found.folder} has no {config}, and no base supplied one. Pass --base with {remedy}.")
    return files, is_adapter


def _is_earlier_result(path: Path, target: Path, found: Found) -> bool:
    target = target.absolute()
    return found.folder in target.parents and target in path.parents


def _require_free_target(source: Path, found: Found, files: Files, target: Path, overwrite: bool) -> None:
    if target.resolve() in {path.resolve() for path in (source, found.place, found.folder)}:
        raise SaveError(f"{target} is the source, which is never changed. Choose another folder.")
    if not overwrite:
        require_no_weights(target, files)


def require_no_weights(target: Path, files: Files) -> None:
    if not target.is_dir():
        return
    held = [path.name for path in target.iterdir() if folders.is_any_weight_file(path)]
    held += [source.place.name for source in discovery.sources_in(target)]
    held += [name for name, path in files.items() if path.suffix in foreign.SUFFIXES and (target / name).exists()]
    if held or discovery.unknown_in(target):
        raise SaveError(
            f"{target} already holds weights{f' ({some(set(held), 2)})' if held else ''}. Pass --overwrite to write "
            "the model there, or choose another folder."
        )


def _require_undamaged(found: Found, files: Files) -> None:
    listed = records.listed(found.stage or found.folder)
    own = {name: path for name, path in files.items() if found.folder in path.parents}
    for name, path in (own | {path.name: path for path in found.weight_files}).items():
        if name in listed and records.state_of(path, listed[name], deep=True) is records.FileState.DAMAGED:
            raise SaveError(
                f"{path} differs from what was saved. Copy it again, or recover a checkpoint. If another tool has "
                "saved there since, delete hfsavefix.json."
            )
    report = Report(str(found.folder))
    check_side_files.check(files, report)
    if not report.ok:
        raise SaveError(
            f"{report.problems[0].message} Nothing was written. Fix that, or pass --base, which supplies a config, "
            "a tokenizer and remote code where the source has none."
        )


def _request(
    found: Found,
    files: Files,
    is_adapter: bool,
    base: str | os.PathLike[str] | None,
    base_folder: Path | None,
    target: Path,
    options: Options,
) -> SaveRequest:
    config_file = files[ADAPTER_CONFIG if is_adapter else CONFIG]
    config = folders.read_json(config_file)

    def write(folder: Path, model: nn.Module | None, state: Tensors | None) -> None:
        probe.save_weights(folder, model, state)
        copying.copy(files, folder)
        if config != folders.read_json(config_file):
            (folder / config_file.name).write_bytes(folders.json_bytes(config))

    if is_adapter:
        inventory = recover_model.as_named(recover_adapter.tensors_of(found, files, base_folder))
        options = options._replace(max_shard_bytes=sys.maxsize)
        record, file_name = records.base_of_adapter(found.stage, found.folder), folders.ADAPTER_ENTRIES[0]
        return SaveRequest(inventory, target, options, into_a_path(write), base_record=record, file_name=file_name)
    discovery.require_weights(found.tensors, found.place)
    is_borrowed = config_file.parent not in (found.folder, found.place, found.stage)
    try:
        inventory = recover_model.inventory(found.tensors, config, is_borrowed, _scratch(target))
    except recover_model.MisfitError as error:
        raise SaveError(
            f"Compared with {config_file}, {found.place} {error}. Nothing was written. If that is the wrong config, "
            f"put the right one in {found.folder}."
        ) from error
    if base and base_folder:
        inventory = only_in_base.added(inventory, base, base_folder)
    return SaveRequest(inventory, target, options, into_a_path(write))


def _require_the_active_adapter(source: Path, found: Found) -> None:
    active = (records.base_of_adapter(found.stage, found.folder) or {}).get("active")
    if isinstance(active, list) and active not in ([], ["default"]) and source.is_dir():
        raise SaveError(
            f"{found.folder} holds several adapters, and was saved with {some(map(str, active))} active. Name the "
            f"subfolder of the one to merge, or {found.place.name} for the default one. To merge several, use "
            "hfsavefix.save(..., merge_lora=True) on the live model."
        )


def _merging_request(
    found: Found, files: Files, base: str | os.PathLike[str] | None, target: Path, options: Options
) -> SaveRequest:
    from hfsavefix.offline import recover_merged

    if ADAPTER_CONFIG not in files:
        raise SaveError(f"{found.place} holds no adapter to merge. Leave out --merge-lora.")
    config = folders.read_json(files[ADAPTER_CONFIG])
    name, revision = (base, None) if base else (config.get("base_model_name_or_path"), config.get("revision"))
    if not name or not isinstance(name, (str, os.PathLike)):
        raise SaveError(f"{files[ADAPTER_CONFIG]} names no base. Pass --base with the model you fine-tuned.")
    place = bases.with_weights(name, revision)
    if place.resolve() == target.resolve():
        raise SaveError(f"{target} is the base, which is never changed. Choose another folder.")
    adapter = recover_adapter.tensors_of(found, files, place)
    record = records.base_of_adapter(found.stage, found.folder) or {"changes": {}}
    changes = record["changes"]
    inventory = recover_merged.inventory(
        adapter, files[ADAPTER_CONFIG], place, record, options.dtype, _scratch(target)
    )
    if record.get("fingerprint") not in (None, base_model.fingerprint(place)):
        problem = f"{place} holds other weights than the base that this adapter was trained on"
        if not base:
            raise SaveError(f"{problem}. Pass --base with that model, or with this folder to merge into it anyway.")
        logger.warning(f"{problem}. Merging into it anyway, as --base asks")
    # Some subfolders hold other adapters, and the model card speaks of this one.
    own = {n: p for n, p in files.items() if "/" not in n or not (p.parent / ADAPTER_CONFIG).exists()}
    own = side_files.completed(
        {n: p for n, p in own.items() if n not in (ADAPTER_CONFIG, CONFIG, "README.md")}, [place], CONFIG
    )

    def write(folder: Path, model: Any, state: Tensors | None) -> None:
        copying.copy(own, folder)
        if folders.read_json(place / CONFIG).get("model_type") != model.config.model_type:  # it is a part of the base
            model.config.to_json_file(folder / CONFIG)
        probe.save_weights(folder, model, state)
        base_settings.write_generation_config(folder, changes.get(base_settings.GENERATION_CONFIG, {}))

    return SaveRequest(inventory, target, options, into_a_path(write))


def _scratch(target: Path) -> Path:
    return next(place for place in (target, *target.parents) if place.is_dir())  # TMPDIR may be unusable
