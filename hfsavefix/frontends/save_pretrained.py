"""A script's own `model.save_pretrained`, transformers' or PEFT's, on a sharded model."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from hfsavefix import options as all_options
from hfsavefix import trainers
from hfsavefix.backends import claiming
from hfsavefix.errors import SaveError
from hfsavefix.formats.fingerprints import FAULTY
from hfsavefix.frontends import direct, models
from hfsavefix.job import Upstream, Writes
from hfsavefix.model import wrappers
from hfsavefix.model.stand_ins import twin
from hfsavefix.model.tensors import Tensors
from hfsavefix.options import Options
from hfsavefix.plan import planning
from hfsavefix.ranks.agreement import RanksMissingError
from hfsavefix.storage import staging
from hfsavefix.storage.staging import Stage

# The others wait longer: if rank 0 has called alone, it gives up in time to join their next save.
FIRST_RANK_WAITS_SECONDS, OTHERS_WAIT_SECONDS = 8, 12
# With only these, upstream would write the files that we stream.
_STREAMED_WITH = {"safe_serialization": True, "save_original_format": True, "push_to_hub": False, "variant": None}
_NO_MATTER = ("max_shard_size", "save_function", "token", "save_peft_format")
_LIBRARIES = ("hfsavefix", "wrapt", "torch", "transformers", "peft")


def is_left_to_upstream(model: nn.Module, folder: str | os.PathLike[str], arguments: Mapping[str, Any]) -> bool:
    is_part_of_a_save = twin.is_twin(model) or staging.PREFIX in os.fspath(folder)
    if is_part_of_a_save or arguments.get("distributed_checkpoint") or trainers.on_sagemaker():
        return True
    claim = claiming.claim(models.wrapper_of(model))
    if not claim.is_split or wrappers.is_a(model, "optimum", "NeuronModelMixin"):
        return True
    state = arguments.get("state_dict")
    if claim.unclaimed or claim.error:
        return state is not None
    inventory = claim.inventory(model)
    if state is not None:
        return not state or not direct.not_weights(inventory, state)  # empty, as on the ranks that a gather left out
    names = planning.of_adapters(inventory) if wrappers.has_adapter(model) else inventory.weights
    return all(inventory.weights[name].is_gathered or not inventory.weights[name].is_split for name in names)


def save(
    upstream: Callable,
    model: nn.Module,
    folder: str | os.PathLike[str],
    arguments: Mapping[str, Any],
    options: Options,
) -> None:
    settings = {name: value for name, value in arguments.items() if name not in ("state_dict", "is_main_process")}
    if (state := arguments.get("state_dict")) is not None:
        _require_the_models_own(model, folder, state)

    def write(stage: Stage, whole: Any, state: Tensors | None) -> None:
        # An override has run already, on the live model.
        method = whole.save_pretrained if planning.saves_as_stock(model) else trainers.rebound(upstream, whole)
        method(str(stage.path), **models.given(state), **settings)

    ranks = models.ranks_of(model, FIRST_RANK_WAITS_SECONDS)
    ranks.timeout = OTHERS_WAIT_SECONDS if ranks.rank else ranks.timeout
    ranks.call = "save_pretrained(), from the same line and at about the same time"
    is_plain = all(name in _NO_MATTER or value is _STREAMED_WITH.get(name, ...) for name, value in settings.items())
    size = settings.get("max_shard_size")
    limit = all_options.parse(max_shard_size=size).max_shard_bytes if size else options.max_shard_bytes
    with _unless_rank_0_has_it(ranks.rank != 0 and "state_dict" in arguments and state is None):
        models.run(
            model,
            folder,
            Options(max_shard_bytes=limit, writers=options.writers),
            write,
            ranks,
            writes=Writes.PLAINLY if is_plain else Writes.AS_STOCK,
            wants_base=settings.get("save_embedding_layers") is True,
            may_write=bool(arguments.get("is_main_process", os.environ.get("LOCAL_RANK", "0") == "0")),
            upstream=Upstream(lambda path: upstream(str(path), **arguments), FAULTY),
            channel=f"save_pretrained {os.fspath(folder)} {_call_site()}",
        )


def _require_the_models_own(model: nn.Module, folder: str | os.PathLike[str], state: Mapping[str, Any]) -> None:
    """Shards in a state dict stand for the model, unless the script has picked some of them."""
    inventory = claiming.claim(models.wrapper_of(model)).inventory(model)
    names = planning.of_adapters(inventory) if wrappers.has_adapter(model) else inventory.state or ()
    if set(names) - state.keys():
        raise SaveError(
            f"Could not save to {Path(folder).absolute()}: state_dict holds "
            f"{direct.not_weights(inventory, state)}. The folder is untouched. Call save_pretrained() on every rank "
            "without it, or pass accelerator.get_state_dict(model)."
        )


@contextlib.contextmanager
def _unless_rank_0_has_it(may_have_it: bool) -> Iterator[None]:
    """`state_dict=accelerator.get_state_dict(model)` is whole on rank 0, which needs nobody, and None elsewhere."""
    try:
        yield
    except SaveError as error:
        if not (may_have_it and isinstance(error.__cause__, RanksMissingError)):
            raise


def _call_site() -> str:
    for frame, line in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            return f"{Path(frame.f_code.co_filename).name}:{line}"
    return ""
