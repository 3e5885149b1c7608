"""When the save of a sharded model fails, the backend's own checkpoint may still get the weights onto disk."""

from __future__ import annotations

import contextlib
import itertools
import shlex
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

from hfsavefix.backends import whole
from hfsavefix.backends.claiming import Claim
from hfsavefix.errors import SaveError
from hfsavefix.model.stand_ins import twin
from hfsavefix.ranks.agreement import AgreedError, Ranks


def attempt(claim: Claim, model: nn.Module, parents: Iterable[Path], step: int | None, ranks: Ranks) -> str:
    """Collective. Returns a sentence that says where the checkpoint is, or why there is none."""
    if claim.backend.rescue is whole.rescue:
        return ""
    failure, earlier = "", []
    for parent in dict.fromkeys(parents):
        # Never over an earlier one, which may be the only copy.
        taken = list(itertools.takewhile(Path.exists, (_place(parent, step, number) for number in itertools.count(1))))
        earlier += taken
        try:
            place = _write(claim, model, parent, step, len(taken) + 1, ranks)
        except SaveError as error:
            failure = str(error)
            if isinstance(error, AgreedError):
                continue
            break
        way_out = f"; `hfsavefix recover {shlex.quote(str(place))} DST` turns it into a model, or says what does"
        return f"The backend's own checkpoint is in {place}{'' if claim.unclaimed else way_out}"
    kept = f"; the earlier one in {earlier[-1]} is kept" if earlier else ""
    return f"The backend's own checkpoint failed too ({failure[:300]}){kept}"


def _place(parent: Path, step: int | None, number: int) -> Path:
    return parent / (f"_rescue-step-{step or 0}" + (f"-{number}" if number > 1 else ""))


def _write(claim: Claim, model: nn.Module, parent: Path, step: int | None, number: int, ranks: Ranks) -> Path:
    place, ranks.writers = None, []
    try:
        with ranks.together("rescue"):
            number = max([1, *ranks.exchange("name", number if number > 1 else None).values()])
            ranks.writers = list(range(ranks.size))  # all of them now wait for a disk
            _place(parent, step, number).mkdir(parents=True, exist_ok=True)
            place = _place(parent, step, number)
            ranks.collectively("write", lambda: claim.backend.rescue(model, place))
            if ranks.rank == 0:
                with contextlib.suppress(Exception):
                    _write_config(twin.build(model), place)
    except AgreedError:
        if place:
            shutil.rmtree(place, ignore_errors=True)
        raise
    return place


def _write_config(model: Any, folder: Path) -> None:
    for adapter_config in list(getattr(model, "peft_config", {}).values())[:1]:
        adapter_config.save_pretrained(folder)
        return
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
