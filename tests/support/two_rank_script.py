"""What each rank of a drawn program runs."""

import contextlib
import copy
import json
import os
import shutil
import time
import traceback
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed as dist
import transformers

from hfsavefix.selftest import models, training
from support.two_rank_programs import Program

ADDED, DROPPED = "value_head.weight", "model.norm.weight"
UMASK = 0o022


def switch_on(timeout):
    """The only thing that tells our side from stock's."""
    import hfsavefix

    hfsavefix.apply(timeout=timeout)


def main(setup, base, program, reports, shim_timeout, patience):
    """Runs the program, and writes how it ended into the folder `reports`."""
    os.umask(UMASK)
    if shim_timeout:
        switch_on(shim_timeout)
    script = Script(Program(**program), base)
    report = {"ending": "returns"}
    try:
        script.run()
    except Exception as error:
        traceback.print_exc()
        report = {"ending": f"raises {type(error).__name__}", "message": str(error)[:300]}
    report.update(seconds=time.monotonic() - script.began, is_sharded=script.is_sharded, given=script.folders_given)
    _leave(Path(reports), report, patience)


def _leave(reports, report, patience):
    """Waits for the other rank, and calls it hung after `patience`. Hanging up then frees it from its collective."""
    mine, others = (reports / f"{rank}.json" for rank in (dist.get_rank(), 1 - dist.get_rank()))
    _write_once(mine, report)
    deadline = time.monotonic() + patience
    while not others.exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    _write_once(others, {"ending": "hangs"})
    os._exit(0)  # the harness would wait for both ranks


def _write_once(path, report):
    with contextlib.suppress(FileExistsError), path.open("x") as file:
        json.dump(report, file)


class Script(transformers.TrainerCallback):
    def __init__(self, program, base):
        self.program, self.base, self.rank = program, base, dist.get_rank()
        self.began = time.monotonic()
        self.trainer = self.earlier = self.is_sharded = None
        self.folders_given = []  # to overrides

    def run(self):
        program, setup = self.program, self.program.setup
        model = training.load(setup, self.base)
        if program.override == "save_pretrained writes a note":
            model.__class__ = self.model_class(type(model))
        # Logging is collective, so it would hide that a rank is late.
        settings = {"logging_strategy": "no"}
        if setup.parallel:  # both ranks get the same rows
            settings["per_device_train_batch_size"] = models.ROWS
        if program.checkpoints:
            settings.update(save_strategy="steps", save_steps=1, save_total_limit=program.save_total_limit)
            settings.update(save_only_model=program.save_only_model)
        self.trainer = training.build(
            setup, self.base, self.trainer_class(), model, tokenizer=models.tokenizer(), **settings
        )
        if setup.parallel:  # without this, Trainer multiplies the loss by the number of ranks
            self.trainer.args.average_tokens_across_devices = True
        self.trainer.add_callback(self)
        self.trainer.train()
        if program.place == "script":
            self.save()

    def on_train_begin(self, *_, **__):
        self.is_sharded = training.is_sharded(self.trainer, self.base)
        self.began = time.monotonic()

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 1 and self.program.edit == "earlier":
            self.earlier = _mapped(torch.clone, self.state_dict())
        if state.global_step == 1 and self.program.place == "on_step_end":
            self.save()
        if state.global_step == training.STEPS and self.program.place == "loop":
            self.dawdle()

    def on_train_end(self, *_, **__):
        if self.program.place == "on_train_end":
            self.save()

    def dawdle(self):
        time.sleep(self.program.lateness if self.rank == self.program.late_rank else 0)

    def state_dict(self):
        if self.program.state_dict == "accelerator":
            return self.trainer.accelerator.get_state_dict(self.trainer.model_wrapped)
        return self.trainer.model.state_dict() if self.program.state_dict else None

    def edited_state_dict(self):
        edit = self.program.edit
        if edit == "earlier":
            return self.earlier
        state_dict = self.state_dict()
        if edit == "cast":
            return _mapped(lambda tensor: tensor.to(torch.bfloat16), state_dict)
        if state_dict and edit == "added":
            state_dict[ADDED] = torch.ones(3)
        if state_dict and edit == "dropped":
            del state_dict[DROPPED]
        return state_dict

    def save(self):
        save, arguments = self.call()
        self.dawdle()
        if self.program.callers == "all ranks" or self.rank == 0:  # noqa: SIM114 (two lines are the point)
            save(self.program.folder, **arguments)
        elif self.program.callers == "two branches":
            save(self.program.folder, **arguments)

    def call(self):
        """The function that saves, and its arguments. Every rank comes here, since a state dict may be gathered."""
        program, trainer = self.program, self.trainer
        arguments = {"state_dict": self.edited_state_dict()} if program.state_dict else {}
        if program.call == "second Trainer":
            return self.save_through_second_trainer, arguments
        if program.call != "save_pretrained":
            return getattr(trainer, program.call), arguments
        if program.max_shard_size:
            arguments["max_shard_size"] = program.max_shard_size
        if program.is_main_process:
            arguments["is_main_process"] = self.rank == 0
        if program.state_dict == "accelerator":
            return trainer.accelerator.unwrap_model(trainer.model_wrapped).save_pretrained, arguments
        return trainer.model.save_pretrained, arguments

    def save_through_second_trainer(self, folder):
        args = copy.deepcopy(self.trainer.args)
        args.deepspeed = args.deepspeed_plugin = None  # as W&B does: accelerate allows one engine
        self.trainer_class()(model=self.trainer.model, args=args).save_model(folder)

    def trainer_class(self):
        script, override = self, self.program.override or ""

        class Saving(transformers.Trainer):
            def _save(self, output_dir=None, state_dict=None):
                script.folders_given.append(str(output_dir))
                if override == "_save calls save_pretrained itself":
                    self.model.save_pretrained(output_dir, state_dict=state_dict, is_main_process=script.rank == 0)
                else:
                    super()._save(output_dir, state_dict)
                    script.write_by_hand(Path(output_dir))

        parent = Saving if override.startswith("_save") else transformers.Trainer

        class Exporting(parent):
            def _save_checkpoint(self, *args, **kwargs):
                super()._save_checkpoint(*args, **kwargs)
                self.save_model(f"run/export-{self.state.global_step}", _internal_call=True)

        return Exporting if self.program.call == "export" else parent

    def model_class(self, parent):
        def save_pretrained(model, save_directory, *args, **kwargs):
            self.folders_given.append(str(save_directory))
            parent.save_pretrained(model, save_directory, *args, **kwargs)
            self.write_by_hand(Path(save_directory))

        return type(parent.__name__, (parent,), {"save_pretrained": save_pretrained})

    def write_by_hand(self, folder):
        override = self.program.override
        if override == "_save writes a file for each rank":
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"rank-{self.rank}.txt").write_text(f"from rank {self.rank}")
        if self.rank != 0:
            return
        if override == "_save copies a file from beside the folder":
            shutil.copy(folder.parent / "args.json", folder)
        if override == "_save writes a head":
            safetensors.torch.save_file({ADDED: torch.ones(3)}, folder / "head.safetensors")
        if override == "save_pretrained writes a note":
            (folder / "note.txt").write_text("from the model")


def _mapped(function, state_dict):
    """The ranks that a gather leaves with None or {} keep that."""
    return state_dict and {name: function(tensor) for name, tensor in state_dict.items()}
