"""The four ways in which weights reach a folder. Each is a module, which is imported when it is first tried.

live       upstream saves an unsharded model as it is, and the result is checked
streamed   upstream writes the side files; we write the weights, a batch at a time
gathered   the publishers get whole tensors, and hand upstream's writer a twin that holds them
upstream   upstream saves a model that only it, or that it too, can put together, and the result is checked

A route's `run` is called on all ranks, and returns None on all of them if it cannot save the model.
"""

from __future__ import annotations

import dataclasses
import importlib

from torch import nn

from hfsavefix.formats.fingerprints import FIXED, UNKNOWN
from hfsavefix.model import wrappers
from hfsavefix.saving.plan import streamable
from hfsavefix.saving.request import SaveRequest, WriterKind
from hfsavefix.saving.routes.state import Save
from hfsavefix.storage.verify import Written


def choose(request: SaveRequest) -> list[str]:
    """Returns the routes to try, in order. The last one always saves the model or raises."""
    options, claim = request.options, request.claim
    if options.merge_lora and isinstance(request.source, nn.Module):
        from hfsavefix.saving.plan import merging

        merging.require_mergeable(wrappers.bare(request.source))
        merging.require_claimed(claim.unclaimed)
    if claim.unclaimed:
        return ["upstream"]
    is_streamable = request.writer is WriterKind.STREAMABLE and request.given is None
    ours = ["streamed", "gathered"] if is_streamable else ["gathered"]
    if _can_be_saved_live(request):
        return ["live"] if request.is_override else ["live", *ours]
    if request.is_override or request.given is not None:
        return ours
    # On a sharded model, unknown code may hang or exhaust memory.
    is_trusted = request.verdict == FIXED or (request.verdict == UNKNOWN and not claim.is_split)
    return ["upstream", *ours] if is_trusted and not (options.dtype or options.merge_lora) else ours


def _can_be_saved_live(request: SaveRequest) -> bool:
    """Returns True for an unsharded model, unless an option needs our writer."""
    options, model = request.options, request.source
    if not (isinstance(model, nn.Module) and request.saves_plain_models and request.claim.is_plain):
        return False
    can_be_resized = request.writer is WriterKind.STREAMABLE and streamable.is_ordinary(wrappers.bare(model))
    return not (options.dtype or options.merge_lora or (options.max_shard_bytes and can_be_resized))


def first_that_works(chosen: list[str], save: Save) -> tuple[Save, Written]:
    """Tries the routes in turn. Returns the save as the successful route saw it, and what that route has written."""
    for name in chosen:
        attempt = dataclasses.replace(save, is_live=True) if name == "live" else save
        if written := importlib.import_module(f"{__name__}.{name}").run(attempt):
            return attempt, written
    raise AssertionError("the last route always saves the model or raises")
