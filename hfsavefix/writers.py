"""Which ranks write. A publisher owns a stage; the ranks that it has seen in that stage may write files into it."""

from __future__ import annotations

import contextlib
import os
import tempfile
import zlib
from functools import partial
from pathlib import Path

from hfsavefix.job import SaveJob
from hfsavefix.log import logger
from hfsavefix.model.inventory import Inventory
from hfsavefix.plan import layout, planning
from hfsavefix.plan.planning import Plan
from hfsavefix.ranks.agreement import Ranks
from hfsavefix.storage import staging
from hfsavefix.storage.staging import Stage


def elect_publishers(job: SaveJob, ranks: Ranks, cleanup: contextlib.ExitStack) -> tuple[Stage | None, Path | None]:
    """One for each filesystem: a candidate that sees an earlier one's stage withdraws. Gives the first stage too."""
    ranks.writers = list(ranks.exchange("candidates", True if job.may_write else None))
    stage = cleanup.enter_context(Stage(job.folder)) if ranks.writes else None
    names = ranks.exchange("stages", stage.root.name if stage else None)
    is_alone = stage and not any((job.folder / name).exists() for rank, name in names.items() if rank < ranks.rank)
    ranks.writers = list(ranks.exchange("writers", True if is_alone else None))
    return (stage if is_alone else None), next((job.folder / name for name in names.values()), None)


def share_out(
    plan: Plan, inventory: Inventory, job: SaveJob, stage: Stage | None, ranks: Ranks
) -> tuple[Plan, Path | None]:
    """Collective. Spreads the publisher's plan over more writers. Gives the folder into which this rank writes."""
    folder = stage.path if stage else None
    if not ranks.has_process_group or len(ranks.writers) > 1:
        return plan, folder
    # A backend's own gather brings whole tensors, or the whole model, to every writer's node.
    can_share = plan.files and not any(weight.gather for weight in inventory.weights.values())
    most = min(job.options.writers or len(plan.files), ranks.size) if can_share else 1
    offer: list | None = [stage.root.name, most, bool(job.options.writers)] if stage and most > 1 else None
    offers = ranks.exchange("offer", offer)
    if not offers:
        return plan, folder
    ((publisher, (root, most, is_asked_for)),) = offers.items()
    folder = staging.path_in(job.folder / root)
    if is_asked_for:  # evenly spaced, and so on as many nodes as can be
        is_candidate = ranks.rank in {(publisher + number * ranks.size // most) % ranks.size for number in range(most)}
    else:
        is_candidate = os.environ.get("LOCAL_RANK") == "0"
    if is_candidate and not stage:
        plan = _volunteer(inventory, job, folder / _proof(ranks.rank))
    digests = ranks.exchange("volunteers", _digest(plan) if plan.files else None)
    chosen = None
    if stage:
        others = [rank for rank in digests if rank != publisher and _has_proved(folder / _proof(rank))]
        chosen = [publisher, *(rank for rank in others if digests[rank] == digests[publisher])][:most]
        if is_asked_for and len(chosen) < most:
            logger.warning(f"{job.folder}: {len(chosen)} of {most} writers see this folder and can write the model")
    (chosen,) = ranks.exchange("chosen", chosen).values()
    if ranks.rank in chosen:
        plan = planning.shared_out(plan.shares[0].steps, inventory, job.options, job.file_name, len(chosen))
    (count,) = ranks.exchange("shares", len(plan.shares) if stage else None).values()
    ranks.writers = chosen[:count]
    return (plan, folder) if ranks.writes else (Plan(), None)


def _proof(rank: int) -> str:
    return f".writer-{rank}"


def _volunteer(inventory: Inventory, job: SaveJob, proof: Path) -> Plan:
    """Plan the weights as the publisher has, and leave a file in its stage."""
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory() as scratch:
        if proof.parent.is_dir():
            write = partial(layout.save_weights, Path(scratch))
            if plan := planning.streamed(inventory, job.options, job.file_name, Path(scratch), write):
                proof.write_bytes(b"")
                return plan
    return Plan()


def _has_proved(proof: Path) -> bool:
    """Publishing will rename that rank's files, which some shared mounts refuse to do for another host."""
    moved = proof.with_suffix(".moved")
    try:
        os.replace(proof, moved)
    except OSError:
        return False
    finally:
        for path in (proof, moved):
            with contextlib.suppress(OSError):
                path.unlink()
    return True


def _digest(plan: Plan) -> int:
    return zlib.crc32(repr([list(plan.files), [(s.inputs, s.outputs) for s in plan.shares[0].steps]]).encode())
