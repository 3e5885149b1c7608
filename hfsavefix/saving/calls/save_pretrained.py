"""`model.save_pretrained`, transformers' or PEFT's: by a script on a sharded model, or by an override on any.

`save` makes the request that the call would be by itself. The `_decide` functions then return it, adjusted for their
case, or else say what happens `Instead`. They write nothing.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Union

from torch import nn

from hfsavefix import context, trainers
from hfsavefix import options as all_options
from hfsavefix.backends import claiming, offloaded, state_dicts, xla_runtime
from hfsavefix.backends.claiming import Claim
from hfsavefix.context import Context, Folder, Kind
from hfsavefix.errors import SaveError
from hfsavefix.formats import folder as folders
from hfsavefix.formats.checkpoints import RECORD
from hfsavefix.formats.fingerprints import FIXED
from hfsavefix.model import overrides, wrappers
from hfsavefix.model.inventory import Inventory
from hfsavefix.model.stand_ins import twin as twins
from hfsavefix.model.tensors import Tensors
from hfsavefix.options import Options
from hfsavefix.ranks import finding
from hfsavefix.ranks.session import Session
from hfsavefix.saving import engine, history, parted_ties, side_files
from hfsavefix.saving.request import BaseWeights, Destination, Given, SaveRequest, WriterKind
from hfsavefix.storage.in_place import InPlace

TIMEOUT_SECONDS = 1800  # as Trainer's ddp_timeout
# With only these, upstream would write the files that we stream.
_STREAMED_WITH = {"safe_serialization": True, "save_original_format": True, "push_to_hub": False, "variant": None}
_NO_MATTER = ("max_shard_size", "save_function", "token", "save_peft_format")


class Instead(enum.Enum):
    """Says what happens to a call that does not go to the engine."""

    UPSTREAM = enum.auto()  # upstream serves it, as on stock
    UPSTREAM_THEN_CLEAN_UP = enum.auto()  # the same, and then what would load in place of its files is cleared away
    MAKE_THE_FOLDER = enum.auto()  # another rank has the tensors, and writes them
    NOTHING = enum.auto()  # an override has made the call on a rank that does not write


Decision = Union[SaveRequest, Instead]


def save(upstream: Callable, model: nn.Module, folder: Folder, arguments: Mapping[str, Any], options: Options) -> bool:
    """Returns False, having done nothing, if the call is upstream's to serve."""
    now = context.current()
    is_neurons = wrappers.is_a(model, "optimum", "NeuronModelMixin")
    if now.delegates(folder) or arguments.get("distributed_checkpoint") or is_neurons or trainers.on_sagemaker():
        return False
    try:
        request = _request_for(upstream, model, folder, arguments, options)
    except claiming.UnknownWrapperError:
        if arguments.get("state_dict") is None:
            raise
        return False
    if now.kind is Kind.OVERRIDE:
        decision = _decide_for_an_override(request, model, arguments, now)
    else:
        decision = _decide_for_a_script(request, model, arguments)

    if isinstance(decision, SaveRequest):
        engine.save(decision)
    elif decision is Instead.MAKE_THE_FOLDER:
        request.folder.mkdir(parents=True, exist_ok=True)
    elif decision is Instead.UPSTREAM_THEN_CLEAN_UP:
        with parted_ties.untied(request.claim, arguments.get("state_dict")) as is_untied:
            is_saved = _save_and_clean_up(upstream, request, model, arguments)
            if is_untied and not is_saved:
                upstream(model, folder, **arguments)
        return is_saved or is_untied
    return decision is not Instead.UPSTREAM


def _request_for(
    upstream: Callable, model: Any, folder: Folder, arguments: Mapping[str, Any], options: Options
) -> SaveRequest:
    claim, path = claiming.claim(model), Path(folder).absolute()
    settings = {name: arguments[name] for name in arguments.keys() - {"state_dict", "is_main_process"}}
    is_main = bool(arguments.get("is_main_process", True))
    # transformers 5 also asks for global rank 0. PEFT does not, though it passes the attribute on.
    has_a_say = hasattr(type(model), "should_save_on_this_rank")
    return SaveRequest(
        model,
        path,
        options._replace(dtype=None, max_shard_bytes=_max_shard_bytes(claim, arguments, options)),
        partial(_write, upstream, model, settings),
        claim=claim,
        optimizer=trainers.optimizer_of(history.trainer_of(model)),
        base_weights=_base_weights(arguments.get("save_embedding_layers")),
        writer=_writer_kind(settings),
        write_live=partial(_write_live, upstream, model, arguments),
        saves_plain_models=True,
        folder_as_spelled=folder,
        spared=_spared(model, path),
        call="save_pretrained()",
        may_write=model.should_save_on_this_rank(is_main) if has_a_say else is_main,
    )


def _max_shard_bytes(claim: Claim, arguments: Mapping[str, Any], options: Options) -> int | None:
    if not claim.is_split:  # upstream writes it, by its own arguments
        return None
    size = arguments.get("max_shard_size")
    return all_options.parse(max_shard_size=size).max_shard_bytes if size else options.max_shard_bytes


def _base_weights(save_embedding_layers: object) -> BaseWeights:
    if save_embedding_layers is True:
        return BaseWeights.ALL
    return BaseWeights.CHANGED_EXCEPT_EMBEDDINGS if save_embedding_layers is False else BaseWeights.CHANGED


def _writer_kind(settings: Mapping[str, Any]) -> WriterKind:
    if settings.get("push_to_hub"):  # it uploads the folder, and names the repository by it
        return WriterKind.OVERRIDE
    is_usual = all(name in _NO_MATTER or value is _STREAMED_WITH.get(name, ...) for name, value in settings.items())
    return WriterKind.STREAMABLE if is_usual else WriterKind.STOCK


def _spared(model: nn.Module, folder: Path) -> list[Path]:
    """Returns the files that the calling override has written, or else an adapter whose base this model may be."""
    now = context.current()
    if now.kind is Kind.OVERRIDE:
        return now.written()
    may_be_a_base = not history.is_fully_tuned(model) and not wrappers.has_adapter(model)
    return folders.present(folder, folders.ADAPTER_ENTRIES) if may_be_a_base else []


def _decide_for_a_script(request: SaveRequest, model: nn.Module, arguments: Mapping[str, Any]) -> Decision:
    claim, state = request.claim, arguments.get("state_dict")
    is_beyond_us = claim.unclaimed or claim.error
    if not (claim.is_split or is_beyond_us) and _is_an_adapter(request, model):
        # PEFT would leave out what was unfrozen, and what a merge needs.
        if not request.may_write or state == {}:  # with that, the caller wants the side files alone
            return Instead.UPSTREAM
        return replace(request, given=None if state is None else Given(state))
    if claim.backend is offloaded and request.may_write and offloaded.sources_in(model, request.folder):
        return replace(request, verdict=FIXED)  # upstream writes, but into a stage
    if not claim.is_split or (is_beyond_us and state is not None):
        return Instead.UPSTREAM_THEN_CLEAN_UP
    if is_beyond_us:
        return replace(request, session=session_of(claim, request.options))
    return _decide_if_sharded(request, model, arguments, otherwise=Instead.UPSTREAM_THEN_CLEAN_UP)


def _decide_for_an_override(request: SaveRequest, model: Any, arguments: Mapping[str, Any], now: Context) -> Decision:
    """Stages the call on its rank alone, since the save that called the override has gathered the model already."""
    claim, trainer, state = request.claim, now.trainer, arguments.get("state_dict")
    wants_side_files = claim.is_plain and state == {}
    if claim.unclaimed or request.is_override or wants_side_files:
        return Instead.UPSTREAM
    if claim.is_split:
        if trainer is None or not _is_the_trainers_model(model, trainer):  # it is a teacher, say
            return _decide_if_sharded(request, model, arguments, otherwise=Instead.UPSTREAM)
        model = trainer.model  # the twin, which the override has reached round
    may_write = trainer.args.should_save if trainer is not None and request.folder == now.folder else request.may_write
    if not may_write:
        return Instead.NOTHING
    if state is None:
        now.require_current()
    return replace(
        request,
        source=model,
        claim=claiming.claim(model),
        given=None if state is None else Given(state),
        step=None if trainer is None else trainer.state.global_step,
        optimizer=trainers.optimizer_of(trainer),
        writer=WriterKind.STOCK,
        may_write=True,
    )


def _decide_if_sharded(
    request: SaveRequest, model: nn.Module, arguments: Mapping[str, Any], otherwise: Instead
) -> Decision:
    """Returns `otherwise` if this rank has all that the caller wants written."""
    inventory, state = request.claim.inventory(model), arguments.get("state_dict")
    if state is None and _is_gathered(inventory):
        is_ours = _is_an_adapter(request, model) and request.may_write
        return replace(request, given=Given(model.state_dict())) if is_ours else otherwise
    given = None if state is None else _given(state, inventory, request.folder)
    session, is_empty = session_of(request.claim, request.options), state is not None and not state
    is_left_out = is_empty and session.rank != 0  # by a gather
    request = replace(request, given=given, session=session, may_write=request.may_write and not is_left_out)
    is_collective = trainers.is_sharded_by_transformers(model)  # on stock, whatever it is given
    if is_collective or not _writer_has_the_tensors(request, "state_dict" in arguments and state is None):
        return request
    if state is None or not request.may_write:
        return Instead.MAKE_THE_FOLDER
    if is_empty:  # the caller wants the side files alone
        return otherwise
    return replace(request, session=Session(session.rank))


def _is_an_adapter(request: SaveRequest, model: nn.Module) -> bool:
    return wrappers.has_adapter(model) and not request.is_override


def _is_the_trainers_model(model: nn.Module, trainer: Any) -> bool:
    return twins.is_twin(trainer.model) and wrappers.bare(trainer.model_wrapped) is model


def _is_gathered(inventory: Inventory) -> bool:
    """Returns True inside `GatheredParameters` or `summon_full_params`, and for an adapter that ZeRO-3 keeps whole."""
    from hfsavefix.saving.plan import planning

    names = planning.of_adapters(inventory) if wrappers.has_adapter(inventory.twin) else inventory.weights
    return all(inventory.weights[name].is_gathered or not inventory.weights[name].is_split for name in names)


def _given(state: Mapping, inventory: Inventory, folder: Path) -> Given | None:
    """Returns None for the model's own state dict, which is saved as if the caller had passed none."""
    if state_dicts.is_the_models_own(inventory, state):
        return None
    shards, lost = state_dicts.shards_in(inventory, state)
    if lost:
        raise SaveError(
            f"Could not save to {folder}: state_dict holds {lost}. The folder is untouched. Call "
            "save_pretrained() on every rank without it, or pass accelerator.get_state_dict(model)."
        )
    return Given(state, shards)


def _writer_has_the_tensors(request: SaveRequest, was_passed_none: bool) -> bool:
    """Returns True if the writer already holds full tensors, so no collective is needed.

    A rank that was passed None learns that from the gather, or else from rank 0.
    """
    assert request.claim.model is not None
    has_its_own = request.given is not None and not request.given.shards
    may_be_left_out = was_passed_none and request.session.rank != 0
    is_told = history.pop_gathered_on_another_rank(request.claim.model) and may_be_left_out
    word = request.session.announce_gathered(has_its_own, listens=may_be_left_out and not is_told)
    return has_its_own or (may_be_left_out and word is not False)


def session_of(claim: Claim, options: Options) -> Session:
    """Finds the ranks without a Trainer. On XLA this first runs the pending graph, as every rank must."""
    timeout = options.timeout or TIMEOUT_SECONDS
    if claim.model is None or not any(parameter.device.type == "xla" for parameter in claim.model.parameters()):
        return finding.in_process_group(timeout)
    xla_runtime.settle()
    return finding.on_xla(*xla_runtime.rank_and_size(), timeout)


def _save_and_clean_up(
    upstream: Callable, request: SaveRequest, model: nn.Module, arguments: Mapping[str, Any]
) -> bool:
    """Lets upstream write this rank's tensors in place. Returns False, having done nothing, if stock is right."""
    state, folder, now = arguments.get("state_dict"), request.folder, context.current()
    copies = None if request.claim.is_split else state_dicts.safe_to_write(model, state)
    if copies is not None:
        arguments = {**arguments, "state_dict": copies}
    # A resume still needs a checkpoint's own weights.
    is_a_checkpoint = (folder / RECORD).exists() or (now.kind is Kind.CHECKPOINT and now.folder == folder)
    if not request.may_write or folders.entry_point(folder) is None or is_a_checkpoint:
        if copies is not None:
            upstream(model, request.folder_as_spelled, **arguments)
        return copies is not None
    with InPlace(folder) as destination:
        upstream(model, request.folder_as_spelled, **arguments)
    destination.finish(None, is_partial=state is not None, spared=request.spared)
    return True


def _write(
    upstream: Callable,
    model: nn.Module,
    settings: Mapping[str, Any],
    request: SaveRequest,
    destination: Destination,
    twin: Any,
    state: Tensors | None,
) -> None:
    """Calls upstream's `save_pretrained` on the twin, with the caller's settings."""
    if request.given is not None:
        state = {**(request.given.state or {}), **(state or {})}
        state = state and (state_dicts.safe_to_write(twin, state) or state)

    def save() -> None:
        # The name probe stands in for the method. An override of it has run already, on the live model.
        if overrides.saves_as_stock(model) and not request.is_override:
            return twin.save_pretrained(folder, **side_files.as_argument(state), **settings)
        return upstream(twin, folder, **side_files.as_argument(state), **settings)

    with side_files.writing(request, destination) as folder:
        side_files.write_model(twin, destination, save)


def _write_live(
    upstream: Callable, model: nn.Module, arguments: Mapping[str, Any], request: SaveRequest, destination: Destination
) -> None:
    if arguments.get("state_dict") is not None:
        arguments = {**arguments, "state_dict": state_dicts.for_one_attempt(model, arguments["state_dict"])}
    side_files.stage_the_model_card(model, destination)
    with side_files.writing(request, destination) as folder:
        upstream(model, folder, **arguments)
