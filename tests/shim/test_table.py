"""The table lists every patch, each is removed again, and a plain run imports only what it needs."""

import collections
import operator
import signal
import sys
from pathlib import Path

import pytest
import transformers
import wrapt
from support import CHECKPOINTS, SINGLE, trained

import hfsavefix
from hfsavefix.selftest import training
from hfsavefix.shim.table import HOOKS, WRAPS

pytestmark = pytest.mark.stacks("4.39")


def test_each_function_has_one_wrapper():
    counts = collections.Counter(place for wrap in WRAPS for place in wrap.places)
    assert set(counts.values()) == {1} and len({wrap.function for wrap in WRAPS}) == len(WRAPS)


def is_ours(value):
    return any(kind.__module__.startswith("hfsavefix.") for kind in (type(value), type(getattr(value, "__self__", 0))))


def hooks_on(trainer):
    """Returns all of ours that is on the Trainer, on what it holds, or on their classes outside the libraries."""
    paths = ("args", "accelerator", "callback_handler", "model", "optimizer", "state", "control")
    owners = {"trainer": trainer, **{f"trainer.{path}": operator.attrgetter(path)(trainer) for path in paths}}
    owners["the subclass"] = type(trainer)
    found = {
        f"{path}.{name}"
        for path, owner in owners.items()
        for name, value in getattr(owner, "__dict__", {}).items()
        if is_ours(value) or isinstance(value, wrapt.FunctionWrapper)
    }
    return found | {"a callback" for each in trainer.callback_handler.callbacks if is_ours(each)}


def proxies_in_the_libraries():
    modules = [module for name, module in list(sys.modules.items()) if not name.startswith(("hfsavefix", "test_"))]
    values = [value for module in modules for value in list(getattr(module, "__dict__", {}).values())]
    members = [member for value in values if issubclass(type(value), type) for member in vars(value).values()]
    return [each for each in (*values, *members) if type(each).__name__ == "FunctionProxy"]


def train_with_every_hook(setup, base):
    seen = set()

    class Looks(transformers.Trainer):
        def save_model(self, output_dir=None, _internal_call=False):
            seen.update(hooks_on(self))
            super().save_model(output_dir, _internal_call)

    def handlers():
        return [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1)]

    stock_handlers = handlers()
    hfsavefix.apply()
    trained(setup, base, max_steps=1, **CHECKPOINTS)
    hfsavefix.apply(auto_resume=True, mirror="mirror")
    trainer = training.build(setup, base, Looks, **CHECKPOINTS)
    trainer.train()
    assert hooks_on(trainer) == set() and handlers() == stock_handlers

    stopped = training.build(setup, base, Looks, output_dir="stopped", **CHECKPOINTS)
    stopped.model.register_forward_pre_hook(lambda *_: signal.raise_signal(signal.SIGUSR1))
    with pytest.raises(SystemExit):
        stopped.train()
    assert hooks_on(stopped) == {"trainer.save_model"} and proxies_in_the_libraries()
    hfsavefix.revert()
    assert hooks_on(stopped) == set() and proxies_in_the_libraries() == [] and handlers() == stock_handlers
    return sorted(seen)


def test_the_table_has_every_hook_and_neither_train_nor_revert_leaves_any(lab):
    seen = set(lab.run(train_with_every_hook, SINGLE).results[0])
    assert seen <= {hook.attribute for hook in HOOKS}
    assert seen >= {"trainer.callback_handler.call_event", "trainer.get_train_dataloader", "trainer.save_model"}


def plain_run(setup, base):
    hfsavefix.apply()
    trained(setup, base, **CHECKPOINTS).save_model("saved")
    assert Path("saved/hfsavefix.json").exists()
    return sorted(name for name in sys.modules if name.startswith("hfsavefix."))


def test_a_plain_run_imports_no_mirror_resharding_offline_tool_or_other_backend(lab):
    imported = lab.run(plain_run, SINGLE).results[0]
    folders = {name.split(".")[1] for name in imported}
    assert "saving" in folders and not folders & {"mirror", "reshard", "offline", "launch"}
    assert [
        name for name in imported if name.endswith(("deepspeed_layers", "zero", "zero_files", "xla", "neuron"))
    ] == []
