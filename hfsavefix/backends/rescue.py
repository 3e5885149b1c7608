"""When the save of a sharded model fails, the backend's own checkpoint may still get the weights onto disk."""

from __future__ import annotations

import contextlib
import itertools
import shlex
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hfsavefix.backends import whole
from hfsavefix.backends.claiming import Claim
from hfsavefix.errors import SaveError
from hfsavefix.model.stand_ins import twin
from hfsavefix.ranks.session import AgreedError, Session


def attempt(claim: Claim, parents: Iterable[Path], step: int | None, session: Session) -> str:
    """Collective. Returns a sentence that says where the checkpoint is, or why there is none."""
    if claim.backend.rescue is whole.rescue:
        return ""
    failure, earlier = "", []
    for parent in dict.fromkeys(parents):
        # Never over an earlier one, which may be the only copy.
        taken = list(itertools.takewhile(Path.exists, (_place(parent, step, number) for number in itertools.count(1))))
        earlier += taken
        try:
            place = _write(claim, parent, step, len(taken) + 1, session)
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


def _write(claim: Claim, parent: Path, step: int | None, number: int, session: Session) -> Path:
    place, model = None, claim.model
    assert model is not None
    try:
        with session.meeting("the rescue", parent):
            number = session.step("name", number, lambda numbers: max(numbers.values()))
            _place(parent, step, number).mkdir(parents=True, exist_ok=True)
            place = _place(parent, step, number)
            session.collectively("write", lambda: claim.backend.rescue(model, place))
            if session.rank == 0:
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
