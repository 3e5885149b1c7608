"""A head that no longer shares the embeddings' tensor, as after a merge. transformers 4 would tie it again."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers

from hfsavefix import context
from hfsavefix.backends.claiming import Claim
from hfsavefix.errors import SaveError
from hfsavefix.model import inventory as inventories
from hfsavefix.model import wrappers
from hfsavefix.model.stand_ins import twin
from hfsavefix.model.tensors import Weight


@contextlib.contextmanager
def untied(claim: Claim, state: Mapping[str, Any] | None) -> Iterator[bool]:
    """Makes an unsharded model's config agree with its tensors while it is saved. Yields whether that changed it."""
    configs = _configs_to_untie(claim, state)
    for config in configs:
        vars(config)["tie_word_embeddings"] = False
    try:
        yield bool(configs)
    finally:
        for config in configs:
            vars(config)["tie_word_embeddings"] = True


def _configs_to_untie(claim: Claim, state: Mapping[str, Any] | None) -> list[Any]:
    model: Any = None if claim.model is None else wrappers.bare(claim.model)
    if not (transformers.__version__.startswith("4.") and claim.is_plain and _has_parted(model, state)):
        return []
    from hfsavefix.saving.plan import untying

    weights, copy = inventories.without_twin(model).weights, twin.build(model)
    try:
        if not untying.parted(model, weights):
            return []
    except SaveError:  # the model cannot be built, so nothing shows that the loader would tie them
        return []
    if _unties_only_the_head(copy, weights):
        configs = (vars(module).get("config") for module in model.modules())
        return [config for config in configs if getattr(config, "tie_word_embeddings", False)]
    if context.current().is_checkpoint:  # a resume loads into this very model
        return []
    raise SaveError(
        f"this {type(model).__name__}'s head and embeddings differ, but the loader would tie them, and its config "
        "cannot untie only those. Nothing was saved. In place of merge_and_unload(), save the adapter, or call "
        "hfsavefix.save(model, path, merge_lora=True). Or keep these weights with torch.save(model.state_dict(), path)"
    )


def _unties_only_the_head(copy: Any, weights: dict[str, Weight]) -> bool:
    """Unties the copy's config. Returns whether the usual files would then load as this model."""
    from hfsavefix.saving.plan import ties, untying

    with contextlib.suppress(SaveError):
        _, factor = untying.untie(copy, weights)
        return factor == 1 and ties.is_remade(copy, {name: weights[name] for name in copy.state_dict()})
    return False


def _has_parted(model: Any, state: Mapping[str, Any] | None) -> bool:
    """Returns whether a table that should be the input embeddings has other values in what is being saved."""
    if not wrappers.is_a(model, "transformers", "PreTrainedModel") or wrappers.has_adapter(model):
        return False
    paths = {id(module): path for path, module in model.named_modules()}

    def table_of(layer: Any) -> torch.Tensor:
        return layer.weight if state is None else state[f"{paths[id(layer)]}.weight"]

    with contextlib.suppress(AttributeError, NotImplementedError, KeyError):
        first = table_of(model.get_input_embeddings())
        return any(_differ(first, table_of(layer)) for layer in _sharing_the_embeddings(model))
    return False


def _sharing_the_embeddings(model: Any) -> Iterator[Any]:
    if not model.config.tie_word_embeddings or getattr(model.config, "torchscript", False):
        return
    yield model.get_output_embeddings()
    if model.config.is_encoder_decoder:
        yield model.get_encoder().embed_tokens
        yield model.get_decoder().embed_tokens


def _differ(first: torch.Tensor, second: torch.Tensor) -> bool:
    are_alike = first.shape == second.shape and not (first.is_meta or second.is_meta)
    return are_alike and first is not second and not torch.equal(first, second.to(first))
