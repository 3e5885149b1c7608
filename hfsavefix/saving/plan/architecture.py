"""The model that a config describes, built on the meta device, and how a set of tensors compares with it."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import re
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.modules import module as hooks

from hfsavefix.errors import SaveError, describe, some
from hfsavefix.formats import folder as folders
from hfsavefix.formats import limits
from hfsavefix.formats.tensors import Spec
from hfsavefix.model.names import common_prefixes
from hfsavefix.model.stand_ins import probe
from hfsavefix.model.tensors import Shape, Tensors
from hfsavefix.saving.plan import layout

# Names from before a rename, which from_pretrained still accepts.
_LEGACY = {
    "gamma": "weight",
    "beta": "bias",
    "weight_g": "parametrizations.weight.original0",
    "weight_v": "parametrizations.weight.original1",
}
# These are missing from many published models, which work.
_OPTIONAL = re.compile(r"(^|\.)(pooler\.|masked_spec_embed$)")
# Buffers that older releases saved.
RETIRED = re.compile(r"(position_ids|inv_freq|masked_bias|(attn|attention)\.bias)$")


class NotBuiltError(Exception):
    """Says why the architecture cannot be built here."""


class BadConfigError(SaveError):
    """`from_pretrained` would fail on this config too."""


def build(values: dict[str, Any]) -> transformers.PreTrainedModel:
    """Builds the model, but only from classes that transformers itself exports. Remote code is never run."""
    names = values.get("architectures")
    name = str(names[0]).removeprefix("FSDP") if isinstance(names, list) and names else None
    if values.get("auto_map"):
        raise NotBuiltError("the model has remote code, which is never run")
    if values.get("quantization_config"):
        raise NotBuiltError("the model is quantized")
    if name is None:
        raise NotBuiltError("config.json names no architecture")
    limits.require_counts(values, "config.json")
    try:
        with torch.device("meta"), bounded("config.json"):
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
    except (NotBuiltError, limits.TooLargeError):
        raise
    except Exception as error:
        problem = f"{name} could not be built ({' '.join(describe(error).split())[:200]})"
        if isinstance(error, (ImportError, OSError, RuntimeError)):  # a missing package, or the meta device
            raise NotBuiltError(problem) from error
        raise BadConfigError(f"config.json is refused: {problem}. Correct the file.") from error
    return model


@contextlib.contextmanager
def bounded(config: Path | str) -> Iterator[None]:
    """Stops a constructor that builds without end, whatever its config calls the count."""
    thread, parts = threading.get_ident(), itertools.count(1)

    def count(*_: object) -> None:
        # torch's hooks are global, and another thread's model is not ours to stop.
        if threading.get_ident() == thread and next(parts) > limits.MAX_PARTS:
            raise limits.TooLargeError(
                f"{config} asks for more modules and parameters than the limit, which is {limits.MAX_PARTS:,}. "
                "Correct the counts in it."
            )

    with (
        hooks.register_module_module_registration_hook(count),
        hooks.register_module_parameter_registration_hook(count),
    ):
        yield


def config_of(values: dict[str, Any]) -> Any:
    """Returns the config as the installed transformers reads it."""
    kind = str(values.get("model_type"))
    if values.get("auto_map") or kind not in transformers.CONFIG_MAPPING:
        raise NotBuiltError(f"{kind!r} is not one of this transformers' own model types")
    limits.require_counts(values, "config.json")
    try:
        return transformers.CONFIG_MAPPING[kind].from_dict(copy.deepcopy(_inert(values)))
    except Exception as error:
        raise NotBuiltError(f"config.json could not be read ({describe(error)[:200]})") from error


def _inert(values: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings without those that make a constructor download a backbone or a kernel."""
    result: dict[str, Any] = {}
    for key, value in values.items():
        if key == "use_pretrained_backbone":
            result[key] = False
        elif "_implementation" not in key and key != "trust_remote_code":
            result[key] = _inert(value) if isinstance(value, dict) else value
    return result


def release() -> tuple[int, ...]:
    return tuple(int(part) for part in transformers.__version__.split(".")[:2])


def accepts(metadata: object) -> bool:
    """Returns whether `from_pretrained` opens a safetensors file that has this metadata."""
    if metadata is None:
        return release() >= (4, 47)
    return release() >= (5,) or (isinstance(metadata, dict) and "format" in metadata)


def follow_vocabulary(model: torch.nn.Module, shapes: Mapping[str, Shape], values: dict[str, Any]) -> int | None:
    """Sets and returns the size of the stored embeddings, since a base's config knows nothing of added tokens."""
    text = values["text_config"] if "vocab_size" in (values.get("text_config") or {}) else values
    for name, module in model.named_modules():
        shape = shapes.get(f"{name}.weight", ())
        is_vocabulary = isinstance(module, torch.nn.Embedding) and module.num_embeddings == text.get("vocab_size")
        if is_vocabulary and shape[1:] == (module.embedding_dim,) and shape[0] != text["vocab_size"]:
            text["vocab_size"] = shape[0]
            return shape[0]
    return None


def state_of(model: torch.nn.Module) -> Tensors:
    return {name: value for name, value in model.state_dict(keep_vars=True).items() if torch.is_tensor(value)}


def aliases(state: Tensors) -> list[list[str]]:
    """Returns the names of each tensor. A tied one has several."""
    names: dict[int, list[str]] = {}
    for name, tensor in state.items():
        names.setdefault(id(tensor), []).append(name)
    return list(names.values())


@dataclass
class Comparison:
    missing: list[str] = field(default_factory=list)
    absent_but_optional: list[str] = field(default_factory=list)
    wrong_shape: dict[str, tuple[Spec, Spec]] = field(default_factory=dict)  # found, expected
    unused: list[str] = field(default_factory=list)  # the loader drops these, as it does another task's head
    surplus: list[str] = field(default_factory=list)  # those of them that are further layers or experts

    @property
    def fits(self) -> bool:
        return not (self.missing or self.wrong_shape)


def compare(model: transformers.PreTrainedModel, specs: Mapping[str, Spec]) -> Comparison:
    """Accepts what `from_pretrained` accepts: saved or in-memory names, either name of a tie, a base-model prefix."""
    return _compare(model, _saved_as(layout.as_loaded_from(specs, model), None), specs)


def reading(
    model: transformers.PreTrainedModel, specs: Mapping[str, Spec], scratch: Path | None = None
) -> tuple[str, Comparison]:
    """Compares as `compare` does, but drops a prefix that a user's wrapper put before every name if they then fit."""
    saved_as, tried = _saved_as(layout.as_loaded_from(specs, model), scratch), {}
    for prefix in common_prefixes(specs):
        tried[prefix] = _compare(model, saved_as, {name.removeprefix(prefix): spec for name, spec in specs.items()})
        if not tried[prefix].missing:
            return prefix, tried[prefix]
    return "", tried[""]


def _saved_as(model: transformers.PreTrainedModel, scratch: Path | None) -> dict[str, dict[str, Spec]]:
    """Returns what each name is saved as. It plans the save as if nothing were tied, so that every alias is there."""
    specs = {name: Spec.of(tensor) for name, tensor in state_of(model).items()}
    try:
        steps = layout.of(model, {name: name for name in specs}, specs, scratch)
    except probe.UnplannableError as error:
        raise NotBuiltError(str(error)) from error
    return {name: step.outputs for step in steps for name in step.inputs}


def _is_ignored(model: torch.nn.Module, kind: str) -> Callable[[str], bool]:
    lists = (getattr(module, f"_keys_to_ignore_on_load_{kind}", None) for module in model.modules())
    patterns = {pattern for patterns in lists for pattern in patterns or ()}
    return lambda name: any(re.search(pattern, name) for pattern in patterns)


def finder(model: transformers.PreTrainedModel, stored: Collection[str]) -> Callable[[str], str | None]:
    """Returns a function from one of the model's names to the stored one that the loader would take for it."""
    by_plain_name = {_plain(model, name): name for name in stored}
    return lambda name: name if name in stored else by_plain_name.get(_plain(model, name))


def _plain(model: transformers.PreTrainedModel, name: str) -> str:
    path, dot, leaf = name.removeprefix(f"{model.base_model_prefix}.").rpartition(".")
    return path + dot + _LEGACY.get(leaf, leaf)


def _compare(
    model: transformers.PreTrainedModel, saved_as: dict[str, dict[str, Spec]], specs: Mapping[str, Spec]
) -> Comparison:
    state = state_of(model)
    find, plain = finder(model, specs), functools.partial(_plain, model)

    def wrong_shapes(form: Mapping[str, Spec]) -> dict[str, tuple[Spec, Spec]]:
        pairs = {name: (specs[find(name) or name], expected) for name, expected in form.items()}
        return {name: (found, expected) for name, (found, expected) in pairs.items() if found.shape != expected.shape}

    result, may_be_missing = Comparison(), _is_ignored(model, "missing")
    for names in aliases(state):
        tensor = state[names[0]]
        forms = [saved_as[name] for name in names if name in saved_as]
        if not forms:  # upstream never saves it
            continue
        forms += [{name: Spec.of(tensor)} for name in names]
        mismatches = [wrong_shapes(form) for form in forms if all(find(name) for name in form)]
        if mismatches:
            result.wrong_shape.update(mismatches[0] if all(mismatches) else {})
        elif not may_be_missing(names[0]):
            is_learnt = isinstance(tensor, torch.nn.Parameter) or "running_" in names[0]
            absent = [name for name in forms[0] if not find(name)]
            (result.missing if is_learnt and not _OPTIONAL.search(names[0]) else result.absent_but_optional).extend(
                absent
            )

    saved = (name for form in saved_as.values() for name in form)
    known = {plain(name) for name in (*state, *dict(model.named_buffers()), *saved)}
    may_have = _is_ignored(model, "unexpected")
    result.unused = [n for n in specs if plain(n) not in known and not may_have(n) and not RETIRED.search(n)]
    if not getattr(model.config, "num_nextn_predict_layers", 0):  # such layers follow the model's own
        kinds = {re.sub(r"\.\d+\.", ".N.", name) for name in known}
        result.surplus = [name for name in result.unused if re.sub(r"\.\d+\.", ".N.", plain(name)) in kinds]
    return result


def require_match(config: Path, specs: Mapping[str, Spec]) -> None:
    """Raises unless these tensors fill the model that the config file describes."""
    if not config.is_file():
        raise NotBuiltError("it has no config.json")
    found = compare(build(folders.read_json(config)), specs)
    if found.missing or found.wrong_shape:
        raise SaveError(f"the result does not match config.json at {some([*found.missing, *found.wrong_shape])}")
