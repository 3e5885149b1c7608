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


def untie_the_config(claim: Claim) -> None:
    """Makes an unsharded model's config agree with its tensors, before it is saved."""
    model: Any = None if claim.model is None else wrappers.bare(claim.model)
    if not (transformers.__version__.startswith("4.") and claim.is_plain and _has_parted(model)):
        return
    from hfsavefix.saving.plan import untying

    weights, copy = inventories.without_twin(model).weights, twin.build(model)
    apart, factor = untying.untie(copy, weights)
    if factor == 1 and len({weights[names[0]] for names in apart}) == len(apart):
        for live, untied in zip(model.modules(), copy.modules()):
            if hasattr(config := vars(live).get("config"), "tie_word_embeddings"):
                vars(config)["tie_word_embeddings"] = vars(untied)["config"].tie_word_embeddings
    elif not context.current().is_checkpoint:  # a resume loads into this very model
        raise SaveError(
            f"this {type(model).__name__}'s head differs from its embeddings, but its config ties them, and cannot "
            "untie only those. Nothing was saved. In place of merge_and_unload(), call hfsavefix.save(model, path, "
            "merge_lora=True). Or keep these weights with torch.save(model.state_dict(), path)"
        )


def _has_parted(model: Any) -> bool:
    if not wrappers.is_a(model, "transformers", "PreTrainedModel") or wrappers.has_adapter(model):
        return False
    with contextlib.suppress(AttributeError, NotImplementedError):
        first, second = model.get_input_embeddings().weight, model.get_output_embeddings().weight
        is_tied = model.config.tie_word_embeddings and not getattr(model.config, "torchscript", False)
        are_alike = first.shape == second.shape and not (first.is_meta or second.is_meta)
        return is_tied and are_alike and first is not second and not torch.equal(first, second.to(first))
    return False
