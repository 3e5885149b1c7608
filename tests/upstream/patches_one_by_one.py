"""Each upstream test passes with its patch and those that it needs, and fails with every patch but its own.

Each case imports the libraries anew, twice, so a plain pytest does not collect this file. Name it to run it.
"""

import pytest
from support import diffs

import patches


@pytest.mark.parametrize("patch", diffs.SUBMITTED, ids=patches.name_of)
def test_alone_and_left_out(patch, tmp_path):
    if diffs.SETUPS[patches.name_of(patch)][0].unavailable():
        pytest.skip("another stack's")
    series = f"{patch.parents[1].name}/{patch.parent.name}"
    patches.checkout(series, diffs.tree("scripts", series), patches.with_needs([patch]))  # a later patch may edit it

    with diffs.launcher_on("chosen", diffs.with_its_needs(patch)) as launcher:
        diffs.run_its_test(launcher, patch, tmp_path / "alone", "scripts").checked()
    with diffs.launcher_on("chosen", lambda other: not diffs.with_its_needs(other)(patch)) as launcher:
        assert 1 in diffs.run_its_test(launcher, patch, tmp_path / "left out", "scripts").codes
