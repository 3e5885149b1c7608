"""W&B and DVCLive save the model through a second Trainer, in a callback, from rank 0 alone."""

from __future__ import annotations

import contextlib
import traceback
from pathlib import Path

from hfsavefix import trainers
from hfsavefix.backends import claiming
from hfsavefix.frontends.save_model import Call
from hfsavefix.log import logger
from hfsavefix.ranks.agreement import RanksMissingError
from hfsavefix.ranks.rendezvous import RendezvousRanks
from hfsavefix.trainers import Folder

GRACE_SECONDS = 3.0


def save(call: Call, output_dir: Folder | None) -> bool:
    """Returns False if the model is not sharded."""
    if not claiming.claim(trainers.model_of(call.trainer)).is_split:
        return False
    given = trainers.target(call.trainer, output_dir)
    if _all_ranks_are_here(call):
        call.export(given)
        return True
    Path(given).mkdir(parents=True, exist_ok=True)
    logger.warning(
        f"no weights were written to {Path(given).absolute()}: another Trainer sharded this model, and one rank "
        "cannot gather it. Call save_model() on that Trainer, on every rank."
    )
    return True


def _all_ranks_are_here(call: Call) -> bool:
    ranks = trainers.all_ranks(call.trainer, GRACE_SECONDS)
    if isinstance(ranks, RendezvousRanks):  # a rendezvous cannot be taken back, so go by who is calling
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        return not any(name.startswith(("transformers.integrations", "dvclive")) for name in callers)
    # On a channel of its own, so that this rank is not paired with the others' next real save.
    with contextlib.suppress(RanksMissingError), ranks.together("second trainer"):
        return True
    return False
