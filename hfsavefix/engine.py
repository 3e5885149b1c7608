"""The one sequence that every save and recovery runs: claim, plan, transfer and write, verify, publish."""

from __future__ import annotations

import collections
import contextlib
import shutil
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from torch import nn

from hfsavefix import writers
from hfsavefix.backends import claiming, rescue, whole
from hfsavefix.backends.claiming import Claim
from hfsavefix.errors import SaveError, describe, some
from hfsavefix.formats.fingerprints import FIXED, UNKNOWN
from hfsavefix.job import SaveJob, Writes
from hfsavefix.log import logger
from hfsavefix.model import fetching, schedule, wrappers
from hfsavefix.model.inventory import Inventory
from hfsavefix.plan import assembly, completeness, dtypes, merging, planning
from hfsavefix.plan.planning import Files, Plan
from hfsavefix.ranks.agreement import AgreedError, Ranks, RanksMissingError
from hfsavefix.storage import disk, publish, staging, verify
from hfsavefix.storage.staging import Stage
from hfsavefix.storage.verify import Written
from hfsavefix.storage.writer import Parts, Writer, write_index

Report = tuple[dict[str, str], list[str]]  # of one writer: its files' digests, and the tensors that are not finite


def save(job: SaveJob) -> None:
    with reported(job.folder):
        with job.ranks.attempt(job.folder) as is_nested:
            claim = Claim() if job.model is None else claiming.claim(job.model)
            if job.options.merge_lora and isinstance(job.source, nn.Module):
                merging.require_mergeable(wrappers.bare(job.source))
                if claim.unclaimed:
                    raise SaveError(f"hfsavefix does not handle {claim.unclaimed.way}. {merging.OFFLINE}")
            if job.ranks.size > 1 and (claim.is_split or job.needs_all_ranks):
                if is_nested:
                    raise RanksMissingError(
                        "this rank is in the middle of another save, and the ranks can only do one at a time. In a "
                        "signal handler, set a flag, and save from a callback"
                    )
                return _run_or_rescue(job, claim, job.ranks)
        return _run_or_rescue(job, claim, Ranks(job.ranks.rank))  # a whole model needs no other rank


@contextlib.contextmanager
def reported(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        retry = "" if isinstance(error, RanksMissingError) else " Mend the cause, or save to another folder."
        raise SaveError(
            f"Could not save to {folder}: {describe(error).rstrip('.')}. The model in memory is intact.{retry}"
        ) from error


def _run_or_rescue(job: SaveJob, claim: Claim, ranks: Ranks) -> None:
    try:
        with ranks.together(job.channel), contextlib.ExitStack() as cleanup:
            _run(job, claim, ranks, cleanup)
    except AgreedError as error:
        if not claim.is_split or job.model is None:
            raise
        outcome = rescue.attempt(claim, job.model, [job.rescue_in or job.folder, job.folder], job.step, ranks)
        raise SaveError(f"{str(error).rstrip('.')}. {outcome}".strip()) from error


def _run(job: SaveJob, claim: Claim, ranks: Ranks, cleanup: contextlib.ExitStack) -> None:
    started = time.perf_counter()
    stage, first_stage = writers.elect_publishers(job, ranks, cleanup)
    if first_stage is None:  # the model is whole, and another rank writes it
        if job.upstream and _upstream_goes_first(job, claim):
            job.upstream.save(job.folder)
        elif job.stand_by:
            job.stand_by(None)
        return
    inventory = job.source if isinstance(job.source, Inventory) else claim.inventory(job.source)
    if inventory.placeholders:
        raise verify.refuse(inventory.placeholders)
    if job.options.merge_lora and job.model is not None:
        inventory = merging.merged(inventory)

    written = None
    if _upstream_goes_first(job, claim):
        written = _let_upstream_save(job, claim, inventory, stage, first_stage, ranks)
    if not claim.unclaimed and ranks.exchange("ours", True if stage and not written else None):
        written = _write(job, claim, inventory, stage, ranks)

    size = publish.seal(stage, written.digests, job.step) if stage and written else 0
    ranks.exchange("sealed")  # so every writer has a verified, durable copy before any is published
    if stage and written:
        if job.before_publishing:
            job.before_publishing()
        publish.publish(stage, written.is_partial)
        if written.non_finite:
            logger.warning(f"{job.folder}: NaN or infinite values were saved in {some(written.non_finite, 8)}")
        if inventory.unsigned:
            logger.warning(
                f"{job.folder}: safetensors drops the sign of a conjugate or negative view, such as "
                f"{some(inventory.unsigned)}. Call .resolve_conj().resolve_neg() on it, and save again"
            )
        seconds = time.perf_counter() - started
        logger.info(f"saved {job.folder}: {len(written.specs)} tensors, {size} bytes, {seconds:.1f} s")


def _upstream_goes_first(job: SaveJob, claim: Claim) -> bool:
    if claim.unclaimed or job.upstream is None or job.options.dtype or job.options.merge_lora:
        return claim.unclaimed is not None
    # On a sharded model, unknown code may hang or exhaust memory.
    return job.upstream.verdict == FIXED or (job.upstream.verdict == UNKNOWN and not claim.is_split)


def _let_upstream_save(
    job: SaveJob, claim: Claim, inventory: Inventory, stage: Stage | None, first_stage: Path, ranks: Ranks
) -> Written | None:
    """Returns None where that leaves no complete model, and we can write one."""
    if job.upstream is None:
        raise SaveError(f"hfsavefix does not handle {claim.unclaimed and claim.unclaimed.way}")
    try:
        job.upstream.save(stage.path if stage else staging.path_in(first_stage))  # all ranks name one folder
        has_finished = True
    except Exception:
        if claim.unclaimed:
            raise
        has_finished = False  # if the cause lasts, our own attempt reports it
    ranks.exchange("upstream")
    if stage is None:
        if not (first_stage / staging.OWNER).exists():  # on another disk than the writer's
            shutil.rmtree(first_stage, ignore_errors=True)
        return None
    stage.adopt_strays()
    if claim.unclaimed:
        written = _inspect(job, inventory, stage)
        if not written.specs and ranks.rank != ranks.writers[0]:  # upstream writes these on one node only
            return None
        completeness.of_unclaimed(inventory, written, stage, claim.unclaimed, job.options.dtype)
        return written
    with contextlib.suppress(SaveError):
        written = _inspect(job, inventory, stage)
        if has_finished and completeness.holds_the_model(inventory, written, stage, job.writes is Writes.PLAINLY):
            return written
    return None


def _write(job: SaveJob, claim: Claim, inventory: Inventory, stage: Stage | None, ranks: Ranks) -> Written | None:
    plan = _plan(job, claim, inventory, stage) if stage else Plan()
    plan, folder = writers.share_out(plan, inventory, job, stage, ranks)
    routes = schedule.agree_on([share.batches for share in plan.shares], inventory.weights, ranks)
    share = plan.shares[ranks.writers.index(ranks.rank) if ranks.writes and len(plan.shares) > 1 else 0]
    reading = contextlib.nullcontext() if job.model is None else claim.reading(job.model, ranks)
    with ranks.bracket(reading):
        outputs = assembly.outputs(share.steps, inventory, fetching.stream(routes, inventory.weights, ranks))
        if job.only_reads and share.files:
            collections.deque(outputs, maxlen=0)
            return None
        if folder and share.files:
            report = _stream(outputs, folder, share.files, job.progress and stage is not None)
        else:
            report, tensors = None, {name: tensor for parts in outputs for name, tensor in parts}
    reports = [report] if len(routes) == 1 else list(ranks.exchange("written", report).values())
    if stage is None:
        if job.stand_by:
            job.stand_by(inventory.filled({}) if claim.is_split else None)
        return None
    if plan.files:
        return _verify(job, plan, stage, reports)
    job.write(stage, *(inventory.with_state(tensors) if share.steps else (inventory.sharing, None)))
    stage.adopt_strays()
    return _inspect(job, inventory, stage)


def _plan(job: SaveJob, claim: Claim, inventory: Inventory, stage: Stage) -> Plan:
    stage.clear()
    if job.writes is Writes.PLAINLY:
        plan = planning.streamed(inventory, job.options, job.file_name, stage.path, partial(job.write, stage))
        if plan:
            return plan
        stage.clear()
    is_ready = claim.backend is whole and not job.options.dtype and not inventory.needs_copies
    if is_ready or job.writes is Writes.FROM_ELSEWHERE:
        return Plan()
    return planning.gathered(inventory, job.options, job.wants_base)


def _stream(outputs: Iterator[Parts], folder: Path, files: Files, progress: bool) -> Report:
    with Writer(folder, files, progress) as writer:
        for parts in outputs:
            writer.put(parts)
            del parts
    for file in files:
        disk.sync(folder / file)  # only its own host can
    return {file: str(digest) for file, digest in writer.digests.items()}, list(writer.non_finite)[:1000]


def _verify(job: SaveJob, plan: Plan, stage: Stage, reports: Sequence[Report | None]) -> Written:
    if len(plan.files) > 1:
        write_index(stage.path, plan.files)
    verify.matches(stage.path, plan.outputs)
    dtypes.align_config(stage.path, plan.outputs.values(), job.options.dtype)
    written = Written(plan.outputs)
    for digests, non_finite in filter(None, reports):
        written.digests.update({stage.path / file: digest for file, digest in digests.items()})
        written.non_finite += non_finite
    return written


def _inspect(job: SaveJob, inventory: Inventory, stage: Stage) -> Written:
    """Check files that another writer has written."""
    is_stock = job.writes in (Writes.PLAINLY, Writes.AS_STOCK) and planning.saves_as_stock(inventory.twin)
    written = verify.written_by_upstream(stage, inventory.shapes, is_stock)
    written.is_partial = not is_stock and completeness.is_partial(inventory, written)
    with contextlib.suppress(SaveError):  # an override's config.json need not be JSON
        dtypes.align_config(stage.path, written.specs.values(), job.options.dtype)
    return written
