"""What goes to the mirror outside the checkpoints."""

import importlib.util
import itertools
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from support import SINGLE, moves, preemption, snapshot

import hfsavefix
from hfsavefix.mirror import store as all_stores
from hfsavefix.mirror.saves import Saves
from hfsavefix.mirror.store import Store
from hfsavefix.selftest import models, scripts
from hfsavefix.selftest.setups import Setup

TOKEN = "hf_secretsecretsecret"
SHARDS = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
LAYOUTS = {
    "one file": ["config.json", "model.safetensors", "tokenizer_config.json", "chat_template.jinja"],
    "no template": ["config.json", "model.safetensors", "tokenizer_config.json"],
    "shards": ["config.json", "model.safetensors.index.json", *SHARDS, "tokenizer.json"],
    "bin": ["config.json", "pytorch_model.bin", "additional_chat_templates/tools.jinja"],
}
ENTRY_POINTS = {"model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"}


def save(folder, layout, text):
    """Each on a new disk, so only the mirror knows of the other."""
    shutil.rmtree(folder, ignore_errors=True)
    saves = Saves(Store(str(folder.parent / "mirror")), folder, "", time.time())
    for name in LAYOUTS[layout]:
        (folder / "final" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "final" / name).write_text(text)
    return saves


def in_the_mirror(root):
    files = (path for path in root.glob("mirror/final/**/*") if path.is_file() and "_replaced" not in str(path))
    return {path.relative_to(root / "mirror/final").as_posix(): path.read_text() for path in files}


@pytest.mark.parametrize(("old", "new"), list(itertools.product(LAYOUTS, repeat=2)))
def test_wherever_the_store_fails_a_folder_is_old_new_or_without_an_entry_point(tmp_path, monkeypatch, old, new):
    monkeypatch.setattr(all_stores, "PAUSES", ())
    monkeypatch.setattr(all_stores.disk, "sync", lambda path: None)
    either = [dict.fromkeys(LAYOUTS[old], "old"), dict.fromkeys(LAYOUTS[new], "new")]
    for working in itertools.count():
        shutil.rmtree(tmp_path / "mirror", ignore_errors=True)
        first = save(tmp_path / "run", old, "old")
        first.send()
        assert first.wait() is None
        second, calls = save(tmp_path / "run", new, "new"), itertools.count()
        attempt = second.store._attempt
        second.store._attempt = lambda call, a=attempt, c=calls, w=working: a(call if next(c) < w else lambda: 1 / 0)
        second.send()
        failure, found = second.wait(), in_the_mirror(tmp_path)
        assert found in either or ENTRY_POINTS.isdisjoint(found)
        second.store._attempt = attempt
        second.send()
        assert second.wait() is None and in_the_mirror(tmp_path) == either[1]
        if failure is None:
            break
    assert working > 3


def test_a_script_may_delete_its_output_dir_once_it_is_mirrored(tmp_path):
    saves = save(tmp_path / "run", "shards", "new")
    saves.send()
    saves.wait()
    shutil.rmtree(tmp_path / "run")
    saves.send()
    assert saves.wait() is None and in_the_mirror(tmp_path) == dict.fromkeys(LAYOUTS["shards"], "new")


def with_secrets_and_logs(setup, base):
    Path("run").mkdir()
    Path("run/notes.txt").write_text("from before this process")
    time.sleep(0.05)
    hfsavefix.apply(auto_resume=True, mirror="mirror")
    models.tokenizer().save_pretrained("run/before-the-trainer")
    trainer = moves.build(setup, base, max_steps=2, hub_token=TOKEN)
    for name in ("train.log", "train.log.1", "slurm-7.out", "slurm-7.err", ".env", "wandb/run/output"):
        Path("run", name).parent.mkdir(parents=True, exist_ok=True)
        trainer.add_callback(scripts.AtStep(1, lambda name=name: Path("run", name).write_text(TOKEN)))
    trainer.train()
    trainer.save_model()
    Path("run/results.json").write_text("{}")
    assert trainer.args.hub_token == torch.load("run/training_args.bin", weights_only=False).hub_token == TOKEN
    copied = torch.load("mirror/training_args.bin", weights_only=False)
    assert copied.hub_token is None and copied.learning_rate == 0.01


@pytest.mark.slow
@pytest.mark.stacks("4.39")
def test_the_mirror_gets_what_the_process_wrote_but_for_logs_and_the_token(lab):
    lab.run(with_secrets_and_logs, SINGLE)
    names = snapshot(lab.folder / "mirror").keys()
    assert {"results.json", "before-the-trainer/tokenizer.json", "checkpoint-2/training_args.bin"} <= names
    assert "notes.txt" not in names
    assert not [name for name in names if TOKEN.encode() in (lab.folder / "mirror" / name).read_bytes()]
    preemption.wipe(lab)
    assert lab.run(preemption.script, SINGLE, mirror="mirror").results == [[3, 4, 5, 6, 7, 8]]


def save_and_leave(setup, base, how):
    hfsavefix.apply(mirror="mirror")
    preemption.slow_down(0.05)
    trainer = moves.build(setup, base, max_steps=1)
    trainer.train()
    trainer.save_model("run/checkpoint-8")
    if trainer.is_world_process_zero():
        models.tokenizer().save_pretrained("run/checkpoint-8")
        if how == "killed":
            preemption.wait_for(Path("mirror/checkpoint-8/tokenizer_config.json").exists)
            preemption.wait_for(Path("mirror/checkpoint-8/tokenizer.json").exists)
            os._exit(0)
        shutil.rmtree("run")


@pytest.mark.slow
@pytest.mark.parametrize(("setup", "how"), [(SINGLE, "killed"), (Setup("ddp"), "deleted")], ids=["killed", "deleted"])
def test_what_follows_a_save_does_not_depend_on_the_end_of_the_process(lab, setup, how):
    assert set(lab.start(save_and_leave, setup, how=how).codes) == {0}
    assert {"tokenizer.json", "model.safetensors"} <= snapshot(lab.folder / "mirror/checkpoint-8").keys()


def save_a_sentence_transformer(setup, base):
    import sentence_transformers
    import transformers

    hfsavefix.apply(mirror="mirror")
    moves.build(setup, base, max_steps=1).train()
    transformers.AutoModel.from_pretrained(base).save_pretrained("encoder")
    models.tokenizer().save_pretrained("encoder")
    sentence_transformers.SentenceTransformer("encoder", device="cpu").save_pretrained("run/final")


@pytest.mark.slow
@pytest.mark.skipif(importlib.util.find_spec("sentence_transformers") is None, reason="it is not installed")
def test_all_of_a_sentence_transformer_is_mirrored(lab):
    lab.run(save_a_sentence_transformer, SINGLE)
    assert snapshot(lab.folder / "mirror/final") == snapshot(lab.folder / "run/final")
    assert (lab.folder / "mirror/final/modules.json").exists()


AT_THE_END = """
import os, pathlib, sys, time
from hfsavefix.mirror import mirror, store

store.PAUSES = ()
mirror.of(sys.argv[1], time.time()).serve(pathlib.Path("run"), "", sends=True)
os.makedirs("run", exist_ok=True)
pathlib.Path("run/results.json").write_text("{}")
"""


@pytest.mark.slow
def test_a_real_process_uploads_as_it_ends_and_exits_with_1_if_it_cannot(store, tmp_path):
    def run():
        env = {**os.environ, **store.env}
        command = [sys.executable, "-c", AT_THE_END, store.url]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120)

    assert run().returncode == 0 and json.loads(store.read("results.json")) == {}
    store.go_away()
    try:
        failed = run()
    finally:
        store.come_back()
    assert failed.returncode == 1 and "is missing files of" in failed.stderr
