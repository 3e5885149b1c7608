"""Good model folders of each kind, written in this process by the real libraries, and ways of editing them."""

import json
import os
import random
import shutil

import peft
import pytest
import safetensors.torch
import torch
import transformers

import hfsavefix
from hfsavefix.selftest import models
from support import read_json

CODE = {
    "configuration_tiny.py": "from transformers import LlamaConfig\n\n\n"
    "class TinyConfig(LlamaConfig):\n    model_type = 'tiny'\n",
    "modeling_tiny.py": "from .configuration_tiny import TinyConfig\nfrom .helper import Base\n\n\n"
    "class Tiny(Base):\n    config_class = TinyConfig\n",
    "helper.py": "from transformers import LlamaForCausalLM\n\nBase = LlamaForCausalLM\n",
}


def trained(model, seed):
    """Every trainable value moves, so that a tensor that fails to load shows."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn(parameter.shape, generator=generator) / 10
    return model.eval()


def llama(seed=0, **changes):
    config = transformers.LlamaConfig(**{**models._DECODER, **changes})
    torch.manual_seed(0)
    return trained(transformers.LlamaForCausalLM(config), seed)


def adapted(base, config=None, name="default", vocabulary=None, kind=transformers.LlamaForCausalLM, **options):
    model = kind.from_pretrained(base, **options)
    torch.manual_seed(0)
    if vocabulary:
        model.resize_token_embeddings(vocabulary)
    return trained(peft.get_peft_model(model, config or lora(), name), 1)


def lora(**changes):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM", **changes})


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=torch.tensor([[3, 5, 7, 11]])).logits


def edit(path, drop=(), **changes):
    path.write_text(json.dumps({key: value for key, value in (read_json(path) | changes).items() if key not in drop}))


def rewrite(path, change):
    state = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
    safetensors.torch.save_file(change(state), path, {"format": "pt"})


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def redate(folder, seed):
    """As a copy or a download does: any file may come out the newest."""
    chance = random.Random(seed)
    for path in sorted(folder.rglob("*")):
        os.utime(path, (chance.randrange(10**9, 2 * 10**9),) * 2)


def codes(folder, **options):
    return [problem.code for problem in hfsavefix.check(folder, **options).problems]


def _write(root):
    model = llama()
    for kind, options in {"single": {}, "sharded": {"max_shard_size": "15KB"}, "variant": {"variant": "fp16"}}.items():
        model.save_pretrained(root / kind, **options)
        models.tokenizer().save_pretrained(root / kind)
    for kind in ("bin", "both", "remote", "named weights"):
        shutil.copytree(root / "single", root / kind)
    for kind in ("bin", "both"):
        torch.save(model.state_dict(), root / kind / "pytorch_model.bin")
    (root / "bin/model.safetensors").unlink()
    (root / "named weights/model.safetensors").rename(root / "named weights/consolidated.safetensors")
    edit(root / "named weights/config.json", transformers_weights="consolidated.safetensors")
    for name, text in CODE.items():
        (root / "remote" / name).write_text(text)
    auto_map = {"AutoConfig": "configuration_tiny.TinyConfig", "AutoModelForCausalLM": "modeling_tiny.Tiny"}
    edit(root / "remote/config.json", auto_map=auto_map, model_type="tiny", architectures=["Tiny"])
    hfsavefix.recover(root / "single", root / "ours")
    adapted(root / "single").save_pretrained(root / "adapter")
    adapted(root / "single", name="mine").save_pretrained(root / "named adapter")

    parts = shutil.copytree(root / "single", root / "parts")  # the layout of sentence-transformers
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense", "3_Normalize": "Normalize"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    (parts / "modules.json").write_text(json.dumps(modules))
    for part in ("1_Pooling", "2_Dense"):
        (parts / part).mkdir()
        (parts / part / "config.json").write_text("{}")
    safetensors.torch.save_file({"linear.weight": torch.ones(4, 16)}, parts / "2_Dense/model.safetensors")


@pytest.fixture(scope="session")
def shelf(tmp_path_factory):
    root = tmp_path_factory.getbasetemp() / "shelf"
    if not root.exists():
        _write(root)
    return root


@pytest.fixture
def copy_of(shelf, tmp_path):
    return lambda kind, name="my model": shutil.copytree(shelf / kind, tmp_path / name, dirs_exist_ok=True)
