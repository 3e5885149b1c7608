"""Who does what in one save. A publisher owns a stage; the ranks that it has seen there may write files into it."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path

from hfsavefix.log import logger
from hfsavefix.ranks import disks
from hfsavefix.saving.request import Destination, SaveRequest
from hfsavefix.storage.in_place import InPlace
from hfsavefix.storage.staging import Stage


@dataclasses.dataclass(frozen=True)
class Roles:
    publishers: tuple[int, ...]  # one for each filesystem and folder; none if a rank outside this session writes
    writers: tuple[int, ...]  # the publishers, each of which writes everything; or one and those who share its work

    @property
    def coordinator(self) -> int:
        return min(self.publishers, default=0)


@contextlib.contextmanager
def elected(request: SaveRequest) -> Iterator[tuple[Roles, Destination]]:
    """Collective. Yields the roles and this rank's destination: its own if it publishes, else the coordinator's."""
    session, folder = request.session, request.folder
    stage, node = Stage(folder), session.rank - _local_rank()
    offer = [node, str(folder), stage.root.name] if request.may_write else None
    stages = dict(session.step("candidates", offer, _first_on_each_node))
    publishers = list(stages)
    is_in_place = request.is_override or not stages
    destination: Destination = InPlace(folder) if is_in_place else stage
    with contextlib.ExitStack() as owned:
        if session.rank in stages:
            owned.enter_context(destination)
        if not is_in_place:
            publishers = disks.find(session, publishers, lambda rank: os.path.exists(folder / stages[rank])).firsts
        if session.rank not in publishers and not is_in_place:
            owned.close()
            destination = Stage(folder, stages[publishers[0]])
        yield Roles(tuple(publishers), tuple(publishers)), destination


def _first_on_each_node(offers: dict[int, list]) -> list[tuple[int, str]]:
    first = {(node, folder): (rank, stage) for rank, (node, folder, stage) in reversed(offers.items())}
    return sorted(first.values())


def _local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def with_more_writers(request: SaveRequest, roles: Roles, stage: Path, most: int) -> Roles:
    """Collective. Adds ranks that prove, each with a file, that they can write into the coordinator's `stage`."""
    session = request.session
    if request.options.writers:  # evenly spaced, and so on as many nodes as can be
        spaced = {(roles.coordinator + number * session.size // most) % session.size for number in range(most)}
        is_candidate = session.rank in spaced
    else:
        is_candidate = os.environ.get("LOCAL_RANK") == "0"
    proof = None
    if is_candidate and session.rank != roles.coordinator:
        with contextlib.suppress(OSError):
            (stage / f".writer-{session.rank}").write_bytes(b"")
            proof = f".writer-{session.rank}"

    def choose(proofs: dict[int, str]) -> list[int]:
        chosen = [roles.coordinator, *(rank for rank, name in proofs.items() if _can_rename(stage / name))][:most]
        if request.options.writers and len(chosen) < most:
            logger.warning(
                f"{request.folder}: {len(chosen)} of {most} writers see this folder and can write the model"
            )
        return chosen

    return Roles(roles.publishers, tuple(session.step("writers", proof, choose, roles.coordinator)))


def _can_rename(proof: Path) -> bool:
    """Tries to rename another rank's file, as publishing will. Some shared mounts refuse that for another host."""
    try:
        proof.replace(proof.with_suffix(".moved"))
    except OSError:
        return False
    return True
