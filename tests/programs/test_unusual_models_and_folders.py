"""Wherever stock saves, we save the same: odd models, Trainers, folders and filesystems, alone and combined.

For a long search:

    HFSAVEFIX_EXAMPLES=5000 pytest -m slow --timeout 0 \
        tests/programs/test_unusual_models_and_folders.py -k combinations
"""

import collections
import os

import pytest
from support import SINGLE
from support.unusual_cases import KINDS, LIMITS, PARTS, PREVIOUS, TRAINERS, Case, compare, compare_all

pytestmark = pytest.mark.slow


def compare_combinations(setup, base, examples):
    import hypothesis
    from hypothesis import strategies as st

    def one_of(table):
        return st.sampled_from(list(table))

    def some_of(table, most):
        return st.lists(one_of(table), max_size=most, unique=True).map(tuple)

    cases = st.builds(
        Case,
        kind=one_of(KINDS),
        parts=some_of(PARTS, 3),
        trainer=st.just("stock") | one_of(TRAINERS),
        previous=one_of(PREVIOUS),
        limits=some_of(LIMITS, 2),
        max_shard_size=st.sampled_from(["5GB", 2000]),
    )
    counts = collections.Counter()

    @hypothesis.settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(cases)
    def same_as_stock(case):
        found = compare(case)
        counts["refused by stock" if found is None else "compared"] += 1
        assert not found, "\n".join([repr(case), *found[:8]])

    same_as_stock()
    return counts


@pytest.mark.parametrize(
    "examples", [60, pytest.param(int(os.environ.get("HFSAVEFIX_EXAMPLES", 250)), marks=pytest.mark.long)]
)
@pytest.mark.stacks("4.39", cases=["60"])
def test_random_combinations(lab, examples):
    counts = lab.run(compare_combinations, SINGLE, examples=examples, timeout=300 + examples).results[0]
    assert counts["compared"] > examples / 2, counts


def compare_ingredients(setup, base, table, kinds):
    fields = {
        "parts": {name: {"parts": (name,)} for name in PARTS},
        "trainers": {name: {"trainer": name} for name in TRAINERS},
        "folders": {name: {"previous": name} for name in PREVIOUS},
        "limits": {name: {"limits": (name,), "previous": "shards"} for name in LIMITS},
    }[table]
    cases = {f"{kind}: {name}": Case(kind, **chosen) for kind in kinds for name, chosen in fields.items()}
    return len(cases), *compare_all(cases)


@pytest.mark.parametrize(
    ("table", "kinds"),
    [
        pytest.param("parts", ["pretrained", "plain"], id="parts"),
        pytest.param("trainers", ["pretrained", "plain", "lora"], id="trainers"),
        pytest.param("folders", ["pretrained", "lora, several adapters"], id="folders"),
        pytest.param("limits", ["pretrained"], id="limits"),
    ],
)
def test_each_ingredient_alone(lab, table, kinds):
    count, different, refused = lab.run(compare_ingredients, SINGLE, table=table, kinds=kinds).results[0]
    assert not different, "\n".join(f"{name}: {line}" for name, lines in different.items() for line in lines)
    assert len(refused) < count / 4, refused


FOUND_BY_SEARCH = {
    "the model card of a model that cannot be listed": Case("lora", ("sparse",), previous="adapter"),
    "a sparse tensor in a bin file": Case(parts=("sparse",), trainer="flat bin"),
    "a tensor subclass in a bin file": Case(parts=("tensor subclass",), trainer="flat bin"),
}


def compare_known_combinations(setup, base):
    return compare_all(FOUND_BY_SEARCH)


def test_combinations_that_once_differed(lab):
    different, refused = lab.run(compare_known_combinations, SINGLE).results[0]
    assert different == {}
    assert len(refused) <= 1
