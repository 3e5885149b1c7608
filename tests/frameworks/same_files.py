"""Frameworks on top of Trainer leave the same files with and without `hfsavefix run`.

Each needs an environment of its own, so a plain pytest does not collect this file: run `nox -s frameworks`.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

from hfsavefix.selftest.launcher import NO_CLOUD

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUR_RECORDS = {"hfsavefix.json", "hfsavefix-checkpoint.json", "epoch_start_rng_0.json"}
ENVIRONMENT = {
    **NO_CLOUD,
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "AXOLOTL_DO_NOT_TRACK": "1",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "WANDB_MODE": "disabled",
    "USE_HF": "1",  # or ms-swift asks ModelScope
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",  # PEFT writes a set to its config
    "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
}
TRAINING = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.01, "gradient_checkpointing": False, "bf16": False}


def swift(inputs, resume, **settings):
    settings = {
        **TRAINING,
        "model": inputs / "base",
        "model_type": "llama",
        "template": "chatml",
        "dataset": inputs / "data.jsonl",
        "output_dir": "out",
        "add_version": False,
        "check_model": False,
        "use_cpu": True,
        "torch_dtype": "float32",
        "fp16": False,
        "gradient_accumulation_steps": 1,
        "dataloader_num_workers": 0,
        "report_to": "none",
        **settings,
        **resume,
    }
    return ["swift", "sft", *(str(word) for name, value in settings.items() for word in (f"--{name}", value))]


def swift_with_pissa(inputs, resume):
    return swift(inputs, resume, init_weights="pissa")


def axolotl(inputs, resume):
    settings = {
        **TRAINING,
        "base_model": str(inputs / "base"),
        "datasets": [{"path": str(inputs / "data.jsonl"), "type": "alpaca"}],
        "dataset_num_proc": 1,
        "output_dir": "out",
        "sequence_len": 128,
        "micro_batch_size": 1,
        "gradient_accumulation_steps": 1,
        "optimizer": "adamw_torch",
        "seed": 0,
        **resume,
    }
    Path("config.yaml").write_text(json.dumps(settings))
    return ["axolotl", "train", "config.yaml", "--launcher", "python"]


def llamafactory(inputs, resume):
    settings = {
        **TRAINING,
        "model_name_or_path": str(inputs / "base"),
        "template": "chatml",
        "dataset_dir": str(inputs),
        "dataset": "data",
        "output_dir": "out",
        "do_train": True,
        "finetuning_type": "lora",
        "use_cpu": True,
        "per_device_train_batch_size": 1,
        "report_to": "none",
        **resume,
    }
    Path("config.yaml").write_text(json.dumps(settings))
    Path("torchaudio.py").touch()  # imported, but used only for audio; see excludes.txt
    return ["llamafactory-cli", "train", "config.yaml"]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """A tiny Llama with a real tokenizer, and eight rows in Alpaca's format."""
    folder = tmp_path_factory.mktemp("inputs")
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.save_pretrained(folder / "base")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))
    model.save_pretrained(folder / "base")
    rows = ({"instruction": f"Double {n}.", "input": "", "output": f"It is {2 * n}."} for n in range(8))
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "dataset_info.json").write_text(json.dumps({"data": {"file_name": "data.jsonl"}}))
    return folder


def run(command, log):
    work = Path.cwd()
    path = os.pathsep.join(filter(None, [str(work), os.environ.get("PYTHONPATH")]))
    caches = {"HF_HOME": str(work / "cache"), "MODELSCOPE_CACHE": str(work / "cache")}
    env = {**os.environ, **ENVIRONMENT, **caches, "PYTHONPATH": path}
    with log.open("w") as file:
        status = subprocess.run(command, env=env, stdout=file, stderr=subprocess.STDOUT, timeout=300).returncode
    assert status == 0, f"{log}:\n{log.read_text()[-3000:]}"


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def assert_same(ours, stock):
    assert any(path.name == "hfsavefix.json" for path in ours.rglob("*")), "the fixes did not reach the framework"
    names = {name for name in files_in(ours) if Path(name).name not in OUR_RECORDS}
    assert names == files_in(stock)
    for name in sorted(names):
        found, expected = ours / name, stock / name
        if found.suffix == ".safetensors":
            found, expected = map(safetensors.torch.load_file, (found, expected))
            torch.testing.assert_close(found, expected, atol=0, rtol=0, msg=f"{name}: {{}}".format)
        elif found.name == "optimizer.pt":
            found, expected = (torch.load(path, weights_only=True)["state"] for path in (found, expected))
            torch.testing.assert_close(found, expected, atol=0, rtol=0, msg=f"{name}: {{}}".format)
        elif found.name.endswith(("config.json", "tokenizer.json", "args.json")):
            assert json.loads(found.read_text()) == json.loads(expected.read_text()), name


@pytest.mark.timeout(1500)
@pytest.mark.parametrize(
    "framework",
    [swift, swift_with_pissa, axolotl, llamafactory],
    ids=["ms-swift-lora", "ms-swift-pissa", "axolotl", "llamafactory"],
)
def test_a_run_and_its_resumption_leave_the_same_files(framework, inputs, tmp_path, monkeypatch):
    """Both sides run in one folder, in turn, since the frameworks record absolute paths."""
    work = tmp_path / "work"
    for side, prefix in {"stock": [], "ours": [sys.executable, "-m", "hfsavefix", "run"]}.items():
        work.mkdir()
        monkeypatch.chdir(work)
        run([*prefix, *framework(inputs, {})], tmp_path / f"{side}-trained.log")
        shutil.copytree("out", "trained")
        shutil.rmtree("out/checkpoint-4")
        first_checkpoint = Path("out/checkpoint-2/optimizer.pt")
        written = first_checkpoint.stat().st_mtime_ns
        resume = {"resume_from_checkpoint": "out/checkpoint-2"}
        run([*prefix, *framework(inputs, resume)], tmp_path / f"{side}-resumed.log")
        assert first_checkpoint.stat().st_mtime_ns == written, "it started again"
        assert json.loads(Path("out/checkpoint-4/trainer_state.json").read_text())["global_step"] == 4
        work.rename(tmp_path / side)
    for folder in ("trained", "out"):
        assert_same(tmp_path / "ours" / folder, tmp_path / "stock" / folder)
