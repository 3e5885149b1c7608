"""`choose`: the one place that decides which checkpoint is taken, for a resume, `check`, `recover` or the mirror.

It goes by the `Checkpoint`s that it is given and by nothing else. It logs and raises nothing: `explaining` does that.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from hfsavefix.checkpoints.checkpoint import UNFINISHED, Checkpoint
from hfsavefix.checkpoints.record import Run
from hfsavefix.formats import checkpoints
from hfsavefix.formats.checkpoints import Damage


class Purpose(enum.Enum):
    RESUME = enum.auto()  # `train(resume_from_checkpoint=...)`, `load_state()`, and what `check` says of those
    LOOK_UP = enum.auto()  # `get_last_checkpoint`, whose caller may want something other than a resume
    AUTO_RESUME = enum.auto()  # nobody is watching, so only a checkpoint without any problem will do
    RECOVER = enum.auto()  # only the weights matter


@dataclass(frozen=True)
class Request:
    purpose: Purpose
    named: Checkpoint | None = None  # for RESUME: the one whose path the script has passed
    named_is_highest: bool = False  # so the script may have looked for the last one, as stock does
    loads_in_its_own_way: bool = False  # so the script knows best what files it needs
    starts_from: str = ""  # for AUTO_RESUME: the path that the script passes at every start


class Refusal(enum.Enum):
    NONE_IS_COMPLETE = enum.auto()
    LAST_HAS_LOST_FILES = enum.auto()  # were they deleted on purpose, or dropped by a copy?
    NAMED_IS_INCOMPLETE = enum.auto()


@dataclass(frozen=True)
class Choice:
    """With neither a checkpoint nor a refusal, the call goes on as it would without hfsavefix."""

    checkpoint: Checkpoint | None = None  # the one to take or, with a `refusal`, the one that is refused
    skipped: Mapping[Checkpoint, str] = field(default_factory=dict)  # each reason completes "The checkpoint ..."
    refusal: Refusal | None = None

    @property
    def taken(self) -> Checkpoint | None:
        return None if self.refusal else self.checkpoint


def choose(held: Sequence[Checkpoint], request: Request) -> Choice:
    """Chooses among the checkpoints of one folder."""
    if request.purpose is Purpose.RESUME:
        return _to_resume(held, request)
    if request.purpose is Purpose.LOOK_UP:
        return _to_look_up(held)
    if request.purpose is Purpose.AUTO_RESUME:
        return _to_auto_resume(held, request.starts_from)
    return _to_recover(held)


def _to_resume(held: Sequence[Checkpoint], request: Request) -> Choice:
    if named := request.named:
        if not named.has(Damage.UNLOADABLE):
            return Choice(named)
        if checkpoints.step_in_name(named.path) is None and UNFINISHED not in named.problems:
            return Choice()  # it may be no checkpoint at all, and upstream says so
        if not request.named_is_highest:
            return Choice(named, refusal=Refusal.NAMED_IS_INCOMPLETE)
    if not held:
        return Choice()
    last, skipped = _last_without(Damage.UNLOADABLE, held)
    if last is None:
        return Choice(None, skipped, Refusal.NONE_IS_COMPLETE)
    if last.has(Damage.LOST) and not request.loads_in_its_own_way:
        return Choice(last, skipped, Refusal.LAST_HAS_LOST_FILES)
    return Choice(last, skipped)


def _to_look_up(held: Sequence[Checkpoint]) -> Choice:
    last, skipped = _last_without(Damage.TORN, held)
    if last is None:  # given None, a script would start again. That is right only if no write has ever ended
        last = next((each for each in last_first(held)[0] if each.is_finished), None)
    return Choice(last, {each: why for each, why in skipped.items() if each != last})


def _to_auto_resume(held: Sequence[Checkpoint], starts_from: str) -> Choice:
    last, skipped = _last_without(Damage.MINOR, held)
    if starts_from and not (last and last.run and last.run.named == starts_from):
        return Choice()  # no run has gone on from that path here yet
    if last is None and not all(UNFINISHED in each.problems for each in held):
        return Choice(None, skipped, Refusal.NONE_IS_COMPLETE)  # a new start would rotate away what is left
    return Choice(last, skipped)


def _to_recover(held: Sequence[Checkpoint]) -> Choice:
    finished = [each for each in last_first(held)[0] if each.is_finished]
    usable = [each for each in finished if each.is_finite] or finished
    last = next(iter(usable), None)
    return Choice(last, _reasons(last, held, {each: "holds NaN weights" for each in finished if each not in usable}))


def _last_without(damage: Damage, held: Sequence[Checkpoint]) -> tuple[Checkpoint | None, dict[Checkpoint, str]]:
    """Returns the last checkpoint that has no problem this bad, and why the others are skipped."""
    damaged: dict[Checkpoint, str] = {}
    for each in last_first(held)[0]:
        if not each.has(damage):
            return each, _reasons(each, held, damaged)
        damaged[each] = each.describe_problems()
    return None, _reasons(None, held, damaged)


def _reasons(
    chosen: Checkpoint | None, held: Sequence[Checkpoint], unusable: Mapping[Checkpoint, str]
) -> dict[Checkpoint, str]:
    """Returns why each is skipped, leaving out the earlier checkpoints of the chosen one's own run."""
    own, others = last_first(held)
    reasons = {}
    for each in own:
        if each in unusable:
            reasons[each] = unusable[each]
        elif chosen and each.step > chosen.step:
            reasons[each] = "is from before the run was last resumed" if each.is_finite else "holds NaN weights"
    return reasons | dict.fromkeys(others, "is from an earlier run")


def last_first(held: Iterable[Checkpoint]) -> tuple[list[Checkpoint], list[Checkpoint]]:
    """Returns the checkpoints that a resume may take, the last first, and those of runs that another has replaced.

    The checkpoints of a later `train()` outrank those that it found in the folder, even with a lower step. One with a
    higher step than any that it found was written by stock since, or copied in. There the step decides, as on stock.
    """
    held = sorted(held, key=lambda each: each.step, reverse=True)
    runs = {each.run for each in held if each.run}
    newest, earlier = list[Checkpoint](), list[Checkpoint]()
    for each in held:
        (earlier if any(_was_found_by(run, each) for run in runs) else newest).append(each)
    ids = {each.run_id for each in newest}
    earlier.sort(key=lambda each: each.start, reverse=True)
    fallbacks = [each for each in earlier if each.run_id in ids]
    return newest + fallbacks, [each for each in earlier if each.run_id not in ids]


def _was_found_by(run: Run, checkpoint: Checkpoint) -> bool:
    highest = run.recorded_up_to if checkpoint.run else run.unrecorded_up_to
    return checkpoint.start < run.start and checkpoint.step <= highest
