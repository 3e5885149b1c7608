"""The markers that choose what each stack runs. Each takes `cases`, a list of parameter ids, to mark only those."""

import pytest
from stacks import STACKS

FULLY_TESTED = "5.27"
WITH_CASES = ("stacks", "long", "fails_with_diffs")


def marker_name(stack):
    """Returns the name by which markers call this stack. All releases of optimum-neuron run the same tests."""
    return "neuron" if stack.startswith("neuron-") else stack


OTHER_STACKS = sorted({marker_name(stack) for stack in STACKS} - {FULLY_TESTED, "newest"})


def names_stack(path, name):
    """True if the file spells out this stack's name. Other files are not imported on that stack."""
    return f'"{name}"' in path.read_text(encoding="utf-8")


def case_of(item):
    return item.callspec.id if hasattr(item, "callspec") else None


def markers_of(item, name):
    """Returns the markers of this name that apply to the item's own parameters."""
    every = item.iter_markers(name)
    return [marker for marker in every if "cases" not in marker.kwargs or case_of(item) in marker.kwargs["cases"]]


def runs_on(item, stack):
    if stack == FULLY_TESTED:
        return not markers_of(item, "long")
    return any(marker_name(stack) in marker.args for marker in markers_of(item, "stacks"))


def check(items, stack):
    """Raises if a marker on the items of one test function would choose nothing, because of a wrong name."""
    cases = {case_of(item) for item in items}
    for item in items:
        for marker in item.iter_markers():
            problem = marker.name in WITH_CASES and problem_of(marker, item.path, cases, stack)
            if problem:
                raise pytest.Collector.CollectError(f"{item.nodeid}: the marker `{marker.name}` {problem}")


def problem_of(marker, path, cases, stack):
    if marker.kwargs.keys() - {"cases", "match"}:
        return f"has unknown arguments among {sorted(marker.kwargs)}"
    if marker.name == "stacks":
        if not marker.args or not set(marker.args) <= set(OTHER_STACKS):
            return f"names {list(marker.args)}, but the stacks to choose from are {OTHER_STACKS}"
        if not all(names_stack(path, name) for name in marker.args):
            return f"must spell out {list(marker.args)} in this file, or those stacks will not collect it"
        if marker_name(stack or FULLY_TESTED) not in marker.args:
            return None  # a test's parameters may differ between stacks
    if unknown := set(marker.kwargs.get("cases", ())) - cases:
        return f"names the cases {sorted(unknown)}, but the test has {sorted(cases, key=str)}"
    return None
