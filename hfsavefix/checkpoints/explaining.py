"""Words a `Choice` for the user: as an error if it is a refusal, and as a warning if stock would choose otherwise."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from hfsavefix.checkpoints import choosing
from hfsavefix.checkpoints.checkpoint import Checkpoint
from hfsavefix.checkpoints.choosing import Choice, Purpose, Refusal
from hfsavefix.errors import SaveError, some
from hfsavefix.formats.checkpoints import Damage
from hfsavefix.log import logger


class NoCheckpointError(SaveError, ValueError, FileNotFoundError):
    """Scripts catch the errors with which transformers says that there is nothing to resume from."""


def error_for(choice: Choice, held: Sequence[Checkpoint], folder: Path, purpose: Purpose) -> SaveError:
    """Returns the error for a refusal. It may examine every checkpoint, to name those that are complete."""
    refused = choice.checkpoint
    if refused is None:
        message = (
            f"{folder} has no complete checkpoint of its latest run. {unlike_stock(choice, held)}. Name one to go on "
            "from it all the same, or start again without resuming; `hfsavefix recover` may still get the weights out."
        )
        if purpose is Purpose.AUTO_RESUME:
            return SaveError(f"{message} To name the last one, drop auto_resume.")
        return NoCheckpointError(message)
    complete = some((each.path.name for each in held if not each.has(Damage.LOST)), 8)
    name_another = complete and f"pass the path of a complete one in {folder}: {complete}"
    if choice.refusal is Refusal.NAMED_IS_INCOMPLETE:
        remedy = name_another or "start again without resuming"
        return NoCheckpointError(f"{refused.path} is incomplete: it {refused.describe_problems()}. Instead, {remedy}.")
    # Not a ValueError: a script that caught this would start again, and rotate away what is left.
    return SaveError(
        f"{refused.path} is the last checkpoint, and {refused.describe_problems()}. If that was deleted on purpose, "
        f"pass resume_from_checkpoint={str(refused.path)!r} to go on without it. Otherwise "
        f"{name_another or 'put back what is missing'}."
    )


def announce(choice: Choice, held: Sequence[Checkpoint]) -> None:
    """Logs where a run resumes from, and what may make it go on differently."""
    chosen = choice.checkpoint
    assert chosen is not None
    line = f"resuming from {chosen.path}, step {chosen.resumed_step}"
    if difference := unlike_stock(choice, held):
        logger.warning(f"{line}. {difference}")
    else:
        logger.info(line)
    if chosen.problems:
        logger.warning(f"{chosen.path} {chosen.describe_problems()}, so the run may go on differently")
    if not chosen.is_finite:
        logger.warning(f"{chosen.path} holds NaN weights. To go on from before that, name an earlier checkpoint")


def unlike_stock(choice: Choice, held: Sequence[Checkpoint]) -> str:
    """Says which checkpoint stock would take, and why we skip it. Returns nothing if we do not."""
    highest = max(held, key=lambda each: each.step, default=None)
    if highest is None or highest not in choice.skipped:
        return ""
    reasons = [f"{each.path.name}, which {why}" for each, why in worth_telling(choice, held).items()]
    rest = f"; and {len(reasons) - 3} more" if len(reasons) > 3 else ""
    return f"Without hfsavefix, {highest.path} would be taken. Skipped: {'; '.join(reasons[:3])}{rest}"


def worth_telling(choice: Choice, held: Sequence[Checkpoint]) -> dict[Checkpoint, str]:
    """Returns the skipped checkpoints, but for those of earlier runs that nobody would expect to be taken."""
    chosen, of_earlier_runs = choice.checkpoint, choosing.last_first(held)[1]
    return {
        each: why
        for each, why in choice.skipped.items()
        if chosen is None or each.step > chosen.step or each not in of_earlier_runs
    }
