"""The model that a config describes, built on the meta device, and how a set of tensors compares with it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

from hfsavefix.errors import SaveError, describe
from hfsavefix.formats.tensors import Spec
from hfsavefix.model.tensors import Tensors
from hfsavefix.plan import layout

# Names from before a rename, which from_pretrained still accepts.
_LEGACY = {
    "gamma": "weight",
    "beta": "bias",
    "weight_g": "parametrizations.weight.original0",
    "weight_v": "parametrizations.weight.original1",
}
# Many published models lack these, and work.
_OPTIONAL = re.compile(r"(^|\.)(pooler\.|masked_spec_embed$)")


class NotBuiltError(Exception):
    """Says why the architecture cannot be built here."""


class BadConfigError(SaveError):
    """`from_pretrained` would fail on this config too."""


def build(values: dict[str, Any]) -> transformers.PreTrainedModel:
    """Only from classes that transformers itself exports: a model's remote code is never run."""
    names = values.get("architectures")
    name = str(names[0]).removeprefix("FSDP") if isinstance(names, list) and names else None
    if values.get("auto_map"):
        raise NotBuiltError("the model has remote code, which is never run")
    if values.get("quantization_config"):
        raise NotBuiltError("the model is quantized")
    if name is None:
        raise NotBuiltError("config.json names no architecture")
    try:
        with torch.device("meta"):
            model_class: Any = getattr(transformers, name, None)
            if transformers.PreTrainedModel not in getattr(model_class, "__mro__", ()):
                raise NotBuiltError(f"transformers {transformers.__version__} has no {name}")
            if values.get("model_type") not in (
                *transformers.CONFIG_MAPPING.keys(),
                model_class.config_class.model_type,
            ):
                raise ValueError(f"there is no model_type {values.get('model_type')!r}")
            model = model_class(model_class.config_class.from_dict(_inert(values)))
            model.tie_weights()
    except NotBuiltError:
        raise
    except Exception as error:
        problem = f"{name} could not be built ({' '.join(describe(error).split())[:200]})"
        if isinstance(error, (ImportError, OSError, RuntimeError)):  # a missing package, or the meta device
            raise NotBuiltError(problem) from error
        raise BadConfigError(f"config.json is refused: {problem}. Correct the file.") from error
    return model


def _inert(values: dict[str, Any]) -> dict[str, Any]:
    """Without the settings that make a constructor download a backbone or a kernel."""
    result: dict[str, Any] = {}
    for key, value in values.items():
        if key == "use_pretrained_backbone":
            result[key] = False
        elif "_implementation" not in key and key != "trust_remote_code":
            result[key] = _inert(value) if isinstance(value, dict) else value
    return result


def state_of(model: torch.nn.Module) -> Tensors:
    return {name: value for name, value in model.state_dict(keep_vars=True).items() if torch.is_tensor(value)}


def aliases(state: Tensors) -> list[list[str]]:
    """The names of each tensor: more than one where it is tied."""
    names: dict[int, list[str]] = {}
    for name, tensor in state.items():
        names.setdefault(id(tensor), []).append(name)
    return list(names.values())


@dataclass
class Comparison:
    missing: list[str] = field(default_factory=list)
    absent_but_optional: list[str] = field(default_factory=list)
    wrong_shape: dict[str, tuple[Spec, Spec]] = field(default_factory=dict)  # found, expected


def compare(model: transformers.PreTrainedModel, specs: Mapping[str, Spec]) -> Comparison:
    """Accepts what `from_pretrained` accepts: saved or in-memory names, either name of a tie, a base-model prefix."""
    state = state_of(model)
    prefix = f"{model.base_model_prefix}."

    def plain(name: str) -> str:
        path, dot, leaf = name.removeprefix(prefix).rpartition(".")
        return path + dot + _LEGACY.get(leaf, leaf)

    by_plain_name = {plain(name): name for name in specs}

    def find(name: str) -> str | None:
        return name if name in specs else by_plain_name.get(plain(name))

    def wrong_shapes(form: Mapping[str, Spec]) -> dict[str, tuple[Spec, Spec]]:
        pairs = {name: (specs[find(name) or name], expected) for name, expected in form.items()}
        return {name: (found, expected) for name, (found, expected) in pairs.items() if found.shape != expected.shape}

    ignored = [
        pattern
        for module in model.modules()
        for pattern in getattr(module, "_keys_to_ignore_on_load_missing", None) or ()
    ]
    # Planned as if untied, to learn the saved name of every alias.
    try:
        steps = layout.of(model, {name: name for name in state}, {n: Spec.of(t) for n, t in state.items()})
    except layout.UnplannableError as error:
        raise NotBuiltError(str(error)) from error
    saved_as = {name: step.outputs for step in steps for name in step.inputs}
    result = Comparison()
    for names in aliases(state):
        tensor = state[names[0]]
        forms = [saved_as[name] for name in names if name in saved_as]
        if not forms:  # upstream never saves it
            continue
        forms += [{name: Spec.of(tensor)} for name in names]
        mismatches = [wrong_shapes(form) for form in forms if all(find(name) for name in form)]
        if mismatches:
            result.wrong_shape.update(mismatches[0] if all(mismatches) else {})
        elif not any(re.search(pattern, names[0]) for pattern in ignored):
            is_learnt = isinstance(tensor, torch.nn.Parameter) or "running_" in names[0]
            absent = [name for name in forms[0] if not find(name)]
            (result.missing if is_learnt and not _OPTIONAL.search(names[0]) else result.absent_but_optional).extend(
                absent
            )
    return result
