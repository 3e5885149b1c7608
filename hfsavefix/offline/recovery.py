"""`recover`: from a checkpoint or a badly saved folder to one that `from_pretrained` loads."""

from __future__ import annotations

import dataclasses
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from hfsavefix.errors import SaveError, describe, some
from hfsavefix.formats import folder as folders
from hfsavefix.formats.folder import ADAPTER_CONFIG, CONFIG
from hfsavefix.formats.tensors import Spec
from hfsavefix.log import logger
from hfsavefix.model import names
from hfsavefix.model.pieces import Lazy
from hfsavefix.offline import companions, discovery
from hfsavefix.options import Options
from hfsavefix.plan import architecture, dtypes, layout
from hfsavefix.plan.layout import Step, Tensors
from hfsavefix.storage import publish, verify
from hfsavefix.storage.staging import Stage
from hfsavefix.storage.writer import Writer


def recover(source: Path, target: Path, base: str | os.PathLike | None, options: Options, overwrite: bool) -> Path:
    started = time.perf_counter()
    found = discovery.find(source.absolute())
    _guard(source, found, target, overwrite)
    for reason in found.passed_over:
        logger.warning(f"passed over: {reason}")
    logger.info(f"recovering from {found.place} ({found.kind})")

    is_adapter = discovery.is_adapter(found)
    files = companions.required(found.homes, base, is_adapter)

    try:
        with Stage(target.absolute()) as stage:
            for name, path in files.items():
                (stage.path / name).write_bytes(path.read_bytes())
            if is_adapter:
                tensors = _adapter(found.tensors, stage.path)
                model = None
            else:
                model, tensors = _model(found.tensors, stage.path, files[CONFIG])
            cast = dtypes.cast_policy(model, options.dtype)
            specs = {name: Spec(tensor.spec.shape, cast(name, tensor.spec.dtype)) for name, tensor in tensors.items()}
            steps = _steps(model, tensors, specs, stage.path)
            if is_adapter:
                writer = Writer(stage.path, steps, sys.maxsize, folders.ADAPTER_ENTRIES[0])
            else:
                writer = Writer(stage.path, steps, options.max_shard_bytes)

            def fetch(request: Sequence[str]) -> Tensors:
                return {name: tensors[name].read().to(getattr(torch, specs[name].dtype)) for name in request}

            digests = writer.write(fetch, progress=True)
            verify.matches(stage.path, writer.specs)
            dtypes.align_config(stage.path, writer.specs.values(), options.dtype)
            size = publish.seal(stage, digests, step=None)
            publish.publish(stage)
    except OSError as error:
        raise SaveError(f"Could not write {target}: {describe(error)}.") from error
    verify.warn_non_finite(writer.non_finite, target)
    logger.info(f"saved {target}: {len(writer.specs)} tensors, {size} bytes, {time.perf_counter() - started:.1f} s")
    return found.place


def _guard(source: Path, found: discovery.Found, target: Path, overwrite: bool) -> None:
    if target.resolve() in {path.resolve() for path in (source, found.place, found.homes[0])}:
        raise SaveError(f"{target} is the source, which is never changed. Choose another folder.")
    if target.is_dir() and folders.entry_point(target) and not overwrite:
        raise SaveError(f"{target} already holds a model. Pass --overwrite to replace it, or choose another folder.")


def _adapter(tensors: dict[str, Lazy], staged: Path) -> dict[str, Lazy]:
    tensors = names.without_wrappers(tensors)
    own = names.adapter_only(tensors)
    if own and folders.read_json(staged / ADAPTER_CONFIG).get("bias", "none") != "none":
        own |= {name: tensor for name, tensor in tensors.items() if name.endswith(".bias") and tensor.spec.numel}
    return {
        name if name.startswith(("base_model.", "prompt_")) else f"base_model.model.{name}": t
        for name, t in (own or tensors).items()
    }


def _model(tensors: dict[str, Lazy], staged: Path, config_source: Path) -> tuple[Any, dict[str, Lazy]]:
    try:
        model = architecture.build(staged / CONFIG)
        state = architecture.state_of(model)
        clean = names.without_wrappers(tensors, state)
        if _follow_vocabulary(model, state, clean, staged / CONFIG):
            model = architecture.build(staged / CONFIG)
        found = architecture.compare(model, {name: tensor.spec for name, tensor in clean.items()})
    except architecture.NotBuiltError as reason:
        logger.warning(f"the tensors keep their names and were not compared with the architecture: {reason}")
        return None, names.without_wrappers(tensors)
    if found.missing or found.wrong_shape:
        problem = (
            f"lacks {some(found.missing)}" if found.missing else f"has another shape for {some(found.wrong_shape)}"
        )
        raise SaveError(
            f"Compared with the {type(model).__name__} in {config_source}, the checkpoint {problem}. Nothing was "
            "written. If that is the wrong config, put the right one in its place."
        )
    return model, clean


def _follow_vocabulary(model: Any, state: Tensors, tensors: dict[str, Lazy], config_file: Path) -> bool:
    """A base model's config knows nothing of the tokens that were added for fine-tuning."""
    config = folders.read_json(config_file)
    text = config["text_config"] if "vocab_size" in (config.get("text_config") or {}) else config
    embeddings = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Embedding)]
    for name in (f"{embedding}.weight" for embedding in embeddings):
        if name in tensors and name in state and state[name].shape[0] == text.get("vocab_size"):
            shape = tensors[name].spec.shape
            if shape[1:] == state[name].shape[1:] and shape[0] != text["vocab_size"]:
                logger.warning(f"vocab_size is set to {shape[0]}, as in {name}; the tokenizer may lack the new tokens")
                text["vocab_size"] = shape[0]
                config_file.write_bytes(folders.json_bytes(config))
                return True
    return False


def _steps(model: Any, tensors: dict[str, Lazy], specs: dict[str, Spec], scratch: Path) -> list[Step]:
    """The layout of `save_pretrained`, if the checkpoint has the names that the model has in memory."""
    state = architecture.state_of(model) if model is not None else {}
    stand_ins: Tensors = {}
    stored_as = {}
    for group in architecture.aliases(state):
        stored = [name for name in group if name in tensors and tensors[name].spec.shape == state[name].shape]
        if not stored:
            return layout.as_named(specs)
        is_tied = all(_same(tensors[stored[0]], tensors[name]) for name in stored[1:])
        for name in group:
            stored_as[name] = name if name in stored else stored[0]
            spec = specs[stored_as[name]]
            fresh = torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device="meta")
            stand_ins[name] = stand_ins.get(group[0], fresh) if is_tied else fresh
    steps = layout.plan(model, stand_ins, scratch) if stand_ins else []
    steps = [
        step if step.convert else dataclasses.replace(step, inputs=(stored_as[step.inputs[0]],)) for step in steps
    ]
    return steps + layout.as_named({name: spec for name, spec in specs.items() if name not in state})


def _same(first: Lazy, second: Lazy) -> bool:
    """FSDP stores a tied weight once under each name. If training untied the two, both must be kept."""
    return first.identity == second.identity or torch.equal(first.read(), second.read())
