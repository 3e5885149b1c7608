"""The ways in which a writer fills its staging folder: stream, or gather and let upstream write."""

from __future__ import annotations

import inspect
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import transformers

from hfsavefix.formats import folder as folders
from hfsavefix.frontends import backend, side_files
from hfsavefix.frontends.backend import Backend
from hfsavefix.frontends.swapping import swapped
from hfsavefix.log import logger
from hfsavefix.model import arena, wrappers
from hfsavefix.model.live_model import LiveModel
from hfsavefix.options import Options
from hfsavefix.plan import dtypes, layout
from hfsavefix.plan.layout import Tensors
from hfsavefix.storage import verify
from hfsavefix.storage.staging import Stage
from hfsavefix.storage.writer import BATCH_BYTES, Writer, runs

Fetch = Callable[[Sequence[str], arena.Allocate], Tensors]


@dataclass
class Written:
    tensors: int
    non_finite: list[str] = field(default_factory=list)
    digests: dict[Path, str] = field(default_factory=dict)


@dataclass
class Route:
    requests: list[list[str]]  # what `write` will fetch, in order: all that the other ranks need to know
    write: Callable[[Fetch], Written]


def choose(trainer: Any, source: LiveModel, stage: Stage, options: Options) -> Route:
    steps = stock_layout(trainer, source, stage)
    return (
        _gather(trainer, source, stage, options) if steps is None else _stream(trainer, source, stage, options, steps)
    )


def stock_layout(trainer: Any, source: LiveModel, stage: Stage) -> list[layout.Step] | None:
    """What upstream would write, if nothing but upstream's plain safetensors code takes part."""
    is_plain = has_only_stock_code(trainer, source.hollow) and getattr(trainer.args, "save_safetensors", True)
    state = source.plain_state() if is_plain else None
    if state is None:
        return None
    verify.refuse_placeholders({name: tuple(tensor.shape) for name, tensor in state.items()}, source.really_empty)
    try:
        return layout.plan(source.hollow, state, stage.path)
    except layout.UnplannableError as error:
        logger.warning(f"the model is gathered whole, because it cannot be streamed: {error}")
        return None


def has_only_stock_code(trainer: Any, model: Any) -> bool:
    return (
        _is_stock(model, "save_pretrained", "transformers.modeling_utils")
        and has_stock_writer(trainer)
        and getattr(model, "hf_quantizer", None) is None
        and not has_adapter(model)
    )


def has_adapter(model: Any) -> bool:
    return wrappers.is_a(model, "peft", "PeftModel") or bool(getattr(model, "_hf_peft_config_loaded", False))


def has_stock_writer(trainer: Any) -> bool:
    return _is_stock(trainer, "_save", "transformers.trainer")


def _is_stock(owner: Any, method: str, module: str) -> bool:
    """Judged by where the code lies: `functools.wraps` copies names, but not that. Our own wrapper is a proxy."""
    code = getattr(getattr(owner, method, None), "__code__", None)
    return code is not None and code.co_filename == sys.modules[module].__file__


def _stream(trainer: Any, source: LiveModel, stage: Stage, options: Options, steps: list[layout.Step]) -> Route:
    writer = Writer(stage.path, steps, options.max_shard_bytes)

    def write(fetch: Fetch) -> Written:
        write_side_files(trainer, source, stage)
        memory = arena.Arena()
        digests = writer.write(lambda names: fetch(names, memory.next_batch()), progress=not trainer.args.disable_tqdm)
        verify.matches(stage.path, writer.specs)
        dtypes.align_config(stage.path, writer.specs.values(), options.dtype)
        return Written(len(writer.specs), writer.non_finite, digests)

    return Route(writer.requests, write)


def write_side_files(trainer: Any, source: LiveModel, stage: Stage) -> None:
    with swapped(trainer, model=source.hollow), layout.quiet():
        side_files.write(trainer, stage, lambda: transformers.Trainer._save(trainer, str(stage.path), state_dict={}))
    for path in filter(folders.is_weight_file, stage.files()):
        path.unlink()


def _gather(trainer: Any, source: LiveModel, stage: Stage, options: Options) -> Route:
    has_views = trainer.is_deepspeed_enabled and source.weights  # ZeRO-1/2 keep all parameters in one buffer
    unsharded = backend.of(trainer) is Backend.UNSHARDED and not has_views and not source.is_split
    if unsharded and not options.dtype and not wrappers.has_wrappers(trainer.model) and not _has_bare_ties(source):
        # Upstream's writer can have the live model, offloaded weights and all.
        return Route(
            [], lambda _: by_upstream(trainer, source, stage, options, lambda: trainer._save(str(stage.path)))
        )

    names = list({source.weights[name]: name for name in _needed(trainer, source)}.values())  # one name of each tie
    requests = runs(names, lambda name: source.specs[name].nbytes, BATCH_BYTES)

    def write(fetch: Fetch) -> Written:
        twin = source.filled(
            {name: tensor for request in requests for name, tensor in fetch(request, arena.fresh).items()}
        )

        def save() -> None:
            state = {name: value for name, value in twin.state_dict().items() if not getattr(value, "is_meta", False)}
            if _has_bare_ties(source):
                state = {name: tensor.clone() for name, tensor in state.items()}
            trainer._save(str(stage.path), state_dict=state)

        with swapped(trainer, model=twin):
            return by_upstream(trainer, source, stage, options, save)

    return Route(requests, write)


def _has_bare_ties(source: LiveModel) -> bool:
    """Tied tensors in a model without `save_pretrained`: safetensors refuses those."""
    return not hasattr(source.hollow, "save_pretrained") and len(set(source.weights.values())) < len(source.weights)


def _needed(trainer: Any, source: LiveModel) -> list[str]:
    model = source.hollow
    # An overridden writer that stock hands the whole model may well use it.
    if not has_adapter(model) or (not has_stock_writer(trainer) and backend.stock_gathers(trainer)):
        return list(source.weights)
    import peft

    selected = set()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PEFT gives them again when it writes
        for adapter in model.peft_config:
            state = peft.get_peft_model_state_dict(model, state_dict=dict(source.stand_ins), adapter_name=adapter)
            selected |= {tensor.untyped_storage().data_ptr() for tensor in state.values()}
    # Some methods compute what they save from their trainable tensors.
    return [
        name
        for name, tensor in source.stand_ins.items()
        if tensor.untyped_storage().data_ptr() in selected or tensor.requires_grad or "prompt_encoder" in name
    ]


def by_upstream(
    trainer: Any, source: LiveModel, stage: Stage, options: Options, save: Callable[[], object]
) -> Written:
    def save_over_the_card() -> None:
        card = stage.folder / "README.md"
        if has_adapter(source.hollow) and card.is_file():  # PEFT updates a model card that it finds
            (stage.path / card.name).write_bytes(card.read_bytes())
        save()

    side_files.write(trainer, stage, save_over_the_card)
    return check_written(source, stage, options)


def check_written(source: LiveModel, stage: Stage, options: Options) -> Written:
    tensors = verify.written_by_upstream(stage.path, source.really_empty)
    if not tensors:
        logger.warning(f"{stage.folder}: the overridden writer wrote no standard weight file, so none was checked")
    dtypes.align_config(stage.path, (tensor.spec for tensor in tensors.values()), options.dtype)
    return Written(
        len(tensors), [str(name) for name, tensor in tensors.items() if not verify.is_finite(tensor.read())]
    )


def all_ranks_enter_save() -> bool:
    """True from 5.23, where `_save` itself asks whether this rank writes."""
    return "should_save" in inspect.unwrap(transformers.Trainer._save).__code__.co_names


def stand_by(trainer: Any, source: LiveModel, folder: Path) -> None:
    """An overridden `_save` may hold a barrier, at which the writer is waiting for this rank."""
    if has_stock_writer(trainer) or not all_ranks_enter_save():
        return
    with side_files.calling_upstream():
        if not source.is_split:
            trainer._save(str(folder))
            return
        # This rank has no weights: whatever it writes is worthless, and so is an error about that.
        with tempfile.TemporaryDirectory() as scratch, swapped(trainer, model=source.filled({})), suppress(Exception):
            trainer._save(scratch, state_dict={})
