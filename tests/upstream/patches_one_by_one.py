"""Each upstream test passes with its own fix's patches alone, and fails with every patch but its own.

Each case imports the libraries anew, twice, so a plain pytest does not collect this file. Name it to run it.
"""

import pytest
from support import diffs

import patches


@pytest.mark.parametrize("patch", diffs.SUBMITTED, ids=diffs.name_of)
def test_alone_and_left_out(patch, tmp_path):
    if diffs.SETUPS[diffs.name_of(patch)][0].unavailable():
        pytest.skip("another stack's")
    series = f"{patch.parents[1].name}/{patch.parent.name}"
    patches.checkout(series, diffs.tree("patched", series), patches.patches_of(series))  # for the test's script

    def is_needed(other):
        return other.parent == patch.parent and patches.fix_of(other) == patches.fix_of(patch) and other <= patch

    with diffs.launcher_on("chosen", is_needed) as launcher:
        diffs.run_its_test(launcher, patch, tmp_path / "alone").checked()
    # The later patches of a fix add to the test file of the earlier ones, so they go too.
    with diffs.launcher_on(
        "chosen", lambda other: other.parent != patch.parent or is_another(other, patch)
    ) as launcher:
        assert 1 in diffs.run_its_test(launcher, patch, tmp_path / "left out").codes


def is_another(other, patch):
    return patches.fix_of(other) != patches.fix_of(patch) or other < patch
