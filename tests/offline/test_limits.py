"""No file or count makes `check` or `recover` run on or exhaust memory, and no real model is refused."""

# ruff: noqa: F811
import json
import os
import subprocess
import sys

import pytest
import transformers
from support import read_json
from support.model_folders import codes, copy_of, edit, shelf  # noqa: F401

from hfsavefix.checkpoints import checkpoint
from hfsavefix.formats import checkpoints, limits

CAPPED = """
import json, pathlib, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
import hfsavefix

answers = {}
for folder in pathlib.Path(sys.argv[1]).iterdir():
    answers[folder.name] = [str(hfsavefix.check(folder, deep=True)), "recovered"]
    try:
        hfsavefix.recover(folder, pathlib.Path(sys.argv[2], folder.name))
    except hfsavefix.SaveError as error:
        answers[folder.name][1] = str(error)
pathlib.Path(sys.argv[2], "answers.json").write_text(json.dumps(answers))
"""
HUGE_FILES = {
    "config.json": "single",
    "generation_config.json": "single",
    "tokenizer.json": "single",
    "tokenizer_config.json": "single",
    "preprocessor_config.json": "single",
    "chat_template.jinja": "single",
    "merges.txt": "single",
    "tokenizer.model": "single",
    "model.safetensors.index.json": "sharded",
    "adapter_config.json": "adapter",
    "modules.json": "parts",
    "helper.py": "remote",
}
NOT_NEEDED = {"hfsavefix.json": "ours", "trainer_state.json": "single"}
HUGE_COUNTS = {
    "layers": {"num_hidden_layers": 2_000_000},
    "labels": {"num_labels": 2 * 10**9},
    "experts": {"num_hidden_layers": 5000, "num_local_experts": 5000},
    "nested": {"vision_config": {"backbone_config": {"depths": [2, 2 * 10**9]}}},
}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files and RLIMIT_DATA")
def test_under_a_cap_on_memory_and_time(copy_of, tmp_path):
    for name, kind in (HUGE_FILES | NOT_NEEDED).items():
        path = copy_of(kind, f"in/{name}") / name
        path.touch()
        os.truncate(path, 8 * 10**9)
    (tmp_path / "in/trainer_state.json/scheduler.pt").touch()  # makes it a checkpoint
    for name, changes in HUGE_COUNTS.items():
        edit(copy_of("single", f"in/{name}") / "config.json", **changes)
    base = str(tmp_path / "in/layers")
    edit(copy_of("adapter", "in/base") / "adapter_config.json", base_model_name_or_path=base)
    (tmp_path / "out").mkdir()
    subprocess.run([sys.executable, "-c", CAPPED, tmp_path / "in", tmp_path / "out"], check=True, timeout=300)
    for name, (checked, recovered) in read_json(tmp_path / "out/answers.json").items():
        if name in NOT_NEEDED:
            assert "will not load" not in checked and name in checked and recovered == "recovered"
        else:
            assert "will not load" in checked and "the limit" in checked and "the limit" in recovered, name


def test_a_count_of_any_name_ends_at_the_limit_on_parts(shelf, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PARTS", 20)
    assert codes(shelf / "single") == codes(shelf / "adapter") == ["too-large"]
    transformers.AutoModel.from_pretrained(shelf / "single")  # no hook is left behind


def test_the_largest_models_are_within_the_limits():
    text = {"num_hidden_layers": 200, "n_routed_experts": 2048, "vocab_size": 10**6, "moe_layers": list(range(200))}
    limits.require_counts({"text_config": text, "label2id": {"blocks": 20_000}}, "config.json")


@pytest.mark.parametrize("indent", [2, 4, None])
def test_a_long_trainer_state_is_never_refused(tmp_path, monkeypatch, indent):
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 2**17)
    path = tmp_path / "checkpoint-1/trainer_state.json"
    path.parent.mkdir()
    log = [{"loss": 0.5, "global_step": step} for step in range(5000)]
    text = json.dumps({"log_history": log, "global_step": 7}, indent=indent)
    path.write_text(text + "\n")
    assert path.stat().st_size > limits.MAX_FILE_BYTES
    assert checkpoints.step_of(path.parent) == 7 and "trainer_state" not in str(checkpoint.problems_of(path.parent))
    for damaged in (text[:-1], text[: text.rindex("]")].rstrip(), text.replace("2500", "\0")):
        path.write_text(damaged)
        assert "trainer_state.json" in str(checkpoint.problems_of(path.parent))
