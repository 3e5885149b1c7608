"""A head that no longer shares the embeddings' tensor, as after a merge. transformers 4 would tie it again."""

from __future__ import annotations

import contextlib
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


def untie_the_config(claim: Claim) -> None:
    """Makes an unsharded model's config agree with its tensors, before it is saved."""
    model: Any = None if claim.model is None else wrappers.bare(claim.model)
    if not (transformers.__version__.startswith("4.") and claim.is_plain and _has_parted(model)):
        return
    from hfsavefix.saving.plan import untying

    weights, copy = inventories.without_twin(model).weights, twin.build(model)
    try:
        if not untying.parted(model, weights):
            return
    except SaveError:  # the model cannot be built, so nothing shows that the loader would tie them
        return
    if _unties_only_the_head(copy, weights):
        for live, untied in zip(model.modules(), copy.modules()):
            if hasattr(config := vars(live).get("config"), "tie_word_embeddings"):
                vars(config)["tie_word_embeddings"] = vars(untied)["config"].tie_word_embeddings
    elif not context.current().is_checkpoint:  # a resume loads into this very model
        raise SaveError(
            f"this {type(model).__name__}'s head differs from its embeddings, but its config ties them, and cannot "
            "untie only those. Nothing was saved. In place of merge_and_unload(), call hfsavefix.save(model, path, "
            "merge_lora=True). Or keep these weights with torch.save(model.state_dict(), path)"
        )


def _unties_only_the_head(copy: Any, weights: dict[str, Weight]) -> bool:
    """Unties the copy's config. Returns whether the usual files would then load as this model."""
    from hfsavefix.saving.plan import ties, untying

    with contextlib.suppress(SaveError):
        _, factor = untying.untie(copy, weights)
        return factor == 1 and ties.is_remade(copy, {name: weights[name] for name in copy.state_dict()})
    return False


def _has_parted(model: Any) -> bool:
    if not wrappers.is_a(model, "transformers", "PreTrainedModel") or wrappers.has_adapter(model):
        return False
    with contextlib.suppress(AttributeError, NotImplementedError):
        first, second = model.get_input_embeddings().weight, model.get_output_embeddings().weight
        is_tied = model.config.tie_word_embeddings and not getattr(model.config, "torchscript", False)
        are_alike = first.shape == second.shape and not (first.is_meta or second.is_meta)
        return is_tied and are_alike and first is not second and not torch.equal(first, second.to(first))
    return False
