"""`ddp-unwrap` and `fsdp-compile`: final saves, checkpoints, resume and load-best."""

import dataclasses

import pytest
import safetensors.torch
import torch
import transformers
from support import CHECKPOINTS, FULL, SINGLE, named, tensors, trained

import hfsavefix
from hfsavefix.selftest import models, scripts, training
from hfsavefix.selftest.setups import Setup

pytestmark = pytest.mark.slow
PREPARED = Setup("ddp", wrap=("prepare",))
LORA = dataclasses.replace(PREPARED, tuning="lora-head")
COMPILED = {"torch_compile": True, "torch_compile_backend": "eager"}
WRAPPED = named(
    {"prepare": PREPARED},
    {
        "lora": LORA,
        "ddp": Setup("ddp", wrap=("ddp",)),
        "compile": Setup("ddp", wrap=("compile",)),
        "compile-ddp": Setup("ddp", wrap=("ddp", "compile")),
        "ddp-compile": Setup("ddp", wrap=("compile", "ddp")),
        "compile-alone": Setup("single", ranks=1, wrap=("compile",)),
        "fsdp1-torch-compile": Setup("fsdp1", fsdp=FULL, args=COMPILED),
        "fsdp1-sharded-torch-compile": Setup("fsdp1", args=COMPILED),
        "fsdp2-torch-compile": Setup("fsdp2", args=COMPILED),
    },
)


def train(setup, base, resume=None, fixed=True):
    if fixed:
        hfsavefix.apply()
    trainer = training.build(setup, base, **CHECKPOINTS, remove_unused_columns=fixed)
    with training.without_tracing():  # the selftest's scenario traces for real
        trainer.train(resume)
    trainer.save_model("saved")
    training.record_logits(trainer, setup)
    return type(trainer.model).__name__, type(trainer.model_wrapped).__name__


@pytest.mark.parametrize("setup", WRAPPED)
@pytest.mark.stacks("4.39", cases=["prepare", "lora", "ddp", "fsdp1-torch-compile", "fsdp1-sharded-torch-compile"])
def test_final_save_checkpoint_and_resume(lab, setup):
    model, wrapped = lab.run(train, setup).results[0]
    lab.assert_right(setup)
    if setup.wrap:
        assert model in ("LlamaForCausalLM", "PeftModelForCausalLM")
        assert wrapped in ("DistributedDataParallel", "OptimizedModule")
    if setup.wrap or setup.fsdp == FULL:
        lab.assert_right(setup, "run/checkpoint-2")
    if setup.fsdp != FULL:  # accelerate cannot load a full state dict into a compiled FSDP1 model
        lab.run(train, setup, resume="run/checkpoint-1")
        lab.assert_right(setup)


@pytest.mark.parametrize(
    "setup",
    named({"prepare": PREPARED}, {"lora": LORA, "compile-ddp": Setup("ddp", wrap=("ddp", "compile"))}),
)
def test_load_best(lab, setup):
    lab.run(scripts.run, setup, script="load_best_and_save", fixed=True)
    lab.assert_loads_as_live(setup)


@pytest.mark.parametrize(
    "setup",
    named(
        {"module": PREPARED},
        {"experts": dataclasses.replace(PREPARED, model="mixtral"), "_orig_mod": Setup("ddp", wrap=("compile",))},
    ),
)
@pytest.mark.stacks("4.39")
def test_resume_from_a_checkpoint_that_stock_wrote_with_prefixes(lab, setup):
    lab.run(train, setup, fixed=False)
    assert all(name.startswith(("module.", "_orig_mod.")) for name in tensors(lab.folder / "run/checkpoint-1"))
    lab.run(train, setup, resume="run/checkpoint-1")
    lab.assert_right(setup)


@pytest.mark.stacks("4.39")
def test_resume_from_an_adapter_with_prefixes(lab):
    lab.run(train, LORA)
    checkpoint = lab.folder / "run/checkpoint-1"
    prefixed = {f"module.{name}": tensor.clone() for name, tensor in tensors(checkpoint).items()}
    safetensors.torch.save_file(prefixed, checkpoint / "adapter_model.safetensors")
    lab.run(train, LORA, resume="run/checkpoint-1")
    lab.assert_right(LORA)


def train_with_submodule(setup, base, pretrained, resume=None):
    class Plain(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            self.module = transformers.LlamaForCausalLM(config)

        def forward(self, input_ids, labels):
            return {"loss": self.module(input_ids=input_ids, labels=labels).loss}

    class Pretrained(transformers.PreTrainedModel):
        config_class = transformers.LlamaConfig
        forward = Plain.forward

        def __init__(self, config):
            super().__init__(config)
            self.module = transformers.LlamaForCausalLM(config)

    hfsavefix.apply()
    torch.manual_seed(3 if resume else 4)
    model = (Pretrained if pretrained else Plain)(transformers.LlamaConfig.from_pretrained(base))
    trainer = training.build(setup, base, model=model, **CHECKPOINTS)
    trainer.train(resume)
    trainer.save_model("resumed" if resume else "saved")
    if trainer.is_world_process_zero():
        torch.save(model.state_dict(), "state.pt")


@pytest.mark.parametrize("pretrained", [False, True])
def test_a_real_submodule_named_module_keeps_its_name(lab, pretrained):
    lab.run(train_with_submodule, PREPARED, pretrained=pretrained)
    live = torch.load(lab.folder / "state.pt", weights_only=True)
    assert "module.lm_head.weight" in live
    torch.testing.assert_close(tensors(lab.folder / "saved"), dict(live), atol=0, rtol=0)
    lab.run(train_with_submodule, PREPARED, pretrained=pretrained, resume="run/checkpoint-1")
    torch.testing.assert_close(tensors(lab.folder / "resumed"), dict(live))


def train_in_bf16(setup, base):
    hfsavefix.apply()
    model, seen = models.load(base, "full"), set()
    model.lm_head.register_forward_hook(lambda module, inputs, output: seen.add(str(output.dtype)))
    trainer = trained(setup, base, model=model, bf16=True)
    trainer.evaluate()
    return sorted(seen), type(trainer.optimizer).__name__


def test_a_wrapped_model_still_gets_mixed_precision_and_a_prepared_optimizer(lab):
    assert lab.run(train_in_bf16, Setup("ddp", wrap=("ddp",))).results[0] == [
        ["torch.bfloat16"],
        "AcceleratedOptimizer",
    ]


def train_with_compiled_blocks(setup, base, resume=None):
    hfsavefix.apply()
    model = models.load(base, "full")
    model.model.layers[0].mlp = torch.compile(model.model.layers[0].mlp, backend="eager")
    trainer = training.build(setup, base, model=model, **CHECKPOINTS)
    trainer.train(resume)
    trainer.save_model("saved")
    training.record_logits(trainer, setup)


@pytest.mark.parametrize("resumes", [False, True])
def test_blocks_compiled_one_by_one(lab, resumes):
    lab.run(train_with_compiled_blocks, SINGLE)
    if resumes:
        lab.run(train_with_compiled_blocks, SINGLE, resume="run/checkpoint-1")
    lab.assert_right(SINGLE)
