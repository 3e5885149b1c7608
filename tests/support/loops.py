"""A training loop with accelerate alone, which checkpoints with automatic naming."""

import os
from pathlib import Path

import accelerate
import torch

from hfsavefix.selftest import models, training


def accelerator_for(setup, **project):
    settings = training.backend_settings(setup)
    options = {"cpu": True}
    if "deepspeed" in settings:
        config = {**settings["deepspeed"], "bf16": {"enabled": False}, "train_micro_batch_size_per_gpu": 1}
        options = {
            "deepspeed_plugin": accelerate.DeepSpeedPlugin(hf_ds_config={**config, "gradient_accumulation_steps": 1})
        }
    elif "fsdp" in settings:
        os.environ["ACCELERATE_USE_FSDP"] = "true"
        options["fsdp_plugin"] = accelerate.FullyShardedDataParallelPlugin(
            fsdp_version=2,
            auto_wrap_policy="transformer_based_wrap",
            transformer_cls_names_to_wrap=["LlamaDecoderLayer"],
        )
    return accelerate.Accelerator(project_config=accelerate.utils.ProjectConfiguration(**project), **options)


class Loop:
    """Its dropout and AdamW show any state that a resume has lost."""

    def __init__(self, setup, base, folder="run", limit=None, seed=0):
        self.accelerator = accelerator_for(
            setup, project_dir=folder, automatic_checkpoint_naming=True, total_limit=limit
        )
        model = models.load(base, "full").train()
        for layer in model.model.layers:
            layer.self_attn.attention_dropout = 0.3
        torch.manual_seed(seed)
        self.model, self.optimizer = self.accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.01))
        self.step, self.folder = 0, Path(folder)
        self.accelerator.register_for_checkpointing(self)

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]

    def train(self, steps, every=2, at_step=lambda step: None):
        while self.step < steps:
            self.accelerator.backward(self.model(**models.batch("llama")).loss)
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.step += 1
            at_step(self.step)
            if self.step % every == 0:
                self.accelerator.project_configuration.iteration = self.step
                self.accelerator.save_state()
