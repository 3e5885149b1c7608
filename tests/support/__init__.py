"""Runs a test's script on real ranks, and judges what it saved by two oracles that do not involve hfsavefix."""

import hashlib
import importlib
import json
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch

from hfsavefix.selftest import models, scenarios, training
from hfsavefix.selftest.launcher import Launcher
from hfsavefix.selftest.setups import Setup, version

TRANSFORMERS = version("transformers")
BUG = "a bug in hfsavefix"
SINGLE = Setup("single", ranks=1)
FULL = {"state_dict_type": "FULL_STATE_DICT"}
GATHER = {"stage3_gather_16bit_weights_on_model_save": True}
CHECKPOINTS = {"save_strategy": "steps", "save_steps": 1}


def slow(*values, id=None):
    return pytest.param(*values, marks=pytest.mark.slow, id=id)


def named(quick, slow_ones=None):
    """Parameters from two dicts of setups by id. A plain pytest runs only the first."""
    return [pytest.param(value, id=name) for name, value in quick.items()] + [
        slow(value, id=name) for name, value in (slow_ones or {}).items()
    ]


def seeds(variable, default):
    """The seeds that this environment variable asks for, as in `100` or `100:200`, or else the default ones."""
    asked = os.environ.get(variable)
    return range(*map(int, asked.split(":"))) if asked else default


def python_path():
    """Returns a PYTHONPATH with which a fork server can preload modules of the tests."""
    return os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))


SHARDED = named({"fsdp1": Setup("fsdp1")}, {"zero3": Setup("zero3"), "fsdp2": Setup("fsdp2")})
EVERY_BACKEND = [*named({"single": SINGLE}, {"ddp": Setup("ddp")}), *SHARDED]
IN_BOTH_MODES = pytest.mark.parametrize("lab", ["shim", slow("diffs")], indirect=True)


class LauncherWithoutBugs(Launcher):
    """Fails the test if hfsavefix has gone on after a bug of its own, unless the call `expects_bugs`."""

    def call(self, function, folder, setup=None, timeout=120, expects_bugs=False, **arguments):
        run = super().call(function, folder, setup, timeout, **arguments)
        for log in () if expects_bugs else run.logs:
            assert BUG not in log, log[log.index(BUG) :][:5000]
        return run


class Lab:
    def __init__(self, launcher, workspace, folder):
        self.launcher, self.workspace, self.folder = launcher, workspace, folder

    def base(self, setup):
        if setup.model == "qwen3-moe" and TRANSFORMERS < (4, 51):
            pytest.skip("needs transformers 4.51")
        return scenarios.base_model(self.launcher, self.workspace, setup.model)

    def start(self, script, setup, /, **arguments):
        if setup.unavailable():
            pytest.skip(setup.unavailable())
        function = f"{script.__module__}:{script.__name__}"
        return self.launcher.call(function, self.folder, setup, base=self.base(setup), **arguments)

    def run(self, script, setup, /, **arguments):
        return self.start(script, setup, **arguments).checked()

    def reload(self, setup, saved="saved", live="live.pt"):
        vocabulary = models.VOCABULARY + 4 if "resized" in setup.tuning else None
        return self.launcher.reload(self.folder, saved=saved, base=self.base(setup), live=live, vocabulary=vocabulary)

    def assert_loads_as_live(self, setup, saved="saved", live="live.pt", tolerance=1e-5):
        loaded = self.reload(setup, saved, live)
        assert loaded["symptom"] is None, loaded
        assert loaded["difference"] <= tolerance

    def reference(self, setup, steps=training.STEPS):
        folder = self.workspace / f"reference-{setup.model}-{setup.tuning}-{steps}"
        if not folder.exists():
            job = {"kind": setup.model, "tuning": setup.tuning, "steps": steps, "base": self.base(setup)}
            self.launcher.call("support:train_by_hand", self.workspace, where=folder, **job).checked()
        return folder

    def assert_right(self, setup, saved="saved", steps=training.STEPS):
        """It answers as the live model does, and has the names and values of plain SGD and `save_pretrained`."""
        is_bf16 = setup.args.get("bf16")
        self.assert_loads_as_live(setup, saved, tolerance=0.03 if is_bf16 else 1e-5)
        found, expected = tensors(self.folder / saved), tensors(self.reference(setup, steps))
        assert {n: t.shape for n, t in found.items()} == {n: t.shape for n, t in expected.items()}
        if setup.model != "resnet":  # batch norm sees one rank's rows
            tolerance = 0.01 if is_bf16 else 2e-5
            torch.testing.assert_close(found, expected, atol=tolerance, rtol=0, check_dtype=not is_bf16)


class LabWithoutShim(Lab):
    """On its ranks, `hfsavefix.apply()` does nothing."""

    def start(self, script, setup, /, timeout=40, **arguments):
        name = f"{script.__module__}:{script.__name__}"
        return super().start(without_the_shim, setup, script=name, timeout=timeout, **arguments)


def without_the_shim(setup, script, **arguments):
    import hfsavefix

    hfsavefix.apply = lambda *_, **__: {}
    module, _, name = script.partition(":")
    return getattr(importlib.import_module(module), name)(setup, **arguments)


def train_by_hand(kind, tuning, steps, base, where):
    model = models.load(base, tuning).train()
    optimizer = torch.optim.SGD(model.parameters(), models.LEARNING_RATE)
    for _ in range(steps):
        model(**models.batch(kind)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(where)
    if "resized" in tuning:  # PEFT 0.10 leaves the new rows out
        embeddings = {
            n: t for n, t in model.state_dict().items() if n.endswith(("embed_tokens.weight", "lm_head.weight"))
        }
        with_rows = {name: tensor.clone() for name, tensor in {**embeddings, **tensors(where)}.items()}
        safetensors.torch.save_file(with_rows, Path(where, "adapter_model.safetensors"))


def trained(setup, base, **overrides):
    trainer = training.build(setup, base, **overrides)
    trainer.train()
    return trainer


def tensors(folder):
    found = {}
    for path in sorted(Path(folder).glob("*.safetensors")):
        found.update(safetensors.torch.load_file(path))
    for path in Path(folder).glob("pytorch_model.bin"):
        found.update(torch.load(path, weights_only=True))
    assert found, f"no tensors in {folder}"
    return found


def assert_same_tensors(first, second):
    torch.testing.assert_close(tensors(first), tensors(second), atol=0, rtol=0)


def snapshot(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def read_json(path):
    return json.loads(Path(path).read_text())


def refusal(action):
    """In a rank: the message of the SaveError that `action` must raise."""
    import hfsavefix

    with pytest.raises(hfsavefix.SaveError) as caught:
        action()
    return str(caught.value)


def warnings_in(log):
    return [line for line in log.splitlines() if line.startswith(("hfsavefix: warning:", "WARNING:hfsavefix:"))]


def neuron_symptom():
    release = version("optimum-neuron")
    if release >= (0, 0, 23):
        return "training stopped"
    return "every rank writes" if (0, 0, 13) <= release <= (0, 0, 15) else scenarios.RIGHT


def stock_symptom(scenario):
    old, v5 = TRANSFORMERS < (4, 45), TRANSFORMERS >= (5,)
    return {
        "DDP, prepared before Trainer": "random weights",
        "FSDP1, sharded state dict": "no folder",
        "FSDP2, sharded state dict": "no folder",
        "FSDP1, transfers as on GPUs": "no folder",
        "FSDP1, torch_compile": "no config" if old else "random weights",
        "ZeRO-3, gather flag off": "no weights",
        "ZeRO-3, LoRA": scenarios.RIGHT if v5 else "wrong weights",
        "tensor parallel": scenarios.RIGHT,
        "pipeline stages": "random weights",
        "context parallel, FSDP2": "no folder",
        "DeepSpeed AutoTP": "no weights",
        "ZeRO-3, save_pretrained": "does not load",
        "FSDP1, save_pretrained": "does not load",
        "FSDP1, PEFT's save_pretrained": scenarios.RIGHT,
        "XLA FSDP v1": "random weights" if old else "crashes" if v5 else scenarios.RIGHT,
        "XLA FSDP v2 (SPMD)": "crashes" if v5 else "no config",
        "XLA, training after a save": "training stopped" if TRANSFORMERS < (4, 42) else scenarios.RIGHT,
        "Neuron, with AWS stand-ins": neuron_symptom(),
        "shards over an older file": "wrong weights",
        "load-best, mixture of experts": "wrong weights" if v5 else scenarios.RIGHT,
        "resume after a torn checkpoint": "crashes",
        "FSDP1, optimizer on resume": scenarios.RIGHT if old else "wrong weights",
        "FSDP1, LoRA on resume": "wrong weights" if v5 else scenarios.RIGHT,
        "ZeRO-2, resumed in one process": "wrong weights",
        "one process, resumed with FSDP1": "crashes",
    }[scenario.name]
