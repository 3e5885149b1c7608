"""The one sequence that every save and recovery runs: claim, plan, transfer and write, verify, publish."""

from __future__ import annotations

import contextlib
import shutil
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from hfsavefix.backends import claiming, rescue, whole
from hfsavefix.backends.claiming import Claim
from hfsavefix.errors import SaveError, describe, some
from hfsavefix.formats.fingerprints import FIXED, UNKNOWN
from hfsavefix.job import SaveJob, Writes
from hfsavefix.log import logger
from hfsavefix.model import fetching
from hfsavefix.model.inventory import Inventory
from hfsavefix.model.tensors import Tensors
from hfsavefix.plan import completeness, dtypes, planning
from hfsavefix.plan.planning import Plan
from hfsavefix.ranks.agreement import AgreedError, Ranks, RanksMissingError
from hfsavefix.storage import publish, staging, verify
from hfsavefix.storage.staging import Stage
from hfsavefix.storage.verify import Written
from hfsavefix.storage.writer import Writer


def save(job: SaveJob) -> None:
    with reported(job.folder):
        with job.ranks.attempt(job.folder) as is_nested:
            claim = Claim() if isinstance(job.source, Inventory) else claiming.claim(job.source)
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
        with ranks.together(), contextlib.ExitStack() as cleanup:
            _run(job, claim, ranks, cleanup)
    except AgreedError as error:
        if not claim.is_split or isinstance(job.source, Inventory):
            raise
        outcome = rescue.attempt(claim, job.source, [job.rescue_in or job.folder, job.folder], job.step, ranks)
        raise SaveError(f"{str(error).rstrip('.')}. {outcome}".strip()) from error


def _run(job: SaveJob, claim: Claim, ranks: Ranks, cleanup: contextlib.ExitStack) -> None:
    started = time.perf_counter()
    stage, first_stage = _elect_writers(job, ranks, cleanup)
    if first_stage is None:  # the model is whole, and another rank writes it
        if job.upstream and _upstream_goes_first(job, claim):
            job.upstream.save(job.folder)
        elif job.stand_by:
            job.stand_by(None)
        return
    inventory = job.source if isinstance(job.source, Inventory) else claim.inventory(job.source)
    if inventory.placeholders:
        raise verify.refuse(inventory.placeholders)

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


def _elect_writers(job: SaveJob, ranks: Ranks, cleanup: contextlib.ExitStack) -> tuple[Stage | None, Path | None]:
    """One for each filesystem: a candidate that sees an earlier one's stage withdraws. Gives the first stage too."""
    ranks.writers = list(ranks.exchange("candidates", True if job.may_write else None))
    stage = cleanup.enter_context(Stage(job.folder)) if ranks.writes else None
    names = ranks.exchange("stages", stage.root.name if stage else None)
    is_alone = stage and not any((job.folder / name).exists() for rank, name in names.items() if rank < ranks.rank)
    ranks.writers = list(ranks.exchange("writers", True if is_alone else None))
    return (stage if is_alone else None), next((job.folder / name for name in names.values()), None)


def _upstream_goes_first(job: SaveJob, claim: Claim) -> bool:
    if claim.unclaimed or job.upstream is None or job.options.dtype:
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
    requests = fetching.agree_on(plan.requests, inventory.weights, ranks)
    reading = contextlib.nullcontext() if isinstance(job.source, Inventory) else claim.reading(job.source, ranks)
    with ranks.bracket(reading):
        batches = fetching.stream(requests, inventory.weights, plan.inputs, ranks, reuses_memory=bool(plan.files))
        if stage and plan.files:
            return _stream(job, plan, batches, stage)
        tensors = {name: tensor for batch in batches for name, tensor in batch.items()}
    if stage is None:
        if job.stand_by:
            job.stand_by(inventory.filled({}) if claim.is_split else None)
        return None
    job.write(stage, *(inventory.with_state(tensors) if plan.inputs else (inventory.sharing, None)))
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


def _stream(job: SaveJob, plan: Plan, batches: Iterator[Tensors], stage: Stage) -> Written:
    with Writer(stage.path, plan.files, job.progress) as writer:
        for steps in plan.batches:
            fetched = next(batches)
            if any(step.convert for step in steps):
                writer.wait()  # release the last batch first: at most three copies are ever alive
            writer.put({name: tensor for step in steps for name, tensor in step.apply(fetched).items()})
            del fetched
    verify.matches(stage.path, plan.outputs)
    dtypes.align_config(stage.path, plan.outputs.values(), job.options.dtype)
    return Written(plan.outputs, writer.non_finite, {path: str(digest) for path, digest in writer.digests.items()})


def _inspect(job: SaveJob, inventory: Inventory, stage: Stage) -> Written:
    """Check files that another writer has written."""
    is_stock = job.writes in (Writes.PLAINLY, Writes.AS_STOCK) and planning.saves_as_stock(inventory.twin)
    written = verify.written_by_upstream(stage, inventory.shapes, is_stock)
    written.is_partial = not is_stock and completeness.is_partial(inventory, written)
    with contextlib.suppress(SaveError):  # an override's config.json need not be JSON
        dtypes.align_config(stage.path, written.specs.values(), job.options.dtype)
    return written
