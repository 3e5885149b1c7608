"""`choose`, on checkpoints that exist only as values."""

from pathlib import Path

import pytest

from hfsavefix.checkpoints.checkpoint import UNFINISHED, Checkpoint
from hfsavefix.checkpoints.choosing import Purpose, Refusal, Request, choose
from hfsavefix.checkpoints.record import Run
from hfsavefix.formats.checkpoints import Damage, Problem

FIRST = Run("first", 1, recorded_up_to=-1)
RESUMED = Run("first", 2, recorded_up_to=10)  # the same run, gone on from an earlier step
SECOND = Run("second", 2, recorded_up_to=10)
AFTER_STOCK = Run("second", 1, recorded_up_to=-1, unrecorded_up_to=10)
FROM_A_PATH = Run("first", 1, recorded_up_to=-1, named="other/checkpoint-9")
NO_RNG = Problem("is missing rng_state.pth", Damage.MINOR)
NO_OPTIMIZER = Problem("is missing optimizer.pt", Damage.LOST)
NO_STATE = Problem("is missing trainer_state.json", Damage.UNLOADABLE)
TRUNCATED = Problem("has a truncated optimizer.pt", Damage.TORN)
NONE_COMPLETE, LOST, INCOMPLETE = Refusal.NONE_IS_COMPLETE, Refusal.LAST_HAS_LOST_FILES, Refusal.NAMED_IS_INCOMPLETE


def at(step, *problems, run=FIRST, is_finite=True, name=None):
    path = Path("run", name or f"checkpoint-{step}")
    return Checkpoint(path, step, run, UNFINISHED not in problems, is_finite, lambda: problems)


def outcome(held, request):
    choice = choose(held, request)
    return choice.refusal or (choice.checkpoint and choice.checkpoint.step)


# What a folder holds, and the answer for a resume, get_last_checkpoint, auto_resume and recover.
FOLDERS = {
    "empty": ([], None, None, None, None),
    "whole": ([at(2), at(4)], 4, 4, 4, 4),
    "killed in the last": ([at(2), at(4, UNFINISHED)], 2, 2, 2, 2),
    "killed in the first": ([at(2, UNFINISHED)], NONE_COMPLETE, None, None, None),
    "stock was killed before the state": ([at(2, run=None), at(4, NO_STATE, run=None)], 2, 4, 2, 4),
    "a copy was cut off": ([at(2), at(4, TRUNCATED)], 2, 2, 2, 4),
    "the only one is truncated": ([at(2, TRUNCATED)], NONE_COMPLETE, 2, NONE_COMPLETE, 2),
    "the last has no RNG state": ([at(2), at(4, NO_RNG)], 4, 4, 2, 4),
    "the last has no optimizer": ([at(2), at(4, NO_OPTIMIZER)], LOST, 4, 2, 4),
    "none has an optimizer": ([at(2, NO_OPTIMIZER), at(4, NO_OPTIMIZER)], LOST, 4, NONE_COMPLETE, 4),
    "diverged": ([at(2), at(4, is_finite=False)], 4, 4, 4, 2),
    "diverged at once": ([at(2, is_finite=False), at(4, is_finite=False)], 4, 4, 4, 4),
    "a shorter second run": ([at(10), at(4, run=SECOND)], 4, 4, 4, 4),
    "a second run was killed in its first": (
        [at(10), at(4, UNFINISHED, run=SECOND)],
        *(NONE_COMPLETE, None, NONE_COMPLETE, None),
    ),
    "resumed from an earlier step": ([at(2), at(10), at(4, run=RESUMED)], 4, 4, 4, 4),
    "and killed there": ([at(2), at(10), at(4, UNFINISHED, run=RESUMED)], 10, 10, 10, 10),
    "we came after stock": ([at(10, run=None), at(4, run=AFTER_STOCK)], 4, 4, 4, 4),
    "stock came after us": ([at(4, run=AFTER_STOCK), at(12, run=None)], 12, 12, 12, 12),
}


@pytest.mark.parametrize("folder", FOLDERS)
def test_each_purpose_takes_its_checkpoint_in_any_order(folder):
    held, *expected = FOLDERS[folder]
    purposes = (Purpose.RESUME, Purpose.LOOK_UP, Purpose.AUTO_RESUME, Purpose.RECOVER)
    for order in (held, held[::-1]):
        assert [outcome(order, Request(purpose)) for purpose in purposes] == expected


@pytest.mark.parametrize(
    ("named", "is_highest", "expected"),
    [
        (at(4), False, 4),
        (at(4, NO_OPTIMIZER), True, 4),  # the path is the way out of the refusal
        (at(4, UNFINISHED), False, INCOMPLETE),
        (at(4, UNFINISHED), True, 2),
        (at(4, NO_STATE), False, INCOMPLETE),
        (at(0, NO_STATE, name="final"), False, None),
        (at(0, UNFINISHED, name="copy"), False, INCOMPLETE),
    ],
)
def test_a_named_checkpoint_is_an_order_unless_it_cannot_be_loaded(named, is_highest, expected):
    assert outcome([at(2), named], Request(Purpose.RESUME, named, is_highest)) == expected


def test_a_scripts_own_loader_may_do_without_files():
    assert outcome([at(2), at(4, NO_OPTIMIZER)], Request(Purpose.RESUME, loads_in_its_own_way=True)) == 4


@pytest.mark.parametrize(("run", "expected"), [(FROM_A_PATH, 12), (FIRST, None)])
def test_auto_resume_goes_on_only_from_a_run_that_began_at_the_named_path(run, expected):
    assert outcome([at(12, run=run)], Request(Purpose.AUTO_RESUME, starts_from=FROM_A_PATH.named)) == expected


def test_each_skipped_checkpoint_has_its_reason():
    held = [at(2), at(10), at(4, run=RESUMED), at(6, UNFINISHED, run=RESUMED), at(8, run=Run("older", 0))]
    skipped = choose(held, Request(Purpose.RESUME)).skipped
    assert {each.step: why for each, why in skipped.items()} == {
        6: UNFINISHED.text,
        10: "is from before the run was last resumed",
        8: "is from an earlier run",
    }


def test_checkpoints_before_the_chosen_one_are_not_examined():
    unexamined = Checkpoint(Path("run/checkpoint-2"), 2, FIRST, examine=lambda: pytest.fail("examined"))
    assert outcome([unexamined, at(4)], Request(Purpose.RESUME)) == 4
