"""A checkpoint's weights under the live model's names. Only headers are read."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from hfsavefix.backends import dtensor, whole, zero_files
from hfsavefix.checkpoints import interruptions, prompt_encoders, saved_names, sharding
from hfsavefix.checkpoints.sharding import Format
from hfsavefix.formats import folder as folders
from hfsavefix.formats import torch_zip
from hfsavefix.formats.tensors import Stored
from hfsavefix.model import names as tensor_names
from hfsavefix.model import tensors, wrappers
from hfsavefix.model.inventory import Inventory
from hfsavefix.model.tensors import Weight
from hfsavefix.saving.plan import layout

Weights = dict[str, Weight]


def read(checkpoint: Path, form: Format, live: Inventory) -> dict[Weight, Weight]:
    """Returns the best copy of each live weight: ZeRO's has full precision, and FSDP's may be the only one."""
    found: dict[Weight, Weight] = {}
    for source in _best_first(checkpoint, form, live):
        for name in source.keys() & live.weights.keys():
            if source[name].spec.numel or not live.weights[name].spec.numel:  # else it is ZeRO-3's placeholder
                found.setdefault(live.weights[name], source[name])
        if len(found) == len(live.first_names):
            break
    return found


def extra_state(checkpoint: Path, form: Format, live: Inventory, names: Collection[str]) -> Weights:
    """Reads what modules have returned from `get_extra_state`, where that is a tensor."""
    sources = list(_best_first(checkpoint, form, live)) if names else []
    return {name: source[name] for source in reversed(sources) for name in source.keys() & set(names)}


def _best_first(checkpoint: Path, form: Format, live: Inventory) -> Iterator[Weights]:
    if form in sharding.ZERO:
        yield tensor_names.without_wrappers(
            zero_files.read_checkpoint(zero_files.folder_in(checkpoint)), live.weights.keys()
        )
    if wrappers.has_adapter(live.twin):
        # Older releases of accelerate write one rank's shards of an adapter, so PEFT's files come first.
        for adapter, stored in saved_names.adapters_in(checkpoint, live.twin).items():
            yield _of_an_adapter({name: tensors.in_file(each) for name, each in stored.items()}, adapter, live)
            yield _of_prompts(checkpoint, stored, adapter, live)
    if form in sharding.FSDP and any(checkpoint.glob(form.value)):
        own = _of_fsdp(checkpoint, form)
        is_peft = wrappers.is_a(live.twin, "peft", "PeftModel")
        yield _of_an_adapter(own, live.twin.active_adapter, live) if is_peft else {}  # type: ignore[union-attr, arg-type]
        yield tensor_names.without_wrappers(own, live.weights.keys())
    for entry in folders.present(checkpoint, folders.MODEL_ENTRIES)[:1]:
        yield _of_the_model(whole.read_checkpoint(entry), live)


def _of_fsdp(checkpoint: Path, form: Format) -> Weights:
    if form is Format.FSDP_SHARDED:
        return dtensor.read_checkpoint(checkpoint / "pytorch_model_fsdp_0")
    content = torch_zip.read(checkpoint / form.value)
    return {name: tensors.in_file(value) for name, value in content.items() if isinstance(value, Stored)}


def _of_an_adapter(stored: Mapping[str, Weight], adapter: str, live: Inventory) -> Weights:
    if not wrappers.is_a(live.twin, "peft", "PeftModel"):
        stored = {name.removeprefix(saved_names.PEFT_PREFIX): weight for name, weight in stored.items()}
    return saved_names.under_live_names(stored, live, adapter)


def _of_prompts(checkpoint: Path, stored: Mapping[str, Stored], adapter: str, live: Inventory) -> Weights:
    """PEFT saves a prompt encoder's output. That is its weight only if it has no other layer."""
    if adapter in prompt_encoders.of(live.twin):
        file = checkpoint / prompt_encoders.FILE
        return whole.read_checkpoint(file) if file.is_file() and not interruptions.is_overwritten(checkpoint) else {}
    prompts = stored.get("prompt_embeddings")
    return {f"prompt_encoder.{adapter}.embedding.weight": tensors.in_file(prompts)} if prompts else {}


def _of_the_model(stored: Weights, live: Inventory) -> Weights:
    state = {name: live.weights[name].spec for name in live.state or live.weights}
    steps = saved_names.conversions(live, state)
    clean = tensor_names.without_wrappers(stored, state.keys() | layout.specs_of(steps).keys())
    return {**clean, **layout.in_memory_names(steps, clean, state)}
