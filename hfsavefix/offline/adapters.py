"""Asks PEFT, on the meta device, which tensors an adapter has and whether stored ones would load."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import peft
import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

from hfsavefix.errors import SaveError, describe, some
from hfsavefix.formats import folder as folders
from hfsavefix.formats import limits
from hfsavefix.formats.tensors import Spec
from hfsavefix.model import names, wrappers
from hfsavefix.model.stand_ins import twin
from hfsavefix.saving.plan import architecture, base_settings, unfrozen
from hfsavefix.saving.plan.architecture import BadConfigError, NotBuiltError
from hfsavefix.saving.plan.base_settings import Settings

Specs = Mapping[str, Spec]
PREFIX = "base_model.model."
_TASKS = {
    "CAUSAL_LM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "SEQ_2_SEQ_LM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "SEQ_CLS": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "TOKEN_CLS": modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    "QUESTION_ANS": modeling_auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES,
}
_INSIDE_PEFT = re.compile(r"\.(base_layer|token_adapter|original_module|modules_to_save\.[^.]+)(?=\.)")


@dataclass
class Fit:
    missing: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    wrong_shape: str = ""


def read_config(path: Path) -> peft.PeftConfig:
    values = folders.read_json(path)
    limits.require_counts(values, path)
    try:
        config = peft.PEFT_TYPE_TO_CONFIG_MAPPING[values["peft_type"]].from_pretrained(str(path.parent))
    except ImportError as error:
        raise NotBuiltError(_brief(error)) from error
    except Exception as error:
        raise _refused(path, error) from error
    if values.get("megatron_config") or values["peft_type"] == "XLORA":  # they import or download what they name
        raise NotBuiltError("the adapter depends on other code or other adapters")
    config.inference_mode = True
    config.base_model_name_or_path = None  # or PEFT asks the Hub about it
    return config


def _brief(error: Exception) -> str:
    return " ".join(describe(error).split())[:300]


def _refused(path: Path, error: Exception) -> BadConfigError:
    return BadConfigError(f"PEFT {peft.__version__} refuses {path} ({_brief(error)}). Correct the file.")


def _attached(base: nn.Module, config: peft.PeftConfig, name: str, path: Path) -> peft.PeftModel:
    config = copy.deepcopy(config)
    # The other ways of initialising need the base's values.
    if str(getattr(config, "init_lora_weights", "")).lower().startswith(("pissa", "olora", "loftq", "orthogonal")):
        vars(config)["init_lora_weights"] = True
    try:
        with torch.device("meta"), architecture.bounded(path):
            model: Any = peft.get_peft_model(base, config, name)
    except limits.TooLargeError:
        raise
    except (ImportError, OSError, RuntimeError) as error:
        raise NotBuiltError(f"the adapter could not be built ({_brief(error)})") from error
    except Exception as error:
        raise _refused(path, error) from error
    model.peft_config[name].base_model_name_or_path = None
    return model


def name_in_base(name: str) -> str:
    return _INSIDE_PEFT.sub("", name.removeprefix(PREFIX))


def _bases(
    base_config: Path, config: peft.PeftConfig, specs: Specs, changes: Settings
) -> Iterator[tuple[nn.Module, bool]]:
    """Yields each class that the adapter may have been trained on, likeliest first, and whether it was resized."""
    try:
        values = folders.read_json(base_config)
    except limits.TooLargeError:
        raise
    except SaveError as error:  # no fault of the adapter's
        raise NotBuiltError(str(error)) from error
    limits.require_counts(values, base_config)
    values.pop("quantization_config", None)  # an adapter has the same shapes either way
    recorded = config.auto_mapping if isinstance(config.auto_mapping, dict) else {}
    if not str(recorded.get("parent_library", "transformers.")).startswith("transformers."):
        raise NotBuiltError(f"it was trained on {recorded.get('base_model_class')}, which is not transformers' own")
    task, kind = str(getattr(config.task_type, "value", config.task_type)), str(values.get("model_type"))
    for_task = _TASKS[task].get(kind) if task in _TASKS else None
    headless = modeling_auto.MODEL_MAPPING_NAMES.get(kind)
    classes = [recorded.get("base_model_class"), for_task, *(values.get("architectures") or ())[:1], headless]
    shapes = {name_in_base(name): spec.shape for name, spec in specs.items()}
    for head in ("score.weight", "classifier.weight", "classifier.out_proj.weight"):
        # from_pretrained is told the number of labels
        if len(shapes.get(head, ())) == 2 and shapes[head][0] != len(values.get("id2label") or (0, 1)):
            labels = range(shapes[head][0])
            values |= {
                "id2label": {str(n): f"LABEL_{n}" for n in labels},
                "label2id": {f"LABEL_{n}": n for n in labels},
            }
            values.pop("num_labels", None)
    parts = {name: _part_for(name, values) for name in classes if isinstance(name, str)}
    # An adapter of the whole may fit the task's class too, which has only the language model.
    for name in sorted(parts, key=lambda name: name == for_task and parts[name] is not None):
        part = parts[name]
        named = copy.deepcopy(base_settings.changed(part, changes) if part else values) | {"architectures": [name]}
        try:
            model = architecture.build(named)
        except BadConfigError as error:  # no fault of the adapter's
            raise NotBuiltError(f"in {base_config.parent}, {error}") from error
        is_resized = bool(architecture.follow_vocabulary(model, shapes, named))
        yield architecture.build(named) if is_resized else model, is_resized


def _part_for(class_name: str, values: Settings) -> Settings | None:
    config_class = getattr(getattr(transformers, class_name, None), "config_class", None)
    return config_class and base_settings.part_for(config_class.model_type, values)


def _selected(model: peft.PeftModel, name: str, embeddings: bool | Literal["auto"]) -> dict[str, list[str]]:
    """Returns what PEFT would save, each with the names that the live model has for it."""
    state = architecture.state_of(model)
    live = {id(state[group[0]]): group for group in architecture.aliases(state)}
    saved = peft.get_peft_model_state_dict(model, state, name, save_embedding_layers=embeddings)
    return {key: live.get(id(tensor), []) for key, tensor in saved.items()}


def _unwrap_experts(model: nn.Module) -> None:
    """Removes untrained LoRA from fused experts. On loading, PEFT takes a target like `up_proj` to mean them."""
    for module in list(model.modules()):
        if wrappers.is_a(experts := module._modules.get("experts"), "peft", "ParamWrapper"):
            module._modules["experts"] = experts.get_base_layer()  # type: ignore[union-attr,operator]


def _load(model: peft.PeftModel, config: peft.PeftConfig, specs: Specs) -> Fit:
    if not any(".experts." in name for name in specs) and not getattr(config, "target_parameters", None):
        _unwrap_experts(model)
    stored = {name: torch.empty(spec.shape, device="meta") for name, spec in specs.items()}
    try:
        result: Any = peft.set_peft_model_state_dict(model, stored)
    except KeyError as error:
        needed = _selected(model, "default", embeddings=False)
        return Fit(sorted(needed.keys() - specs.keys()) or [str(error)], sorted(specs.keys() - needed.keys()))
    except RuntimeError as error:
        if "size mismatch" not in str(error):
            raise NotBuiltError(f"the adapter could not be tried ({_brief(error)})") from error
        return Fit(wrong_shape=next(line.strip() for line in str(error).splitlines() if "size mismatch" in line))
    absent = set(result.missing_keys)
    # PEFT's selection takes time in the square of the layers. Of plain LoRA it takes only what has the adapter's name.
    is_plain = type(config) is peft.LoraConfig and config.bias == "none"
    if is_plain and not result.unexpected_keys and not any("default" in name for name in absent):
        return Fit()
    needed = _selected(model, "default", embeddings=False)
    missing = [key for key, live in needed.items() if key not in specs and live and absent.issuperset(live)]
    unused = [names.without_adapter(name, "default") for name in result.unexpected_keys if name not in needed]
    # With a resized vocabulary, PEFT saves second copies that it never loads, such as a tied head's.
    loaded = {names.without_adapter(alias, "default") for live in needed.values() for alias in live}
    return Fit(missing, [n for n in unused if n not in loaded and n.replace(".modules_to_save.", ".") not in needed])


def fit_on_base(path: Path, specs: Specs, base_config: Path) -> Fit:
    """Returns how an adapter file's tensors load, with the config at `path`."""
    config, fits, refusal = read_config(path), [], None
    for base, _ in _bases(base_config, config, specs, {}):
        try:
            fits.append(_load(_attached(base, config, "default", path), config, specs))
        except BadConfigError as error:
            refusal = refusal or error
        except AttributeError as error:
            raise NotBuiltError(f"the adapter could not be tried ({_brief(error)})") from error
        if fits and not fits[-1].unused:  # the names are this class's
            return fits[-1]
        if fits and getattr(base, "_checkpoint_conversion_mapping", None):
            raise NotBuiltError("the base renames tensors as they load")
    if not fits:
        raise refusal or NotBuiltError(f"{base_config} names no architecture")
    return min(fits, key=lambda fit: len(fit.unused))


def attached_to_base(path: Path, specs: Specs, base_config: Path, changes: Settings) -> tuple[Any, peft.PeftModel]:
    """Returns a base of the class that fits all these tensors, once alone and once with the adapter.

    `changes` are the run's settings, for a class that loads only a part of the base.
    """
    config, problem = read_config(path), f"{base_config} names no architecture"
    for base, _ in _bases(base_config, config, specs, changes):
        try:
            plain, adapted = twin.build(base), _attached(base, config, "default", path)
        except BadConfigError as error:  # its targets may be another class's
            problem = str(error)
            continue
        fit = _load(adapted, config, specs)
        if not (fit.missing or fit.unused or fit.wrong_shape):
            return plain, adapted
        problem = f"it does not fit a {type(base).__name__} ({fit.wrong_shape or some(fit.missing + fit.unused)})"
    raise NotBuiltError(problem)


def fit_alone(path: Path, specs: Specs) -> Fit:
    """Tries the adapter without its base, on just the layers that LoRA's matrices imply."""
    config, base = read_config(path), nn.Module()
    if type(config) is not peft.LoraConfig or getattr(config, "target_parameters", None):
        is_lora = isinstance(config, peft.LoraConfig)
        return Fit(unused=[] if is_lora else [name for name in specs if name.endswith(".lora_A.weight")])
    own = {name: spec for name, spec in specs.items() if ".lora_" in name}
    for name, first in own.items():
        if match := re.fullmatch(rf"{PREFIX}(.+)\.lora_(embedding_A|A\.weight)", name):
            second = own.get(name[: match.start(2)] + match[2].replace("A", "B"))
            if second is None or len(first.shape) != 2 or len(second.shape) != 2:
                return Fit()
            kind = nn.Linear if match[2] == "A.weight" else nn.Embedding
            _insert_layer(base, match[1], kind(first.shape[1], second.shape[0], device="meta"))
    if not list(base.children()):
        return Fit(unused=list(specs))
    # These settings speak of parts of the base that are not there.
    vars(config).update(task_type=None, modules_to_save=None, trainable_token_indices=None, layer_replication=None)
    vars(config).update(ensure_weight_tying=False)
    if config.target_modules in (None, "all-linear"):
        config.target_modules = [name for name, module in base.named_modules() if hasattr(module, "weight")]
    fit = _load(_attached(base, config, "default", path), config, own)
    fit.missing = [name for name in fit.missing if ".lora_" in name]
    return fit


def _insert_layer(root: nn.Module, path: str, layer: nn.Module) -> None:
    *parents, leaf = path.split(".")
    for name in parents:
        root = root._modules.setdefault(name, nn.Module())  # type: ignore[assignment]
    root._modules[leaf] = layer


def saved_names(path: Path, name: str, specs: Specs, base_config: Path) -> dict[str, str]:
    """Maps the name of each tensor that PEFT would save to its name in a live model's state dict."""
    config, problem = read_config(path), None
    own = {key for key in specs if name in key.split(".")}
    for base, is_resized in _bases(base_config, config, specs, {}):
        try:
            model = _attached(base, config, name, path)
        except BadConfigError as error:
            problem = problem or str(error)
            continue
        state = architecture.state_of(model)
        live = _selected(model, name, embeddings=True if is_resized else "auto")
        if is_resized:
            for key in unfrozen.of_the_embeddings(model):  # PEFT 0.10 leaves them out even so
                live.setdefault(key, [alias for alias in state if state[alias] is state[key]])
        chosen = {key: next((alias for alias in group if alias in specs), "") for key, group in live.items()}
        wrong = [key for key, alias in chosen.items() if not alias or specs[alias].shape != state[alias].shape]
        if not wrong and own <= state.keys():
            return chosen
        what = (
            f"has no tensor of the right shape for {some(wrong)}" if wrong else f"also has {some(own - state.keys())}"
        )
        problem = problem or (
            f"Compared with {path} on the {type(base).__name__} in {base_config}, the checkpoint {what}. If that is "
            "the wrong config or base, pass the right one with --base."
        )
    raise SaveError(problem) if problem else NotBuiltError(f"{base_config} names no architecture")
