"""Selects the tensors that PEFT's own save would hold, from an adapter file or a live model's state dict."""

from __future__ import annotations

import importlib.util
from pathlib import Path

from hfsavefix.errors import SaveError
from hfsavefix.formats import folder as folders
from hfsavefix.formats.folder import ADAPTER_CONFIG, ADAPTER_ENTRIES, CONFIG
from hfsavefix.log import logger
from hfsavefix.model import names
from hfsavefix.model.tensors import Weight
from hfsavefix.offline import bases, check_adapter, discovery, trained
from hfsavefix.offline.discovery import Found
from hfsavefix.offline.report import Report
from hfsavefix.offline.side_files import Files
from hfsavefix.saving.plan.architecture import NotBuiltError

Weights = dict[str, Weight]
_PREFIX = "base_model.model."
_EMBEDDINGS = {"embed_tokens", "embed_in", "embed_out", "lm_head", "shared", "word_embeddings", "wte"}


def base_of(config: Path, given: Path | None, beside: Path) -> Path | None:
    """Returns a folder with the config of the adapter's base."""
    places = (given, beside if folders.model_entries(beside) else None, bases.named_by(folders.read_json(config)))
    return next((place for place in places if place and (place / CONFIG).is_file()), None)


def tensors_of(found: Found, files: Files, base: Path | None) -> Weights:
    """Returns the adapter's tensors, checked against its config. `base` is what the user gave."""
    config, clean = files[ADAPTER_CONFIG], names.without_wrappers(found.tensors)
    base = base_of(config, base, found.folder)
    for prefix in names.common_prefixes(clean):  # a user's wrapper around the PeftModel
        if prefix.endswith(f".{_PREFIX}") and not prefix.startswith(_PREFIX):
            clean = {name.removeprefix(prefix.removesuffix(_PREFIX)): weight for name, weight in clean.items()}
            break
    # transformers' own add_adapter() has no PeftModel around the model.
    tensors = {
        n if n.startswith(("base_model.", "prompt_", "prefix_task")) else _PREFIX + n: w for n, w in clean.items()
    }
    if adapters := names.adapters_in(tensors):
        for other in adapters[1:]:
            if not any(f"{other}/{entry}" in files for entry in ADAPTER_ENTRIES):
                raise SaveError(
                    f"{found.place} holds several adapters, and only {adapters[0]!r} can be recovered from it, not "
                    f"{other!r}. Resume from it, and save with hfsavefix."
                )
        unfrozen = trained.beside_the_adapter(found.place)
        of_the_base = {name: tensors[name] for name, live in zip(tensors, clean) if live in unfrozen}
        tensors = {**of_the_base, **_selected(tensors, adapters[0], config, base)}
    discovery.require_weights(tensors, found.place)
    report = Report(str(found.place))
    check_adapter.check(config, {name: weight.spec for name, weight in tensors.items()}, base, report)
    if not report.ok:
        raise SaveError(f"{report.problems[0]} Nothing was written.")
    for note in report.notes:
        logger.warning(note)
    return tensors


def _selected(tensors: Weights, adapter: str, config: Path, base: Path | None) -> Weights:
    try:
        if base is None or importlib.util.find_spec("peft") is None:
            raise NotBuiltError("that needs PEFT and the base's config.json, which --base can give")
        from hfsavefix.offline import adapters

        specs = {name: weight.spec for name, weight in tensors.items()}
        return {
            key: tensors[name] for key, name in adapters.saved_names(config, adapter, specs, base / CONFIG).items()
        }
    except NotBuiltError as reason:
        values = folders.read_json(config)
        if values.get("peft_type") != "LORA":
            raise SaveError(f"PEFT could not be asked which tensors are the adapter's: {reason}.") from reason
        logger.warning(
            f"PEFT could not be asked which tensors are the adapter's, so the embeddings are kept too: {reason}"
        )
        return _by_name(tensors, adapter, with_bias=values.get("bias", "none") != "none")


def _by_name(tensors: Weights, adapter: str, with_bias: bool) -> Weights:
    """Selects by name at least what PEFT would save. Without the base, nothing shows if the vocabulary grew."""

    def is_kept(name: str, parts: list[str]) -> bool:
        is_base = tensors[name].spec.numel and not {"original_module", "modules_to_save"} & set(parts)
        is_embedding = _EMBEDDINGS & set(parts) and not any(part.startswith("lora_") for part in parts)
        return adapter in parts or bool(is_base and (is_embedding or (with_bias and parts[-1] == "bias")))

    return {names.without_adapter(name, adapter): w for name, w in tensors.items() if is_kept(name, name.split("."))}
