"""Overridden writers, remote code and odd tensors leave on disk what they leave on stock."""

import contextlib
import importlib
import os
import shutil
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from support import (
    CHECKPOINTS,
    FULL,
    SINGLE,
    named,
    read_json,
    snapshot,
    tensors,
    trained,
    unusual_cases,
    warnings_in,
)
from support.unusual_cases import (
    ODD_TENSORS,
    OWN_BINS,
    Case,
    applied,
    compare_all,
    contents,
    differences,
    inside,
    overriding,
    put,
)

import hfsavefix
from hfsavefix.selftest import models, training
from hfsavefix.selftest.setups import Setup, version

pytestmark = pytest.mark.slow
SIDES = {"stock": contextlib.nullcontext, "ours": applied}


def assert_no_difference(lines):
    assert not lines, "\n".join(lines)


def write_around_the_folder(trainer, output_dir, state):
    if isinstance(output_dir, Path):
        put(output_dir / "given-a-path.txt")
        put(output_dir.with_name(output_dir.name + "-copy") / "notes.txt")
        return
    step = str(trainer.state.global_step)
    trainer.model.save_pretrained(output_dir + "_ema", state_dict={name: 2 * value for name, value in state.items()})
    put(output_dir + "-merged", "deep/notes.txt", text=step)
    put(os.path.dirname(output_dir), "best", "notes.txt", text=step)
    put(output_dir.replace("checkpoint", "ema"), "replaced.txt", text=step)
    put(output_dir + ".json", text=step)
    put(output_dir, "step.txt", text=os.path.basename(output_dir).rpartition("-")[2])


def save_around_the_folder(setup, base):
    for side, fixes in SIDES.items():
        with inside(side), fixes():
            trainer = trained(setup, base, trainer_class=overriding(write_around_the_folder), **CHECKPOINTS)
            for folder in ("bare", "twice/saved", "twice/saved", "slash/saved/", Path("path/saved"), None):
                trainer.state.global_step += 1  # a second save must replace what the first wrote
                trainer.save_model(folder)
            trainer.save_model(os.path.abspath("absolute/saved-7"))


@pytest.mark.parametrize("setup", named({"single": SINGLE}, {"fsdp1": Setup("fsdp1", fsdp=FULL)}))
def test_files_beside_the_folder(lab, setup):  # the lab's folder is named after the test: keep "checkpoint" out of it
    lab.run(save_around_the_folder, setup)
    stock = contents(lab.folder / "stock")
    assert stock.keys() >= {"run/ema-1/replaced.txt", "slash/saved/_ema/config.json", "path/saved/given-a-path.txt"}
    assert_no_difference(differences(stock, contents(lab.folder / "ours")))
    assert (lab.folder / "ours/twice/saved/hfsavefix.json").exists()


def append_to_a_log(trainer, output_dir, state):
    with open(os.path.join(output_dir, "saves.log"), "a") as log:
        print("saved", file=log)


def write_once(trainer, output_dir, state):
    if not os.path.exists(os.path.join(output_dir, "first.txt")):
        put(output_dir, "first.txt", text=str(trainer.state.global_step))


def save_twice(setup, base, writer):
    for side, fixes in SIDES.items():
        with inside(side), fixes():
            trainer = training.build(setup, base, overriding(globals()[writer]))
            for step in (1, 2):
                trainer.state.global_step = step
                trainer.save_model("saved")


@pytest.mark.parametrize("writer", ["append_to_a_log", "write_once"])
def test_an_override_that_reads_the_folders_files(lab, writer):
    lab.run(save_twice, SINGLE, writer=writer)
    assert_no_difference(differences(contents(lab.folder / "stock"), contents(lab.folder / "ours")))


def write_the_head(name):
    def write(trainer, output_dir, state):
        save = torch.save if name.endswith(".bin") else safetensors.torch.save_file
        save({"lm_head.weight": state["lm_head.weight"]}, os.path.join(output_dir, name))

    return overriding(write, after_stock=False)


def save_a_head_beside_its_backbone(setup, base, head, backbone_shard_size):
    models.load(base, "full").save_pretrained("saved", max_shard_size=backbone_shard_size)
    before = snapshot("saved")
    hfsavefix.apply()
    trainer = trained(setup, base, trainer_class=write_the_head(head))
    for _ in range(2):  # the second finds the first one's manifest
        trainer.save_model("saved")
    return before


@pytest.mark.parametrize(
    ("head", "size"),
    [
        ("pytorch_model.bin", "5GB"),
        ("pytorch_model.bin", "15KB"),
        ("model.safetensors", "15KB"),
    ],
)
def test_a_head_does_not_replace_its_backbone(lab, head, size):
    run = lab.run(save_a_head_beside_its_backbone, SINGLE, head=head, backbone_shard_size=size)
    after = snapshot(lab.folder / "saved")
    assert {name: after.get(name) for name in run.results[0]} == run.results[0]
    load = torch.load if head.endswith(".bin") else safetensors.torch.load_file
    expected = {"lm_head.weight": tensors(lab.reference(SINGLE))["lm_head.weight"]}
    torch.testing.assert_close(load(lab.folder / "saved" / head), expected)


WHOLE_WRITERS = {
    "stock": transformers.Trainer,
    "bin": unusual_cases.TRAINERS["flat bin"],
    "shards": overriding(lambda t, folder, _: t.model.save_pretrained(folder, max_shard_size="20KB"), False),
}


def save_over_stale_files(setup, base):
    hfsavefix.apply()
    removed = {}
    for name, trainer_class in WHOLE_WRITERS.items():
        models.load(base, "full").save_pretrained(name, max_shard_size="3KB")  # too many for an abridged list
        unusual_cases.older_adapter(Path(name))
        if name != "stock":
            shutil.copy(Path(base, "model.safetensors"), name)
        before = snapshot(name)
        trainer = trained(setup, base, trainer_class=trainer_class)
        print("next save", file=sys.stderr, flush=True)
        trainer.save_model(name)
        removed[name] = sorted(before.keys() - snapshot(name).keys())
    return removed


def test_a_whole_model_replaces_stale_files_and_names_them(lab):
    run = lab.run(save_over_stale_files, SINGLE)
    for name, log in zip(WHOLE_WRITERS, run.logs[0].split("next save")[1:]):
        removed = run.results[0][name]
        assert len(removed) > 10 and "adapter_config.json" in removed
        torch.testing.assert_close(tensors(lab.folder / name), tensors(lab.reference(SINGLE)))
        lines = [line for line in log.splitlines() if "hfsavefix" in line and "moved" in line]
        assert [file for file in removed if "-of-" not in file and not any(file in line for line in lines)] == []


def save_own_bins(setup, base):
    return compare_all({name: Case("llama", trainer=name) for name in OWN_BINS})


def test_a_bin_file_that_we_cannot_read_is_published(lab):
    assert lab.run(save_own_bins, SINGLE).results[0] == [{}, []]


REMOTE_CODE = {
    "__init__.py": "",
    "configuration_remote.py": """
import transformers

class RemoteConfig(transformers.PretrainedConfig):
    model_type = "remote"
""",
    "layers_remote.py": "from torch.nn import Linear\n",
    "modeling_remote.py": """
import transformers
from .configuration_remote import RemoteConfig
from .layers_remote import Linear

class RemoteModel(transformers.PreTrainedModel):
    config_class = RemoteConfig

    def __init__(self, config):
        super().__init__(config)
        self.layer = Linear(3, 2)
        self.post_init()

    def forward(self, input_ids, labels):
        raise NotImplementedError
""",
}


def save_remote_code(setup, base):
    for name, text in REMOTE_CODE.items():
        put("remote", name, text=text)
    sys.path.insert(0, os.getcwd())
    transformers.dynamic_module_utils.HF_MODULES_CACHE = os.path.abspath("modules")  # not the user's own cache
    code, original = importlib.import_module("remote.modeling_remote"), os.path.abspath("original")
    code.RemoteConfig.register_for_auto_class()
    code.RemoteModel.register_for_auto_class("AutoModel")
    code.RemoteModel(code.RemoteConfig()).save_pretrained(original)
    for side, fixes in SIDES.items():
        torch.manual_seed(0)
        registered = code.RemoteModel(code.RemoteConfig())
        loaded = transformers.AutoModel.from_pretrained(original, trust_remote_code=True)
        with inside(side), fixes():
            for name, model in {"registered": registered, "loaded": loaded}.items():
                training.build(setup, base, model=model).save_model(name)


def test_remote_code(lab):
    log = lab.run(save_remote_code, SINGLE).logs[0]
    stock = contents(lab.folder / "stock")
    assert "registered/layers_remote.py" in stock
    assert "AutoModel" in read_json(lab.folder / "stock/loaded/config.json")["auto_map"]
    assert_no_difference(differences(stock, contents(lab.folder / "ours")) + warnings_in(log))


def save_odd_tensors(setup, base, kind):
    def problems():
        return {problem.code for problem in hfsavefix.check("ours/saved", deep=True).problems}

    assert unusual_cases.compare(Case(kind)) == []
    usual, found = problems(), {}  # a plain module has no config
    assert kind == "plain" or not usual
    for part in ODD_TENSORS:
        found[part] = unusual_cases.compare(Case(kind, (part,)))
        if found[part] == []:
            found[part] = [f"check reports {code}" for code in problems() - usual]
    return found


@pytest.mark.parametrize("kind", ["pretrained", "plain"])
def test_odd_tensors(lab, kind):
    run = lab.run(save_odd_tensors, SINGLE, kind=kind)
    found = {part: lines for part, lines in run.results[0].items() if lines is not None}
    assert len(found) >= 4, "stock saves too few of them"
    assert_no_difference([f"{part}: {line}" for part, lines in found.items() for line in lines])
    assert not warnings_in(run.logs[0])


def resume_with_odd_tensors(setup, base, kinds, parts):
    def train(kind, part, resume):
        model = unusual_cases.make_model(kind, [part])
        trainer = training.build(setup, base, model=model, **CHECKPOINTS)
        trainer.train(resume_from_checkpoint=resume)
        trainer.save_model("resumed" if resume else "saved")

    works_on_stock, errors = [], []
    for kind in kinds:
        for part in parts or ODD_TENSORS:
            for resume in (None, "run/checkpoint-1"):
                try:
                    with inside(f"stock/{kind} {part}"):
                        train(kind, part, resume)
                except Exception:
                    if setup.ranks > 1:
                        raise  # the other ranks may be waiting
                    break
                works_on_stock.append(f"{kind} {part}/{'resumed' if resume else 'saved'}")
                try:
                    with inside(f"ours/{kind} {part}"), applied():
                        train(kind, part, resume)
                except hfsavefix.SaveError as error:
                    errors.append(f"{kind} {part}: {error}")
                    break
    return works_on_stock, errors


# Stock FSDP cannot checkpoint Adam with an empty parameter, and torch 2.2 cannot resume plain SGD.
RESUMES_SGD = version("torch") >= (2, 3)
FSDP1 = Setup(
    "fsdp1",
    fsdp={**FULL, "transformer_layer_cls_to_wrap": ["Block"]},
    args={"optim": "sgd" if RESUMES_SGD else "adamw_torch"},
)
FSDP1_PARTS = ["empty buffer", *["Linear(4, 0)"] * RESUMES_SGD]


@pytest.mark.parametrize(
    ("setup", "kinds", "parts"),
    [
        pytest.param(SINGLE, ["pretrained"], ["Linear(4, 0)"], id="one"),
        pytest.param(SINGLE, ["pretrained", "plain"], None, id="all"),
        pytest.param(FSDP1, ["pretrained"], FSDP1_PARTS, id="fsdp1"),
    ],
)
def test_training_and_resuming_with_odd_tensors(lab, setup, kinds, parts):
    folders, errors = lab.run(resume_with_odd_tensors, setup, kinds=kinds, parts=parts).results[0]
    assert_no_difference(errors)
    assert any(folder.endswith("resumed") for folder in folders)
    stock, ours = ({folder: contents(lab.folder / side / folder) for folder in folders} for side in SIDES)
    assert_no_difference(differences(stock, ours))
