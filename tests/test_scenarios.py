"""The selftest's scenarios: stock shows each fault's own symptom, and the shim gives the right model."""

import pytest
from support import TRANSFORMERS

from hfsavefix.selftest.scenarios import RIGHT, SCENARIOS, play
from hfsavefix.selftest.setups import version


def neuron_symptom():
    release = version("optimum-neuron")
    if release >= (0, 0, 23):
        return "training stopped"
    return "every rank writes" if (0, 0, 13) <= release <= (0, 0, 15) else RIGHT


def stock_symptom(scenario):
    old, v5 = TRANSFORMERS < (4, 45), TRANSFORMERS >= (5,)
    return {
        "DDP, prepared before Trainer": {"random weights"},
        "FSDP1, sharded state dict": {"no folder"},
        "FSDP2, sharded state dict": {"no folder"},
        "FSDP1, torch_compile": {"no config" if old else "random weights"},
        "ZeRO-3, gather flag off": {"no weights"},
        "ZeRO-3, LoRA": {RIGHT if v5 else "wrong weights"},
        "XLA FSDP v1": {"random weights" if old else "crashes" if v5 else RIGHT},
        "XLA FSDP v2 (SPMD)": {"crashes" if v5 else "no config"},
        "XLA, training after a save": {"training stopped" if TRANSFORMERS < (4, 42) else RIGHT},
        "Neuron, with AWS stand-ins": {neuron_symptom()},
        "shards over an older file": {"wrong weights"},
        "load-best, mixture of experts": {"wrong weights" if v5 else RIGHT},
    }[scenario.name]


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: f"{scenario.setup.backend}: {scenario.name}")
def test_stock_shows_the_fault_and_the_shim_mends_it(lab, scenario):
    if scenario.unavailable():
        pytest.skip(scenario.unavailable())
    stock = play(scenario, False, lab.launcher, lab.workspace, lab.folder / "stock")
    assert stock.symptom in stock_symptom(scenario), stock.detail
    fixed = play(scenario, True, lab.launcher, lab.workspace, lab.folder / "fixed")
    assert fixed.symptom == RIGHT, fixed.detail
    stands_down = scenario.fix == "neuron-save" and stock.symptom == RIGHT
    assert fixed.result["status"][scenario.fix] == ("not needed" if stands_down else "applied")
    assert fixed.result.get("writes", [1, 0]) == [1, 0]
