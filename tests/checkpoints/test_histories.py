"""After a random history, a run ends with the unbroken run's weights or says why it cannot, and nothing is lost.

For a long search, with a count of the verdicts (HFSAVEFIX_HISTORIES=100:200 takes a range of seeds):

    HFSAVEFIX_HISTORIES=100 pytest -m slow -rfP tests/checkpoints/test_histories.py > histories.log
    grep ^verdict: histories.log | sort | uniq -c
"""

import os

import pytest
from support import SINGLE
from support.histories import History

from hfsavefix.selftest.setups import Setup

SETUPS = {"single": SINGLE, "ddp": Setup("ddp"), "fsdp2": Setup("fsdp2"), "zero3": Setup("zero3"), "loop": SINGLE}
ASKED = os.environ.get("HFSAVEFIX_HISTORIES")
CASES = [(name, seed) for name in SETUPS for seed in range(*map(int, ASKED.split(":")))] if ASKED else None


@pytest.mark.slow
@pytest.mark.parametrize(("name", "seed"), CASES or [(name, seed) for seed, name in enumerate(SETUPS)])
def test_a_drawn_history(lab, name, seed):
    history = History(lab, SETUPS[name], name == "loop", seed)
    try:
        results = history.play()
    finally:
        print(*history.events, sep="\n")
    assert not history.lost_files()
    if refusal := results[0].get("refusal"):
        print(refusal)
        # Kills alone never cost the last checkpoint.
        assert (history.has_dropped and "is missing" in refusal) or (name == "loop" and "already exists" in refusal)
    is_exact = [each.get("weights") for each in results] == [each["weights"] for each in history.unbroken(history.run)]
    assert refusal or is_exact or history.was_warned()
    print(f"verdict: {name}: {'refused' if refusal else 'exact' if is_exact else 'warned'}")
