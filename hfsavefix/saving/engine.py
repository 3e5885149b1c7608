"""The one sequence that every save and recovery runs.

1. (all ranks) Arrive, saying what kind of save this is. Prove the backend's offsets.
2. (coordinator) Choose the route, write the side files, find the writers, send the plan.
3. (all ranks) Transfer; (writers) write.
4. (publishers) Verify, publish. (all ranks) Return or raise together.

Steps 2 and 3 are in `routes`. A model that is not sharded needs no other rank, so each runs the steps alone.
"""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from pathlib import Path

from hfsavefix import bugs, context
from hfsavefix.backends import offloaded
from hfsavefix.background import Worker
from hfsavefix.context import Kind
from hfsavefix.errors import DiskError, SaveError, describe, relayed, some
from hfsavefix.log import logger
from hfsavefix.model import wrappers
from hfsavefix.model.inventory import Inventory
from hfsavefix.ranks.session import AgreedError, RanksMissingError, Session
from hfsavefix.saving import parted_ties, proving, roles, routes
from hfsavefix.saving.request import SaveRequest
from hfsavefix.saving.routes.state import Save
from hfsavefix.storage import disk, publish, verify
from hfsavefix.storage.staging import Stage
from hfsavefix.storage.verify import Written

_PREAMBLE = "Could not save to"


def save(request: SaveRequest) -> None:
    """Saves, or raises on every rank that takes part."""
    with reported(request.folder), parted_ties.untied(request.claim, request.given.state if request.given else None):
        left_out = _run_on_the_ranks_needed(request)
    _require_side_files(left_out)


def _run_on_the_ranks_needed(request: SaveRequest) -> list[str]:
    session = request.session
    with session.saving(request.folder) as is_nested:
        if session.size > 1 and (request.claim.is_split or request.is_collective):
            if is_nested and context.current().kind is not Kind.OVERRIDE:  # which may save a second model
                raise RanksMissingError(
                    "this rank is in the middle of another save, and the ranks can only do one at a time. In a "
                    "signal handler, set a flag, and save from a callback"
                )
            return _run_or_rescue(request)
    return _run_or_rescue(dataclasses.replace(request, session=Session(session.rank)))


def _require_side_files(left_out: list[str]) -> None:
    """Raises if a side file was left out. The weights are published by now, so there is nothing to rescue."""
    now = context.current()
    if now.kind is Kind.OVERRIDE and now.left_out is not None:  # it may have more to write; its caller raises
        now.left_out.extend(left_out)
    elif left_out and not (now.is_checkpoint or now.kind is Kind.LOGGER):  # which would end the run; they warn
        raise SaveError(" ".join(left_out))


@contextlib.contextmanager
def reported(folder: Path) -> Iterator[None]:
    """Turns a failure of ours or of the disk into a `SaveError` that names the folder and the remedy."""
    try:
        yield
    except Exception as error:
        if bugs.is_theirs(error) and (isinstance(error, SaveError) or not disk.has_failed(error, folder)):
            raise
        cause: BaseException = error
        while isinstance(cause, SaveError) and cause.__cause__:
            cause = cause.__cause__
        retry = "" if isinstance(error, RanksMissingError) else " Fix the cause, or save to another folder."
        message = f"{_PREAMBLE} {folder}: {describe(error).rstrip('.')}. The model in memory is intact.{retry}"
        if str(error).startswith(_PREAMBLE):  # an override's own call of a writer has said it all
            message = str(error)
        raise relayed((DiskError if isinstance(cause, OSError) else SaveError)(message)) from error


def _run_or_rescue(request: SaveRequest) -> list[str]:
    if not request.claim.is_split or request.given is not None:
        return _run(request)
    from hfsavefix.backends import rescue  # before the save, since what fails it may fail an import too

    try:
        return _run(request)
    except AgreedError as error:
        parents = [request.options.rescue_in or request.folder, request.folder]
        outcome = rescue.attempt(request.claim, parents, request.step, request.session)
        raise relayed(SaveError(f"{str(error).rstrip('.')}. {outcome}".strip())) from error


def _run(request: SaveRequest) -> list[str]:
    """Returns, on every rank, a message for each side file that is missing from the published save."""
    session = request.session
    with session.meeting(request.call, request.folder):
        started = time.perf_counter()
        request = proving.proven(request)
        with roles.elected(request) as (elected, destination):
            chosen = session.tell("route", routes.choose(request), elected.coordinator)
            save, written = routes.first_that_works(chosen, Save(request, elected, destination))
            size = _publish(save, written)
            left_out = session.step("left out", destination.left_out or None, _each_once)
        if size is not None:
            with bugs.optional("report the save"):
                _report(save, written, size, time.perf_counter() - started)
    return left_out


def _each_once(offers: dict[int, list[str]]) -> list[str]:
    return sorted({message for messages in offers.values() for message in messages})


def _publish(save: Save, written: Written) -> int | None:
    """Returns the bytes that this rank has published, if any."""
    request, destination, size = save.request, save.destination, None
    has_files = written.specs or save.session.rank == save.roles.coordinator  # upstream may write on one node only
    publishes = save.publishes and has_files and not request.only_reads
    if publishes and isinstance(destination, Stage):
        size = _seal(save, destination, written)
    save.session.wait("sealed")  # so every publisher has a verified, durable copy before any is published
    if publishes and isinstance(destination, Stage):
        if request.before_publishing:
            request.before_publishing()
        publish.publish(destination, written.is_partial, request.spared)
    elif publishes and not isinstance(destination, Stage):
        size = destination.finish(request.step, written.is_partial, request.spared)
    return size


def _seal(save: Save, stage: Stage, written: Written) -> int:
    request, base = save.request, save.request.base_record
    if request.claim.model is not None:
        offloaded.require_sources_kept(request.claim.model, stage.folder, stage.path)
    if base is None:
        with bugs.optional("record the adapter's base"):
            if wrappers.has_adapter(save.inventory.twin):
                from hfsavefix.saving.plan import base_settings

                base = base_settings.record(save.inventory.twin, request.claim.model)
    with Worker() as worker:  # while the disk syncs
        non_finite = worker.submit(verify.non_finite, written.unread)
        size = publish.seal(stage, written.digests, request.step, _read_from(request), base)
    with bugs.optional("look for NaN in the saved weights"):
        written.non_finite += non_finite.result()
    return size


def _read_from(request: SaveRequest) -> set[Path]:
    """Returns the files that hold the tensors, unless they are a live model's."""
    weights = request.source.weights.values() if isinstance(request.source, Inventory) else ()
    return {stored.path for weight in weights for _, stored in weight.stored}


def _report(save: Save, written: Written, size: int, seconds: float) -> None:
    folder = save.request.folder
    if written.non_finite:
        logger.warning(f"{folder}: NaN or infinite values were saved in {some(written.non_finite, 8)}")
    logger.info(f"saved {folder}: {len(written.specs)} tensors, {size} bytes, {seconds:.1f} s")
