"""One scenario per fault. The selftest, the tests and the check of the upstream diffs all run these."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hfsavefix.selftest.launcher import Launcher
from hfsavefix.selftest.setups import Setup

RIGHT = "right"
FALLBACK = "gathers whole tensors"  # in the warning of a save that could not be streamed


@dataclass(frozen=True)
class Scenario:
    fix: str
    name: str
    setup: Setup
    script: str = "train_and_save"
    runner: str = "hfsavefix.selftest.scripts:run"
    before: str | None = None  # a script that runs first, in processes of its own
    setup_before: Setup | None = None  # for that script, if it has another

    def unavailable(self) -> str | None:
        return self.setup.unavailable() or (self.setup_before or self.setup).unavailable()


TOLERANCE = 1e-5  # on the logits
_COMPILED = {"torch_compile": True, "torch_compile_backend": "eager", "save_strategy": "steps", "save_steps": 1}
_RESUME, _PRETRAINED = "resume_and_save", "train_and_save_pretrained"
_RESHARDED, _ALONE = "resume_elsewhere_and_save", Setup("single", ranks=1)


def _saved_with(setup: Setup) -> dict[str, Any]:
    return {"before": "train_through_without_dropout", "setup_before": setup}


SCENARIOS = (
    Scenario(
        "ddp-unwrap",
        "DDP, prepared before Trainer",
        Setup("ddp", wrap=("prepare",), args={"remove_unused_columns": False}),
    ),
    Scenario("fsdp-sharded", "FSDP1, sharded state dict", Setup("fsdp1")),
    Scenario("fsdp-sharded", "FSDP2, sharded state dict", Setup("fsdp2")),
    Scenario("fsdp-sharded", "FSDP1, transfers as on GPUs", Setup("fsdp1"), "train_and_save_as_on_gpus"),
    Scenario(
        "fsdp-compile",
        "FSDP1, torch_compile",
        Setup("fsdp1", fsdp={"state_dict_type": "FULL_STATE_DICT"}, args=_COMPILED),
    ),
    Scenario("zero3-gather", "ZeRO-3, gather flag off", Setup("zero3")),
    Scenario("zero3-gather", "ZeRO-3, LoRA", Setup("zero3", tuning="lora")),
    Scenario("parallel-save", "tensor parallel", Setup("distributed", model="even", parallel={"tp_size": 2})),
    Scenario("parallel-save", "pipeline stages", Setup("distributed", parallel={"pp_size": 2})),
    Scenario("parallel-save", "context parallel, FSDP2", Setup("fsdp2", model="long", parallel={"cp_size": 2})),
    Scenario("parallel-save", "DeepSpeed AutoTP", Setup("zero1", deepspeed={"tensor_parallel": {"autotp_size": 2}})),
    Scenario("save-pretrained", "ZeRO-3, save_pretrained", Setup("zero3"), _PRETRAINED),
    Scenario("save-pretrained", "FSDP1, save_pretrained", Setup("fsdp1"), _PRETRAINED),
    Scenario("save-pretrained", "FSDP1, PEFT's save_pretrained", Setup("fsdp1", tuning="lora"), _PRETRAINED),
    Scenario("xla-fsdp", "XLA FSDP v1", Setup("xla-fsdp")),
    Scenario("xla-fsdp", "XLA FSDP v2 (SPMD)", Setup("xla-spmd", ranks=1)),
    Scenario("xla-fsdp", "XLA, training after a save", Setup("xla"), "train_on_after_a_save"),
    Scenario("neuron-save", "Neuron, with AWS stand-ins", Setup("neuron"), "save_on_neuron"),
    Scenario("safe-write", "shards over an older file", Setup("single", ranks=1), "save_over_an_older_model"),
    Scenario(
        "load-best", "load-best, mixture of experts", Setup("single", ranks=1, model="mixtral"), "load_best_and_save"
    ),
    Scenario("safe-checkpoint", "resume after a torn checkpoint", Setup("ddp"), _RESUME, before="tear_a_checkpoint"),
    Scenario("fsdp-resume", "FSDP1, optimizer on resume", Setup("fsdp1"), _RESUME, before="train_through"),
    Scenario(
        "fsdp-resume",
        "FSDP1, LoRA on resume",
        Setup("fsdp1", tuning="lora", fsdp={"state_dict_type": "FULL_STATE_DICT"}),
        _RESUME,
        before="train_through",
    ),
    Scenario("resume-anywhere", "ZeRO-2, resumed in one process", _ALONE, _RESHARDED, **_saved_with(Setup("zero2"))),
    Scenario("resume-anywhere", "one process, resumed with FSDP1", Setup("fsdp1"), _RESHARDED, **_saved_with(_ALONE)),
)


@dataclass
class Outcome:
    symptom: str  # RIGHT, or what a user would find
    detail: str
    folder: Path
    result: dict[str, Any]


def base_model(launcher: Launcher, workspace: Path, kind: str) -> Path:
    base = workspace / f"base-{kind}"
    if not base.exists():
        launcher.call("hfsavefix.selftest.models:write_base", workspace, kind=kind, where=str(base)).checked()
    return base


def play(scenario: Scenario, fixed: bool, launcher: Launcher, workspace: Path, folder: Path) -> Outcome:
    setup = scenario.setup
    base = base_model(launcher, workspace, setup.model)
    first = [(scenario.before, scenario.setup_before or setup)] if scenario.before else []
    for script, its_setup in (*first, (scenario.script, setup)):
        run = launcher.call(scenario.runner, folder, its_setup, script=script, base=base, fixed=fixed)
        if any(code != 0 for code in run.codes):
            failed = next((rank for rank, code in enumerate(run.codes) if code), 0)
            return Outcome("crashes" if run.codes[failed] else "hangs", run.logs[failed][-4000:], folder, {})
    result = {
        **run.results[0],
        "fell_back": next((line for line in run.logs[0].splitlines() if FALLBACK in line), None),
    }
    must_shard = setup.backend.startswith(("fsdp", "zero3", "xla-")) and setup.fsdp.get("strategy") != "no_shard"
    must_shard = must_shard or scenario.fix == "parallel-save"
    if must_shard and not result["sharded"]:
        return Outcome("was not sharded", "", folder, result)
    loaded = launcher.reload(folder, saved="saved", base=base)
    symptom = result.get("symptom") or loaded["symptom"]
    if symptom is None:
        symptom = RIGHT if loaded["difference"] <= TOLERANCE else "wrong weights"
    return Outcome(symptom, f"{loaded} {result}", folder, result)
