"""A bug of ours never costs a run. Each function that a one-process run calls is made to raise once, in turn.

CI takes a sample. For all of them, each at its first call, with a count:

    HFSAVEFIX_FAULTS=all pytest -m slow -rP -n 2 tests/shim/test_bug_guard.py -k each_function
"""

import json
import logging
import os
import random
import shutil
import signal
import sys
import threading
import traceback
from pathlib import Path

import pytest
import transformers
from support import BUG, SINGLE, assert_same_tensors, refusal, slow, trained

import hfsavefix
from hfsavefix.selftest import training
from hfsavefix.selftest.setups import Setup

PACKAGE = os.path.dirname(hfsavefix.__file__)
SAMPLE = 8
# What catches the others' errors: the way from upstream into the guard, the guard, and a thread's outermost loop.
GUARDS = (
    "bugs.py:",
    "shim/registry.py:_call",
    "shim/registry.py:_runs",
    "shim/registry.py:_wrap",
    "shim/registry.py:is_on",
    "shim/hooks.py:_HookedMethod.__call__",
    "background.py:Worker._work",
)
RUN = {"optim": "adamw_torch", "learning_rate": 0.01, "save_strategy": "steps", "save_steps": 1, "save_total_limit": 2}


class Planted(Exception):
    pass


class Tracer:
    """Lists our functions as they are first called, and makes the `target` raise then."""

    def __init__(self, target=None):
        self.target, self.seen, self.has_raised = target, {}, False

    def __call__(self, frame, event, argument):
        code = frame.f_code
        if not code.co_filename.startswith(PACKAGE) or code.co_name.startswith("<") or self.has_raised:
            return
        name = f"{os.path.relpath(code.co_filename, PACKAGE)}:{code.co_qualname}"
        if name.startswith(("selftest/", *GUARDS)) or name in self.seen:
            return
        self.seen[name] = None
        if name == self.target:
            self.has_raised = True
            raise Planted(name)


def whole_run(setup, base):
    """Trains, checkpoints, rotates, resumes and saves, in the current folder."""
    trained(setup, base, max_steps=3, **RUN).save_model("saved")
    trainer = training.build(setup, base, max_steps=5, **RUN)
    steps = []
    trainer.add_callback(CountsSteps(steps))
    trainer.train(resume_from_checkpoint=True)
    trainer.save_model("saved")
    assert steps == [4, 5], f"the resume trained the steps {steps}"


class CountsSteps(transformers.TrainerCallback):
    def __init__(self, steps):
        self.steps = steps

    def on_step_end(self, args, state, control, **_):
        self.steps.append(state.global_step)


def traced_in_a_child(setup, base, target):
    """Returns the functions that were called, or else what went wrong."""
    shutil.rmtree("child", ignore_errors=True)
    os.mkdir("child")
    if not (child := os.fork()):
        signal.alarm(60)
        os.chdir("child")
        Path("result.json").write_text(json.dumps(traced(setup, base, target)))
        os._exit(0)
    status = os.waitpid(child, 0)[1]
    return json.loads(Path("child/result.json").read_text()) if status == 0 else {"fault": f"exit status {status}"}


def traced(setup, base, target):
    tracer, warnings, handler = Tracer(target), [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("hfsavefix").addHandler(handler)
    try:
        threading.settrace(tracer)
        sys.settrace(tracer)
        whole_run(setup, base)
        sys.settrace(None)
        assert_same_tensors("saved", "../saved")
        assert_same_tensors("run/checkpoint-5", "../saved")
        assert sorted(path.name for path in Path("run").glob("checkpoint-*")) == ["checkpoint-4", "checkpoint-5"]
        of_the_bug = [warning for warning in warnings if BUG in warning]
        assert len(of_the_bug) <= tracer.has_raised, of_the_bug
        assert all("Traceback" in warning and "Planted" in warning for warning in of_the_bug)
    except BaseException:
        return {"fault": traceback.format_exc()[-1500:]}
    return {"called": list(tracer.seen), "has_raised": tracer.has_raised, "has_warned": bool(of_the_bug)}


def raise_in_each_function(setup, base, share):
    whole_run(setup, base)  # on stock, for the right model
    hfsavefix.apply()
    os.mkdir("warm")
    os.chdir("warm")
    whole_run(setup, base)  # which imports the wrappers
    os.chdir("..")
    called = traced_in_a_child(setup, base, None)["called"]
    targets = called if share == "all" else random.Random(0).sample(called, SAMPLE)
    return len(called), {each: traced_in_a_child(setup, base, each) for each in targets}


@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs the qualified names of code")
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("tuning", [slow("full"), slow("lora")])
def test_each_function_may_raise_once(lab, tuning):
    share = os.environ.get("HFSAVEFIX_FAULTS")
    setup, timeout = Setup("single", ranks=1, tuning=tuning), 3000 if share else 200
    count, results = lab.run(raise_in_each_function, setup, share=share, timeout=timeout).results[0]
    faults = {name: result["fault"] for name, result in results.items() if "fault" in result}
    raised, warned = (sum(each.get(key, 0) for each in results.values()) for key in ("has_raised", "has_warned"))
    print(f"{len(results)} of {count} functions: {raised} raised and left the right model, {warned} with a warning")
    assert not faults, "\n".join(f"--- {name}\n{fault}" for name, fault in faults.items())
    assert count > 200 and raised > 0.9 * len(results) and warned > 0.7 * len(results)


def break_a_function(module, name):
    def planted(*_, **__):
        raise Planted(name)

    setattr(module, name, planted)


def save_with_a_bug(setup, base, strict=False):
    from hfsavefix.storage import publish

    hfsavefix.apply(strict=strict)
    trainer = trained(setup, base)
    break_a_function(publish, "seal")
    if strict or setup.ranks > 1:
        return refusal(lambda: trainer.save_model("saved"))
    trainer.save_model("saved")
    trainer.save_model("saved")
    return training.record_logits(trainer, setup)


@pytest.mark.stacks("4.39")
def test_a_lasting_bug_warns_once_and_upstream_saves(lab):
    run = lab.run(save_with_a_bug, SINGLE, expects_bugs=True)
    assert run.logs[0].count(BUG) == 1 and "Traceback" in run.logs[0]
    lab.assert_right(SINGLE)


@pytest.mark.stacks("4.39")
def test_strict_raises(lab):
    assert "Planted" in lab.run(save_with_a_bug, SINGLE, strict=True).results[0]
    assert not (lab.folder / "saved").exists()


@pytest.mark.slow
@pytest.mark.stacks("4.39")
def test_several_ranks_all_raise(lab):
    assert all("Planted" in message for message in lab.run(save_with_a_bug, Setup("fsdp1")).results)


def save_with_a_bug_in_an_optional_step(setup, base):
    from hfsavefix.saving.plan import base_settings

    hfsavefix.apply()
    trainer = trained(setup, base)
    break_a_function(base_settings, "record")
    trainer.save_model("saved")
    training.record_logits(trainer, setup)


@pytest.mark.slow
@pytest.mark.stacks("4.39")
def test_an_optional_step_fails_softly_on_several_ranks(lab):
    setup = Setup("fsdp1", tuning="lora")
    assert lab.run(save_with_a_bug_in_an_optional_step, setup, expects_bugs=True).logs[0].count(BUG) == 1
    lab.assert_right(setup)


def raise_in_the_users_code(setup, base):
    calls = []

    class Fails(transformers.Trainer):
        def _save(self, output_dir=None, state_dict=None):
            calls.append(output_dir)
            raise KeyError("the user's")

    hfsavefix.apply()
    with pytest.raises(KeyError, match="the user's"):
        training.build(setup, base, Fails, **RUN).train()
    with pytest.raises(KeyError, match="the user's"):
        training.build(setup, base, Fails).save_model("saved")
    return calls


@pytest.mark.stacks("4.39")
def test_the_users_errors_go_through_and_their_code_runs_once(lab):
    assert lab.run(raise_in_the_users_code, SINGLE).results[0] == ["run/checkpoint-1", "saved"]


def stop_by_a_signal(setup, base):
    from hfsavefix.storage import disk

    def stop(*_):
        raise LookupError("pre-empted")

    hfsavefix.apply()
    trainer = trained(setup, base)
    signal.signal(signal.SIGUSR2, stop)
    for module, name in ((disk, "sync"), (transformers.PretrainedConfig, "to_json_file")):  # ours, and upstream's
        with pytest.MonkeyPatch.context() as patch, pytest.raises(LookupError, match="pre-empted"):
            patch.setattr(module, name, lambda *_, **__: (patch.undo(), signal.raise_signal(signal.SIGUSR2)))
            trainer.save_model("saved")


@pytest.mark.stacks("4.39")
def test_what_a_signal_handler_raises_is_not_taken_for_a_bug(lab):
    lab.run(stop_by_a_signal, SINGLE)
    assert not (lab.folder / "saved").exists()


def resume_with_a_bug(setup, base):
    from hfsavefix.saving import history

    trained(setup, base, **RUN)
    hfsavefix.apply(auto_resume=True)
    break_a_function(history, "note_training")
    return refusal(training.build(setup, base, max_steps=5, **RUN).train)


def test_under_auto_resume_a_bug_before_training_does_not_start_afresh(lab):
    assert "Planted" in lab.run(resume_with_a_bug, SINGLE, expects_bugs=True).results[0]
    assert sorted(path.name for path in lab.folder.glob("run/*")) == ["checkpoint-1", "checkpoint-2"]
