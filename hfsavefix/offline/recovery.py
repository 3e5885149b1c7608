"""`recover`: from a checkpoint or a badly saved folder to one that `from_pretrained` loads."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path

import torch
from torch import nn

from hfsavefix import engine
from hfsavefix.errors import SaveError, some
from hfsavefix.formats import folder as folders
from hfsavefix.formats.folder import ADAPTER_CONFIG, CONFIG
from hfsavefix.job import SaveJob
from hfsavefix.log import logger
from hfsavefix.model import names
from hfsavefix.model.inventory import Inventory
from hfsavefix.model.tensors import Tensors, Weight
from hfsavefix.offline import discovery, side_files
from hfsavefix.offline.quiet import quiet
from hfsavefix.options import Options
from hfsavefix.plan import architecture, layout
from hfsavefix.storage.staging import Stage


def recover(source: Path, target: Path, base: str | os.PathLike | None, options: Options, overwrite: bool) -> Path:
    found = discovery.find(source.absolute())
    _guard(source, found, target, overwrite)
    for reason in found.passed_over:
        logger.warning(f"passed over: {reason}")
    logger.info(f"recovering from {found.place} ({found.kind})")

    is_adapter = discovery.is_adapter(found)
    files = side_files.required(found.homes, base, is_adapter)
    config_file = files[ADAPTER_CONFIG if is_adapter else CONFIG]
    config = folders.read_json(config_file)

    def write(stage: Stage, model: nn.Module | None, state: Tensors | None) -> None:
        layout.save_weights(stage.path, model, state)
        for name, path in files.items():
            shutil.copyfile(path, stage.path / name)
        if config != folders.read_json(config_file):
            (stage.path / config_file.name).write_bytes(folders.json_bytes(config))

    with quiet():
        if is_adapter:
            inventory, options = (
                _as_named(_adapter(found.tensors, config)),
                options._replace(max_shard_bytes=sys.maxsize),
            )
        else:
            inventory = _model(found.tensors, config, config_file)
        file_name = folders.ADAPTER_ENTRIES[0] if is_adapter else folders.SINGLE_FILE
        engine.save(SaveJob(inventory, target.absolute(), options, write, file_name=file_name))
    return found.place


def _guard(source: Path, found: discovery.Found, target: Path, overwrite: bool) -> None:
    if target.resolve() in {path.resolve() for path in (source, found.place, found.homes[0])}:
        raise SaveError(f"{target} is the source, which is never changed. Choose another folder.")
    if target.is_dir() and folders.entry_point(target) and not overwrite:
        raise SaveError(f"{target} already holds a model. Pass --overwrite to replace it, or choose another folder.")


def _adapter(tensors: dict[str, Weight], config: dict) -> dict[str, Weight]:
    tensors = names.without_wrappers(tensors)
    own = names.adapter_only(tensors)
    if own and config.get("bias", "none") != "none":
        own |= {name: tensor for name, tensor in tensors.items() if name.endswith(".bias") and tensor.spec.numel}
    return {
        name if name.startswith(("base_model.", "prompt_")) else f"base_model.model.{name}": t
        for name, t in (own or tensors).items()
    }


def _as_named(tensors: dict[str, Weight], model: nn.Module | None = None) -> Inventory:
    return Inventory(tensors, model, state=[], as_named=list(tensors))


def _model(tensors: dict[str, Weight], config: dict, config_source: Path) -> Inventory:
    try:
        model = architecture.build(config)
        state = architecture.state_of(model)
        clean = names.without_wrappers(tensors, state)
        if _follow_vocabulary(model, state, clean, config):
            model = architecture.build(config)
        found = architecture.compare(model, {name: tensor.spec for name, tensor in clean.items()})
    except architecture.NotBuiltError as reason:
        logger.warning(f"the tensors keep their names and were not compared with the architecture: {reason}")
        return _as_named(names.without_wrappers(tensors))
    if found.missing or found.wrong_shape:
        problem = (
            f"lacks {some(found.missing)}" if found.missing else f"has another shape for {some(found.wrong_shape)}"
        )
        raise SaveError(
            f"Compared with the {type(model).__name__} in {config_source}, the checkpoint {problem}. Nothing was "
            "written. If that is the wrong config, put the right one in its place."
        )
    return _in_the_models_names(model, clean)


def _follow_vocabulary(model: nn.Module, state: Tensors, tensors: dict[str, Weight], config: dict) -> bool:
    """A base model's config knows nothing of the tokens that were added for fine-tuning."""
    text = config["text_config"] if "vocab_size" in (config.get("text_config") or {}) else config
    embeddings = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Embedding)]
    for name in (f"{embedding}.weight" for embedding in embeddings):
        if name in tensors and name in state and state[name].shape[0] == text.get("vocab_size"):
            shape = tensors[name].spec.shape
            if shape[1:] == state[name].shape[1:] and shape[0] != text["vocab_size"]:
                logger.warning(f"vocab_size is set to {shape[0]}, as in {name}; the tokenizer may lack the new tokens")
                text["vocab_size"] = shape[0]
                return True
    return False


def _in_the_models_names(model: nn.Module, tensors: dict[str, Weight]) -> Inventory:
    """To be laid out as by `save_pretrained`, if the checkpoint has the names that the model has in memory."""
    state, weights = architecture.state_of(model), {}
    for group in architecture.aliases(state):
        stored = [name for name in group if name in tensors and tensors[name].spec.shape == state[name].shape]
        if not stored:
            return _as_named(tensors, model)
        is_tied = all(_same(tensors[stored[0]], tensors[name]) for name in stored[1:])
        weights.update({name: tensors[name if name in stored and not is_tied else stored[0]] for name in group})
    others = [name for name in tensors if name not in state]
    return Inventory({**tensors, **weights}, model, list(state), as_named=others)


def _same(first: Weight, second: Weight) -> bool:
    """FSDP stores a tied weight once under each name. If training untied the two, both must be kept."""
    return first.cut == second.cut or torch.equal(first.read(), second.read())
