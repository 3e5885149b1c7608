"""`model.save_pretrained`, transformers' or PEFT's: by a script on a sharded model, or by an override on any."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from hfsavefix import context, trainers
from hfsavefix import options as all_options
from hfsavefix.backends import claiming, offloaded, state_dicts, xla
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
from hfsavefix.saving import engine, side_files
from hfsavefix.saving.job import Exporter, Place, SaveJob
from hfsavefix.saving.plan import base_settings, planning
from hfsavefix.storage.in_place import InPlace

TIMEOUT_SECONDS = 1800  # as Trainer's ddp_timeout
# With only these, upstream would write the files that we stream.
_STREAMED_WITH = {"safe_serialization": True, "save_original_format": True, "push_to_hub": False, "variant": None}
_NO_MATTER = ("max_shard_size", "save_function", "token", "save_peft_format")
_gathered_elsewhere: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_fully_tuned: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_trainers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by the id of the model


class _PretrainedExporter(Exporter):
    """Upstream's `save_pretrained`, with the caller's arguments."""

    call, saves_plain_models = "save_pretrained()", True

    def __init__(self, upstream: Callable, model: Any, folder: Folder, arguments: Mapping[str, Any]) -> None:
        self._upstream, self._model, self._folder, self._arguments = upstream, model, folder, arguments
        self._settings = {name: arguments[name] for name in arguments.keys() - {"state_dict", "is_main_process"}}
        is_main = bool(arguments.get("is_main_process", True))
        # transformers 5 also asks for global rank 0. PEFT does not, though it passes the attribute on.
        self.may_write = model.should_save_on_this_rank(is_main) if _has_a_say(model) else is_main
        self.is_streamable = all(
            name in _NO_MATTER or value is _STREAMED_WITH.get(name, ...) for name, value in self._settings.items()
        )
        self.is_override = bool(arguments.get("push_to_hub"))  # it uploads the folder, and names the repository by it
        self.wants_base = arguments.get("save_embedding_layers") is True
        self.with_embeddings = arguments.get("save_embedding_layers") is not False
        self.callers_state = arguments.get("state_dict")

    def write(self, place: Place, twin: Any, state: Tensors | None) -> None:
        if self.given is not None:
            state = None if self.callers_state is None else {**self.callers_state, **(state or {})}
            state = state and (state_dicts.safe_to_write(twin, state) or state)

        def save() -> None:
            # The name probe stands in for the method. An override of it has run already, on the live model.
            if overrides.saves_as_stock(self._model) and not self.is_override:
                return twin.save_pretrained(folder, **side_files.given(state), **self._settings)
            return self._upstream(twin, folder, **side_files.given(state), **self._settings)

        with side_files.writing(self, place, self._folder) as folder:
            side_files.write_model(twin, place, save)

    def save_live(self, place: Place) -> None:
        arguments = dict(self._arguments)
        if self.callers_state is not None:
            arguments["state_dict"] = state_dicts.for_one_attempt(self._model, self.callers_state)
        side_files.stage_the_model_card(self._model, place)
        with side_files.writing(self, place, self._folder) as folder:
            self._upstream(self._model, folder, **arguments)


def _has_a_say(model: nn.Module) -> bool:
    return hasattr(type(model), "should_save_on_this_rank")


def note_gathered_elsewhere(model: nn.Module) -> None:
    """`get_state_dict` has given another rank the model's tensors, and this one None."""
    _gathered_elsewhere[id(wrappers.bare(model))] = wrappers.bare(model)


def note_training(model: nn.Module, trainer: object = None) -> None:
    """A model that is trained without an adapter is the base of none. With one, the Trainer knows what is trained."""
    if trainer is not None:
        _trainers[id(wrappers.bare(model))] = trainer
    if wrappers.has_adapter(model := wrappers.bare(model)):
        for module in model.modules():
            _fully_tuned.pop(id(module), None)
    else:
        _fully_tuned[id(model)] = model
        base_settings.note_changed(model)


def save(upstream: Callable, model: nn.Module, folder: Folder, arguments: Mapping[str, Any], options: Options) -> bool:
    """Returns False, having done nothing, if the call is upstream's to serve."""
    now, state = context.current(), arguments.get("state_dict")
    is_neurons = wrappers.is_a(model, "optimum", "NeuronModelMixin")
    if now.delegates(folder) or arguments.get("distributed_checkpoint") or is_neurons or trainers.on_sagemaker():
        return False
    try:
        claim = claiming.claim(model)
    except claiming.UnknownWrapperError:
        if state is None:
            raise
        return False
    size = arguments.get("max_shard_size")
    limit = all_options.parse(max_shard_size=size).max_shard_bytes if size and claim.is_split else None
    options = options._replace(dtype=None, max_shard_bytes=limit or options.max_shard_bytes)
    if not claim.is_split:  # upstream writes it, by its own arguments
        options = options._replace(max_shard_bytes=None)
    exporter = _PretrainedExporter(upstream, model, folder, arguments)
    job = SaveJob(model, Path(folder).absolute(), options, exporter, claim, optimizer=_optimizer_of(model))
    if now.kind is Kind.OVERRIDE:
        return _save_for_an_override(now, job, arguments)
    if id(model) not in _fully_tuned and not wrappers.has_adapter(model):  # it may be the base of an adapter there
        exporter.spared = folders.present(job.folder, folders.ADAPTER_ENTRIES)
    is_beyond_us = claim.unclaimed or claim.error
    if not (claim.is_split or is_beyond_us) and _is_an_adapter(job):
        return _save_an_adapter(job)
    if claim.backend is offloaded and exporter.may_write and offloaded.sources_in(model, job.folder):
        exporter.verdict = FIXED  # upstream writes, but into a stage
        engine.save(job)
        return True
    if not claim.is_split or (is_beyond_us and state is not None):
        return _save_as_on_stock(upstream, job, folder, arguments)
    if is_beyond_us:
        engine.save(job, session_of(claim, options))
        return True
    return _save_sharded(job, claim.inventory(model), arguments) or _save_as_on_stock(upstream, job, folder, arguments)


def _optimizer_of(model: nn.Module) -> object:
    """Returns that of the Trainer which has trained the model. One of another model has none of its parameters."""
    return trainers.optimizer_of(_trainers.get(id(wrappers.bare(model))))


def _is_an_adapter(job: SaveJob) -> bool:
    return isinstance(job.source, nn.Module) and wrappers.has_adapter(job.source) and not job.exporter.is_override


def _save_an_adapter(job: SaveJob) -> bool:
    """On this rank alone, which has the tensors. PEFT would leave out what was unfrozen, and what a merge needs."""
    exporter, model = job.exporter, job.source
    if not exporter.may_write or exporter.callers_state == {}:  # with that, the caller wants the side files alone
        return False
    if job.claim.is_split and isinstance(model, nn.Module):  # gathered just now
        exporter.callers_state = model.state_dict()
    exporter.given = None if exporter.callers_state is None else {}
    engine.save(job)
    return True


def _save_as_on_stock(upstream: Callable, job: SaveJob, folder: Folder, arguments: Mapping[str, Any]) -> bool:
    """Upstream writes the tensors that this rank has. What would then load in their place is cleared away."""
    model, is_partial = job.source, arguments.get("state_dict") is not None
    assert isinstance(model, nn.Module)
    copies = None if job.claim.is_split else state_dicts.safe_to_write(model, arguments.get("state_dict"))
    if copies is not None:
        arguments = {**arguments, "state_dict": copies}
    now = context.current()
    # A resume still needs a checkpoint's own weights.
    is_a_checkpoint = (job.folder / RECORD).exists() or (now.kind is Kind.CHECKPOINT and now.folder == job.folder)
    if not job.exporter.may_write or folders.entry_point(job.folder) is None or is_a_checkpoint:
        if copies is not None:
            upstream(model, folder, **arguments)
        return copies is not None
    with InPlace(job.folder) as place:
        upstream(job.source, folder, **arguments)
    place.finish(None, is_partial, job.exporter.spared)
    return True


def _save_for_an_override(now: Context, job: SaveJob, arguments: Mapping[str, Any]) -> bool:
    """The save that called the override has gathered the model already. This call is staged, on its rank alone."""
    model: Any = job.source
    exporter = job.exporter
    exporter.spared = now.written()
    wants_side_files = job.claim.is_plain and exporter.callers_state == {}
    if job.claim.unclaimed or exporter.is_override or wants_side_files:
        return False
    if job.claim.is_split and now.trainer is not None and _is_the_trainers_model(model, now.trainer):
        model = now.trainer.model  # the twin, which the override has reached round
    elif job.claim.is_split:  # another model, such as a teacher
        return _save_sharded(job, job.claim.inventory(model), arguments)
    if now.trainer is not None and job.folder == now.folder:
        exporter.may_write = now.trainer.args.should_save
    if exporter.may_write:
        exporter.is_streamable = False
        if arguments.get("state_dict") is None:
            now.require_current()
        else:
            exporter.given = {}
        step = None if now.trainer is None else now.trainer.state.global_step
        optimizer = trainers.optimizer_of(now.trainer)
        engine.save(SaveJob(model, job.folder, job.options, exporter, claiming.claim(model), step, optimizer))
    return True


def _is_the_trainers_model(model: nn.Module, trainer: Any) -> bool:
    return twins.is_twin(trainer.model) and wrappers.bare(trainer.model_wrapped) is model


def _save_sharded(job: SaveJob, inventory: Inventory, arguments: Mapping[str, Any]) -> bool:
    exporter, state = job.exporter, arguments.get("state_dict")
    if state is None and _is_gathered(inventory):
        return _is_an_adapter(job) and _save_an_adapter(job)
    if state is not None and not state_dicts.is_the_models_own(inventory, state):
        exporter.given, lost = state_dicts.shards_in(inventory, state)
        if lost:
            raise SaveError(
                f"Could not save to {job.folder}: state_dict holds {lost}. The folder is untouched. Call "
                "save_pretrained() on every rank without it, or pass accelerator.get_state_dict(model)."
            )
    session, is_empty = session_of(job.claim, job.options), state is not None and not state
    if is_empty and session.rank != 0:  # a gather has left this rank out
        exporter.may_write = False
    is_collective = trainers.is_cut_by_transformers(job.source)  # on stock, whatever it is given
    if is_collective or not _writer_has_the_tensors(job, session, "state_dict" in arguments and state is None):
        engine.save(job, session)
    elif state is None or not exporter.may_write:
        job.folder.mkdir(parents=True, exist_ok=True)
    elif is_empty:  # the caller wants the side files alone
        return False
    else:
        engine.save(job, Session(session.rank))
    return True


def _is_gathered(inventory: Inventory) -> bool:
    """As inside `GatheredParameters` or `summon_full_params`, or for an adapter that ZeRO-3 keeps gathered."""
    names = planning.of_adapters(inventory) if wrappers.has_adapter(inventory.twin) else inventory.weights
    return all(inventory.weights[name].is_gathered or not inventory.weights[name].is_split for name in names)


def _writer_has_the_tensors(job: SaveJob, session: Session, was_passed_none: bool) -> bool:
    """Then the ranks do not meet. One that was passed None is told so by the gather, or else by rank 0."""
    assert job.claim.model is not None
    has_its_own = job.exporter.given == {}
    may_be_left_out = was_passed_none and session.rank != 0
    is_told = _gathered_elsewhere.pop(id(wrappers.bare(job.claim.model)), None) is not None and may_be_left_out
    word = session.pass_word(has_its_own, listens=may_be_left_out and not is_told)
    return has_its_own or (may_be_left_out and word is not False)


def session_of(claim: Claim, options: Options) -> Session:
    """Without a Trainer. On XLA this first runs the pending graph, as every rank must."""
    timeout = options.timeout or TIMEOUT_SECONDS
    if claim.model is None or not any(parameter.device.type == "xla" for parameter in claim.model.parameters()):
        return finding.in_process_group(timeout)
    xla.settle()
    return finding.on_xla(*xla.place(), timeout)
