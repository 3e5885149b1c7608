"""`recover --merge-lora`: an adapter's files and its base's, listed as the live model would be, and then merged."""

from __future__ import annotations

import dataclasses
import inspect
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
from torch import nn

from hfsavefix.backends import whole
from hfsavefix.errors import SaveError, some
from hfsavefix.formats import folder as folders
from hfsavefix.formats.folder import CONFIG
from hfsavefix.formats.tensors import Spec
from hfsavefix.model import inventory as inventories
from hfsavefix.model.inventory import Inventory
from hfsavefix.model.tensors import Taken, Tensors, Weight
from hfsavefix.offline import adapters, quantized_base, recover_model
from hfsavefix.saving.plan import architecture, base_settings, dequantizing, layout, merging, untying
from hfsavefix.saving.plan.base_settings import Settings
from hfsavefix.saving.plan.layout import Step

Weights = dict[str, Weight]
_LOADS_AS_FLOAT32 = "autocast_adapter_dtype" in inspect.signature(peft.PeftModel.from_pretrained).parameters


def inventory(
    adapter: Weights, config: Path, base: Path, record: Settings, dtype: str | None, scratch: Path
) -> Inventory:
    """Lists the merged model's tensors. `record` is what the adapter's manifest says of the base."""
    entry = next(iter(folders.model_entries(base)), None)
    if entry is None or not (base / CONFIG).is_file():
        raise SaveError(f"{base} holds no model to merge the adapter into. Pass --base with the one you fine-tuned.")
    values = folders.read_json(base / CONFIG)
    is_packed, groups = quantized_base.is_packed(values, base), quantized_base.groups_in(record)
    used_as = next((rounding.used_as for rounding, _ in groups), dequantizing.dtype_in(values))
    if (start := str(folders.read_json(config).get("init_lora_weights"))).lower().startswith(merging.CHANGE_THE_BASE):
        raise SaveError(
            f"{config} has init_lora_weights={start!r}, which changed the base before training. Merge the live model "
            "with hfsavefix.save(..., merge_lora=True), or convert the adapter to plain LoRA with PEFT."
        )
    stored = whole.read_checkpoint(entry)
    try:
        plain, adapted = _attached(adapter, config, values, record["changes"].get(CONFIG, {}), scratch)
        merging.require_mergeable(adapted)
        plain, state = layout.as_loaded_from(stored, plain), architecture.state_of(plain)
        steps = layout.of(plain, {name: name for name in state}, {n: Spec.of(t) for n, t in state.items()}, scratch)
    except architecture.NotBuiltError as reason:
        raise SaveError(
            f"the adapter cannot be merged into {base}: {reason}. Use PEFT's merge_and_unload()."
        ) from reason

    if is_packed:
        stored = quantized_base.unpacked(stored, plain, used_as, dtype or used_as)
    find = architecture.finder(plain, stored)
    saved = {name: stored[found] for name in (*state, *layout.specs_of(steps)) if (found := find(name))}
    in_memory = layout.in_memory_names(steps, saved, {name: Spec.of(tensor) for name, tensor in state.items()})
    rounded = {} if is_packed else quantized_base.rounded(in_memory, plain, groups, dtype)
    result = merging.merged(_listed(adapted, in_memory | rounded, _as_loaded(adapted, adapter)), base)
    never_saved = getattr(plain, "_keys_to_ignore_on_save", None) or ()
    needed = [each for name in result.stand_ins if name not in never_saved for each in _inputs(result, name)]
    if missing := [name for name in needed if not (result.weights[name].cut or result.weights[name].gather)]:
        names = some({name.rpartition(":")[2] for name in missing})
        raise SaveError(
            f"{base} has no tensor of the right shape for {names}. Pass --base with the model you fine-tuned."
        )
    if is_packed or groups:
        result = dataclasses.replace(result, dtype=used_as)
    return _without_round_trips(result, steps, saved, in_memory)


def _attached(adapter: Weights, config: Path, values: Settings, changes: Settings, scratch: Path) -> tuple[Any, Any]:
    if changes.get("model_type", values.get("model_type")) == values.get("model_type"):  # or a part of it was loaded
        values = base_settings.changed(values, changes)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        Path(folder, CONFIG).write_bytes(folders.json_bytes(values))
        specs = {name: weight.spec for name, weight in adapter.items()}
        return adapters.attached_to_base(config, specs, Path(folder, CONFIG), changes)


def _inputs(result: Inventory, name: str) -> tuple[str, ...]:
    computed = result.computed.get(result.weights[name])
    return computed.inputs if computed else (name,)


def _as_loaded(adapted: Any, adapter: Weights) -> Weights:
    """Returns the adapter under the model's names. PEFT may rearrange LoRA for fused experts, and renames the rest."""
    is_fused = bool(getattr(adapted.peft_config["default"], "target_parameters", None))
    given = {
        name: weight.read() if is_fused and ".lora_" in name else torch.empty(weight.spec.shape, device="meta")
        for name, weight in adapter.items()
    }
    in_files, loaded = {id(given[name]): weight for name, weight in adapter.items()}, {}

    def note(state: Tensors, **_: object) -> object:
        loaded.update(state)
        return nn.modules.module._IncompatibleKeys([], [])

    vars(adapted)["load_state_dict"] = note
    peft.set_peft_model_state_dict(adapted, dict(given))
    return {n: in_files.get(id(t)) or Weight(Spec.of(t), gather=partial(_itself, t)) for n, t in loaded.items()}


def _itself(tensor: torch.Tensor, _: bool) -> torch.Tensor:
    return tensor


def _listed(adapted: nn.Module, base: Weights, adapter: Weights) -> Inventory:
    state, taken = architecture.state_of(adapted), Taken()
    for aliases in (part for tie in architecture.aliases(state) for part in _as_the_loader_ties(tie, base)):
        own = [adapter[name] for name in aliases if name in adapter]
        inherited = [base[plain] for name in aliases if (plain := adapters.name_in_base(name)) in base]
        spec = Spec.of(state[aliases[0]])
        weight = next((each for each in own + inherited if each.spec.shape == spec.shape), Weight(spec))
        if ".lora_" in aliases[0] and own and _LOADS_AS_FLOAT32:
            weight = dataclasses.replace(weight, spec=Spec(spec.shape, "float32"))
        for path, _, attribute in (name.rpartition(".") for name in aliases):
            taken.weights[id(adapted.get_submodule(path)), attribute] = weight
    return inventories.take(adapted, taken)


def _as_the_loader_ties(names: list[str], base: Weights) -> list[list[str]]:
    """Splits a tie where the files hold different values, as for FLAN-T5's head on transformers 5."""
    stored = {name: base[plain] for name in names if (plain := adapters.name_in_base(name)) in base}
    first = next(iter(stored.values()), None)
    apart = [name for name, weight in stored.items() if first and not recover_model.are_same(first, weight)]
    if apart and not untying.LOADER_KEEPS_DIFFERENCES:
        tied = some(map(adapters.name_in_base, stored))
        raise SaveError(f"the base's config ties {tied}, but their values differ. Use PEFT's merge_and_unload().")
    return [[name for name in names if name not in apart], *([name] for name in apart)]


def _without_round_trips(result: Inventory, steps: list[Step], saved: Weights, in_memory: Weights) -> Inventory:
    """Copies, as they are, the tensors that would be fused only to be split again."""
    kept = {name for name, weight in in_memory.items() if weight.gather and result.weights.get(name) is weight}
    untouched = [step for step in steps if step.convert and kept.issuperset(step.inputs)]
    fused = {name for step in untouched for name in step.inputs}
    copied = {name: saved[name] for step in untouched for name in step.outputs}
    state = [name for name in result.state or () if name not in fused]
    as_named = [*result.as_named, *copied]
    return dataclasses.replace(result, weights={**result.weights, **copied}, state=state, as_named=as_named)
