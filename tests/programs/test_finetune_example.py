"""examples/finetune.py, on the real distilgpt2."""

import runpy
from pathlib import Path

import pytest
import torch
from support import TRANSFORMERS, tensors

from hfsavefix.selftest import training
from hfsavefix.selftest.setups import Setup

EXAMPLE = Path(__file__).parents[2] / "examples/finetune.py"


def run_the_example(setup, base):
    example = runpy.run_path(str(EXAMPLE))
    backend = setup.backend.rstrip("12")
    on_cpu = {} if backend == "zero3" else {"use_cpu": True, "ddp_backend": "gloo"}
    if setup.backend == "fsdp1":  # syncing module states needs a GPU
        config = example["backend_arguments"](backend)["fsdp_config"]
        on_cpu["fsdp_config"] = {**config, "sync_module_states": "false", "cpu_ram_efficient_loading": "false"}
    trainer = example["main"](backend, "saved", base, **on_cpu)
    sharded = training.is_sharded(trainer, base)
    inputs = {"input_ids": torch.tensor([trainer.train_dataset[0]["input_ids"]])}
    trainer.model_wrapped.eval()
    with torch.no_grad():
        logits = trainer.model_wrapped(**inputs).logits
    if trainer.is_world_process_zero():
        torch.save({"inputs": inputs, "logits": logits}, "live.pt")
    return sharded


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("backend", ["ddp", "fsdp2" if TRANSFORMERS >= (5,) else "fsdp1", "zero3"])
@pytest.mark.long(cases=["ddp", "zero3"])
def test_the_example_saves_the_model_it_trained(launcher, tmp_path, backend):
    import huggingface_hub

    setup = Setup(backend)
    if setup.unavailable():
        pytest.skip(setup.unavailable())
    files = ["config.json", "generation_config.json", "model.safetensors", "tokenizer*", "vocab.json", "merges.txt"]
    base = huggingface_hub.snapshot_download("distilbert/distilgpt2", allow_patterns=files)
    run = launcher.call("test_finetune_example:run_the_example", tmp_path, setup, timeout=300, base=base).checked()
    assert run.results[0] == (backend != "ddp")
    loaded = launcher.reload(tmp_path, saved="saved", base=base)
    assert loaded["symptom"] is None and loaded["difference"] < 1e-3
    name = "transformer.h.0.mlp.c_fc.weight"
    assert not torch.equal(tensors(tmp_path / "saved")[name], tensors(base)[name])
