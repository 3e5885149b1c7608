"""Checks the tensors behind one entry point, and compares them with the config beside it."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from hfsavefix.backends import whole
from hfsavefix.errors import SaveError, UnknownFormatError, describe, some
from hfsavefix.formats import folder as folders
from hfsavefix.formats import limits, safetensors
from hfsavefix.formats.folder import ADAPTER_CONFIG, ADAPTER_ENTRIES, CONFIG
from hfsavefix.formats.tensors import Spec, Stored
from hfsavefix.model import names
from hfsavefix.offline import check_adapter, discovery, records, rivals, side_files
from hfsavefix.offline.check_side_files import EDITED, TRUNCATED
from hfsavefix.offline.report import Report
from hfsavefix.storage import verify

_NOT_GATHERED = "a sharded model was written without gathering it, as by _save(state_dict=model.state_dict())."
_ARCHITECTURE = "the comparison of names and shapes with the architecture"
_STARTS_AS_ZERO = re.compile(r"\.lora_(B(\.\w+)?\.weight|embedding_A(\.\w+)?)$")
_TRANSFORMERS_NAMES = re.compile(r"(^|\.)(embed_tokens|embed_in|embeddings|embedder|wte|shared|lm_head)\.")


def check(entry: Path, base: Path | None, deep: bool, report: Report) -> None:
    try:
        tensors = folders.read_weights(entry)
    except UnknownFormatError as error:
        return report.skip("all tensor checks", error)
    except SaveError as error:
        return report.add_error(error, "damaged-file", TRUNCATED + " An index may also be left from an earlier save.")
    report.tensors += len(tensors)
    is_adapter, shapes = entry.name in ADAPTER_ENTRIES, {name: stored.spec.shape for name, stored in tensors.items()}
    if folders.is_index(entry) and not isinstance(folders.read_json(entry).get("metadata"), dict):
        message = f'{entry} has no "metadata" object, without which from_pretrained raises.'
        report.add("damaged-file", message, "another tool wrote the index.")
    config = _config_of(entry, tensors, report)
    if not tensors:
        cause = "ZeRO-3 without the gather flag, or a PEFT model that was wrapped before Trainer saw it."
        report.add("empty-adapter" if is_adapter else "no-weights", f"{entry} holds no tensors.", cause)
    elif (empty := verify.placeholders(shapes)) and not records.describes(entry.parent, {entry}, deep=False):
        report.add("placeholders", f"{len(empty)} tensors have shape [0], such as {some(empty, 2)}.", _NOT_GATHERED)
    elif flat := discovery.flattened(tensors) or [n for n in tensors if ".lora_A." in n and len(shapes[n]) == 1]:
        report.add("flattened", f"The tensors are one rank's flat shards, such as {some(flat, 1)}.", _NOT_GATHERED)
    else:
        specs = {name: stored.spec for name, stored in tensors.items()}
        clean = names.without_wrappers(specs)
        if config and is_adapter:
            check_adapter.check_tensors(config, clean, base, report)
        elif config:
            clean = _compare(specs, config, entry, report) or clean
        if prefixed := specs.keys() - clean.keys():
            message = f"{len(prefixed)} tensors will not load: they have a wrapper's prefix, as in {min(prefixed)}."
            cause = "the model was wrapped by DDP, torch.compile, FSDP or a module of your own when it was saved."
            report.add("wrapper-prefix", message, cause)
    if deep and report.has("the search for NaN and infinity", "torch"):
        non_finite = [name for name, stored in tensors.items() if not verify.is_finite(stored.read())]
        if non_finite:
            cause = "training diverged or overflowed."
            report.add("non-finite", f"NaN or infinite values in {some(non_finite)}.", cause)
        _note_untrained(entry, tensors, report)


def _note_untrained(entry: Path, tensors: dict[str, Stored], report: Report) -> None:
    halves = [stored for name, stored in tensors.items() if _STARTS_AS_ZERO.search(name)]
    if halves and not any(stored.read().float().any() for stored in halves):
        report.notes.append(
            f"Every lora_B in {entry} is zero, as before training, so its LoRA layers change nothing. It was saved "
            "before the first step, or no gradient reached it."
        )


def _config_of(entry: Path, tensors: dict[str, Stored], report: Report) -> Path | None:
    config = entry.with_name(ADAPTER_CONFIG if entry.name in ADAPTER_ENTRIES else CONFIG)
    if config.is_file():
        try:
            limits.require_counts(folders.read_json(config), config)
        except SaveError as error:
            report.add_error(error, "bad-config", EDITED)
            return None
        return config
    if config.name == CONFIG and _is_a_plain_module(entry, tensors):
        reason = "there is no config.json, as for a plain nn.Module, which loads with load_state_dict"
        report.skip(_ARCHITECTURE, f"{reason}. For a transformers model, `recover --base` adds the config")
    else:
        report.add("no-config", f"{config} is missing.", "the model was wrapped, so only its state dict was saved.")
    return None


def _is_a_plain_module(entry: Path, tensors: dict[str, Stored]) -> bool:
    """Returns whether this is a plain `nn.Module`, which Trainer saves without a config, and not a lost config."""
    listed, is_wrapped = records.listed(entry.parent), names.without_wrappers(tensors).keys() != tensors.keys()
    if is_wrapped or CONFIG in listed or entry.with_name("generation_config.json").exists():
        return False
    is_saved_so = bool(listed) or entry.with_name(side_files.ARGUMENTS).exists()
    return is_saved_so or entry.name.startswith("pytorch_lora") or not any(map(_TRANSFORMERS_NAMES.search, tensors))


def _compare(specs: dict[str, Spec], config: Path, entry: Path, report: Report) -> dict[str, Spec] | None:
    """Compares the tensors with the architecture. Returns them without wrappers' prefixes, if it could be built."""
    values = folders.read_json(config)
    if "_class_name" in values and "architectures" not in values:
        report.skip(_ARCHITECTURE, "hfsavefix does not build diffusers' models")
        return None
    if not report.has(_ARCHITECTURE, "torch", "transformers"):
        return None
    from hfsavefix.offline.quiet import quiet
    from hfsavefix.saving.plan import architecture

    try:
        with quiet():
            model = architecture.build(values)
            clean = names.without_wrappers(specs, model.state_dict())
            prefix, found = architecture.reading(model, clean)
    except (architecture.BadConfigError, limits.TooLargeError) as error:
        cause = "it was edited by hand, or written by a newer transformers."
        report.add_error(type(error)(f"In {config.parent}, {error}"), "bad-config", cause)
        return None
    except architecture.NotBuiltError as reason:
        report.skip(_ARCHITECTURE, reason)
        return None
    except OSError as error:
        report.skip(_ARCHITECTURE, f"it needs a temporary folder, so set TMPDIR ({describe(error)})")
        return None
    name = type(model).__name__
    if found.missing:
        message = f"{len(found.missing)} tensors of {name} are missing from {entry}: {some(found.missing)}."
        cause = "FSDP with torch_compile loses tensors. Or the config is another model's."
        report.add("missing-tensors", message, cause)
    if found.wrong_shape:
        key, (actual, expected) = next(iter(found.wrong_shape.items()))
        message = (
            f"{len(found.wrong_shape)} shapes are wrong: {key} is {list(actual.shape)}, not {list(expected.shape)}."
        )
        if len(actual.shape) == 1 < len(expected.shape):
            report.add("flattened", message, _NOT_GATHERED)
        else:
            report.add("wrong-shape", message, "one rank's shards were saved, or the config is another model's.")
    if found.surplus:
        message = f"{name} has fewer layers or experts than {entry}, and would drop {some(found.surplus, 2)}."
        report.add("extra-tensors", message, "the config is another model's.")
    elif found.unused and found.fits:
        report.notes.append(f"{name} does not use {some(found.unused)}.")
    if found.fits and not prefix:
        _check_ties(model, entry, report)
    if found.absent_but_optional:
        report.notes.append(f"Not in the file, and rarely needed: {some(found.absent_but_optional)}.")
    if values["architectures"][0] != name:
        report.notes.append(
            f"config.json names {values['architectures'][0]}, which servers do not know. `recover` fixes it."
        )
    recorded = {str(values[key]) for key in ("dtype", "torch_dtype") if values.get(key)}
    if recorded and not recorded & {spec.dtype for spec in specs.values()} and entry.name in folders.MODEL_ENTRIES:
        report.notes.append(f"config.json says {some(recorded)}, but no tensor is. Pass a dtype to from_pretrained.")
    files = sorted(set(folders.weight_map(entry).values())) if folders.is_index(entry) else [entry]
    for file in files:
        if file.suffix == ".safetensors" and not architecture.accepts(safetensors.metadata(file)):
            message = f'{file} is missing the metadata {{"format": "pt"}}, without which this transformers raises.'
            report.add("damaged-file", message, "another tool wrote the file.")
    return {key.removeprefix(prefix): spec for key, spec in clean.items()}


def _check_ties(model: Any, entry: Path, report: Report) -> None:
    from hfsavefix.saving.plan import ties

    weights = whole.read_checkpoint(entry)
    if empty := ties.left_empty(model, weights):
        message = (
            f"This transformers would not fill {some(empty)}: {entry} has the values only as "
            f"{some(set(empty.values()))}, and the loader does not make that tie."
        )
        report.add("broken-tie", message, "the writer kept one name of a shared tensor, and this loader needs others.")
    for first, *others in ties.overwritten(model, weights):
        for other in others:
            if not rivals.is_equal(weights[first], weights[other]):
                message = (
                    f"{first} and {other} differ in {entry}, but {CONFIG} ties them, so this transformers keeps only "
                    "one. If both were trained, set tie_word_embeddings to false."
                )
                report.add("bad-config", message, "training untied them, or transformers 5 wrote the config.")
