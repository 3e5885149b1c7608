"""After a random history, a run ends with the unbroken run's weights or says why it cannot, and nothing is lost.

For a long search, with a count of the verdicts (HFSAVEFIX_HISTORIES=100:200 takes a range of seeds):

    HFSAVEFIX_HISTORIES=100 pytest -m slow -rfP tests/checkpoints/test_random_histories.py > histories.log
    grep ^verdict: histories.log | sort | uniq -c
"""

import pytest
from support import SINGLE, seeds
from support.histories import History

from hfsavefix.selftest.setups import Setup

SETUPS = {"single": SINGLE, "ddp": Setup("ddp"), "fsdp2": Setup("fsdp2"), "zero3": Setup("zero3"), "loop": SINGLE}
CASES = [(name, seed) for number, name in enumerate(SETUPS) for seed in seeds("HFSAVEFIX_HISTORIES", [number])]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "seed"), CASES)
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
