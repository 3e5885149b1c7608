"""The selftest's scenarios: stock shows each fault's own symptom, and the shim gives the right model."""

import pytest
from support import stock_symptom

from hfsavefix.selftest.scenarios import RIGHT, SCENARIOS, play

pytestmark = pytest.mark.stacks("4.39")
QUICK = ("ddp-unwrap", "fsdp-sharded", "safe-write")
RESUMING = ("safe-checkpoint", "fsdp-resume", "resume-anywhere")


def marks_of(scenario):
    backend = scenario.setup.backend
    marks = [] if scenario.fix in QUICK else [pytest.mark.slow]
    if backend in ("fsdp2", "zero3") or scenario.fix in RESUMING:
        marks.append(pytest.mark.stacks("4.57"))
    if backend.startswith("xla"):
        marks.append(pytest.mark.stacks("xla-4.39", "xla-4.57", "xla-5.27"))
    if backend == "neuron":
        marks.append(pytest.mark.stacks("neuron"))
    return marks


@pytest.mark.parametrize(
    "scenario",
    [pytest.param(scenario, marks=marks_of(scenario)) for scenario in SCENARIOS],
    ids=lambda scenario: f"{scenario.setup.backend}: {scenario.name}",
)
def test_stock_shows_the_fault_and_the_shim_mends_it(lab, scenario):
    if scenario.unavailable():
        pytest.skip(scenario.unavailable())
    stock = play(scenario, False, lab.launcher, lab.workspace, lab.folder / "stock")
    assert stock.symptom == stock_symptom(scenario), stock.detail
    fixed = play(scenario, True, lab.launcher, lab.workspace, lab.folder / "fixed")
    assert fixed.symptom == RIGHT, fixed.detail
    assert not fixed.result["fell_back"]
    stands_down = scenario.fix == "neuron-save" and stock.symptom == RIGHT
    assert fixed.result["status"][scenario.fix] == ("not needed" if stands_down else "applied")
    if scenario.fix == "neuron-save":
        assert fixed.result["writes"] == [1, 0]
