"""Scripts that do a thing in their own way leave the same files, tensors and live weights as on stock."""

import copy
import os
import shutil
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers
from support import CHECKPOINTS, SINGLE, TRANSFORMERS, snapshot

import hfsavefix
from hfsavefix.formats.checkpoints import RECORD, is_only_ours
from hfsavefix.selftest import models, training
from hfsavefix.selftest.setups import Setup

pytestmark = pytest.mark.slow


def lora(**settings):
    return peft.LoraConfig(r=2, target_modules=["q_proj"], **settings)


def checkpointed(setup, base, trainer_class=None, **settings):
    trainer = training.build(setup, base, trainer_class, **{**CHECKPOINTS, **settings})
    trainer.train()
    return trainer


def an_override_skips_a_folder_that_exists(setup, base):
    class Skips(transformers.Trainer):
        def save_model(self, output_dir=None, _internal_call=False):
            if not os.path.exists(output_dir):
                super().save_model(output_dir, _internal_call)

    return checkpointed(setup, base, Skips).model


def an_override_renames_its_folder_into_place(setup, base):
    class Renames(transformers.Trainer):
        def _save(self, output_dir=None, state_dict=None):
            if self.args.should_save:
                super()._save(f"{output_dir}.tmp", state_dict)
                os.rename(f"{output_dir}.tmp", output_dir)

    return checkpointed(setup, base, Renames, save_only_model=True).model


def an_override_asks_for_the_side_files_alone(setup, base):
    class HeadOnly(transformers.Trainer):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, {} if TRANSFORMERS >= (5,) else None)
            torch.save({}, Path(output_dir, "pytorch_model.bin"))
            torch.save(self.model.lm_head.state_dict(), Path(output_dir, "head.pt"))

    return checkpointed(setup, base, HeadOnly).model


def the_optimizer_is_deleted_before_the_save(setup, base):
    trainer = checkpointed(setup, base, model=models.load(base, "lora"))
    del trainer.optimizer
    trainer.save_model("saved")
    model = trainer.model
    del trainer.model
    model.save_pretrained("again")
    return model


def the_last_step_is_written_again_without_the_optimizer(setup, base):
    trainer = checkpointed(setup, base)
    trainer.args.save_only_model = True
    trainer._save_checkpoint(trainer.model, None)
    return trainer.model


def a_merged_copy_is_saved_into_a_checkpoint(setup, base):
    model = checkpointed(setup, base, model=models.load(base, "lora")).model.merge_and_unload()
    model.save_pretrained("run/checkpoint-2")
    return model


def an_override_puts_a_merged_copy_beside_each_adapter(setup, base):
    class Merges(transformers.Trainer):
        def save_model(self, output_dir=None, _internal_call=False):
            super().save_model(output_dir, _internal_call)
            copy.deepcopy(self.model).merge_and_unload().save_pretrained(output_dir)

    return checkpointed(setup, base, Merges, model=models.load(base, "lora")).model


def a_plain_module_is_saved_beside_its_adapter(setup, base):
    model = torch.nn.ModuleDict({"inner": models.load(base, "lora")})
    model["inner"].save_pretrained("saved")
    training.build(setup, base, model=model).save_model("saved")
    return model


def an_adapter_wraps_whole_attention_layers(setup, base):
    config = peft.AdaptionPromptConfig(adapter_layers=1, adapter_len=2, task_type="CAUSAL_LM")
    model = peft.get_peft_model(models.load(base, "full"), config)
    model.save_pretrained("saved")
    return model


def a_resume_adds_the_adapter_that_the_script_has_not_built(setup, base):
    def adapted(*names):
        model = peft.get_peft_model(models.load(base, "full"), lora(), "task")
        for name in names:
            model.add_adapter(name, lora())
        return model

    checkpointed(setup, base, model=adapted("reference"))
    trainer = training.build(setup, base, model=adapted(), max_steps=3, **CHECKPOINTS)
    trainer.train(resume_from_checkpoint=True)
    return trainer.model


def a_stream_follows_data_with_a_length(setup, base):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(models.dataset("llama", 40))

    checkpointed(setup, base, per_device_train_batch_size=4, max_steps=4)
    trainer = training.build(setup, base, per_device_train_batch_size=4, max_steps=6, **CHECKPOINTS)
    trainer.train_dataset = Stream()
    trainer.train(resume_from_checkpoint=True)
    return trainer.model


def a_folder_that_is_no_checkpoint_is_tried_first(setup, base):
    trainer = training.build(setup, base)
    with pytest.raises(FileNotFoundError):
        trainer.train(shutil.copytree(base, "weights"))
    shutil.copytree(base, "run/checkpoint-0")
    with pytest.raises(FileNotFoundError):
        trainer.train(resume_from_checkpoint=True)
    shutil.rmtree("run/checkpoint-0")
    trainer.train()
    return trainer.model


def a_finished_run_goes_through_its_data_at_the_end(setup, base):
    class Counts(transformers.TrainerCallback):
        def on_train_end(self, *_, train_dataloader, **__):
            Path(f"{len(list(train_dataloader))} batches").touch()

    checkpointed(setup, base)
    trainer = training.build(setup, base, **CHECKPOINTS)
    trainer.add_callback(Counts())
    trainer.train(resume_from_checkpoint=True)
    return trainer.model


def a_tokenizer_counts_its_saves(setup, base):
    class Counts(transformers.PreTrainedTokenizerFast):
        def save_pretrained(self, folder, **settings):
            Path(f"save-{len(list(Path().glob('save-*')))}").touch()
            return super().save_pretrained(folder, **settings)

    return checkpointed(setup, base, tokenizer=Counts(tokenizer_object=models.tokenizer().backend_tokenizer)).model


PROGRAMS = [
    an_override_skips_a_folder_that_exists,
    an_override_renames_its_folder_into_place,
    an_override_asks_for_the_side_files_alone,
    the_optimizer_is_deleted_before_the_save,
    the_last_step_is_written_again_without_the_optimizer,
    a_merged_copy_is_saved_into_a_checkpoint,
    an_override_puts_a_merged_copy_beside_each_adapter,
    a_plain_module_is_saved_beside_its_adapter,
    an_adapter_wraps_whole_attention_layers,
    a_resume_adds_the_adapter_that_the_script_has_not_built,
    a_stream_follows_data_with_a_length,
    a_folder_that_is_no_checkpoint_is_tried_first,
    a_finished_run_goes_through_its_data_at_the_end,
    a_tokenizer_counts_its_saves,
]


def run(setup, base, program, side):
    if side == "shim":
        hfsavefix.apply()
    os.makedirs(side, exist_ok=True)
    os.chdir(side)
    safetensors.torch.save_model(globals()[program](setup, base), f"live-{os.environ.get('RANK')}.safetensors")


def left_by(lab, setup, program, side):
    lab.run(run, setup, program=program.__name__, side=side)
    names = [name for name in snapshot(lab.folder / side) if not (is_only_ours(Path(name).name) or RECORD in name)]
    weights = [name for name in names if name.endswith(".safetensors")]
    return sorted(names), {name: safetensors.torch.load_file(lab.folder / side / name) for name in weights}


@pytest.mark.parametrize(
    ("program", "setup"),
    [
        *(pytest.param(program, SINGLE, id=program.__name__) for program in PROGRAMS),
        pytest.param(an_override_renames_its_folder_into_place, Setup("ddp"), id="a renamed folder under DDP"),
    ],
)
def test_it_leaves_what_stock_does(lab, program, setup):
    (stocks_names, stocks_weights), (names, weights) = (left_by(lab, setup, program, s) for s in ("stock", "shim"))
    assert names == stocks_names
    torch.testing.assert_close(weights, stocks_weights, atol=0, rtol=0)
    assert all((folder / RECORD).exists() for folder in lab.folder.glob("shim/run/checkpoint-*"))
