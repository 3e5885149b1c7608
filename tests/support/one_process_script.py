"""What each process of a drawn life runs, and how its saves are loaded again without hfsavefix."""

import copy
import dataclasses
import hashlib
import inspect
import json
import os
import pickle
import traceback
from pathlib import Path

import peft
import safetensors.torch
import torch
import transformers

from hfsavefix.selftest import models, training
from support import SINGLE, TRANSFORMERS
from support.one_process_programs import Life, Start
from support.two_rank_script import UMASK

ROWS, BATCH = 8, 2
OWN_FORMAT, PREFIX, FIRST_ADAPTER = "trained.pt", "backbone.", "first-adapter"
# For each model: its class, the layers that get LoRA, and its head.
PARTS = {
    "llama": ("LlamaForCausalLM", ["q_proj", "v_proj"], "lm_head"),
    "tied": ("LlamaForCausalLM", ["q_proj", "v_proj"], "lm_head"),
    "neox": ("GPTNeoXForCausalLM", ["query_key_value"], None),
    "qwen3-moe": ("Qwen3MoeForCausalLM", ["q_proj", "v_proj"], "lm_head"),
    "llava": ("LlavaForConditionalGeneration", ["q_proj", "v_proj"], "multi_modal_projector"),
    "bert": ("BertForSequenceClassification", ["query", "value"], "classifier"),
    "t5": ("T5ForConditionalGeneration", ["q", "v"], "lm_head"),
    "nn.Module": (None, ["hidden"], "head"),
}
# An adapter that is merged before training is on other layers.
FIRST_TARGETS = {"neox": ["dense"], "bert": ["key"], "t5": ["o"], "nn.Module": ["head"]}


# The models.


class Module(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = torch.nn.Embedding(models.VOCABULARY, 8), torch.nn.LayerNorm(8)
        self.hidden, self.dropout, self.head = torch.nn.Linear(8, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 2)

    def forward(self, input_ids, labels):
        logits = self.head(self.dropout(self.norm(self.hidden(self.table(input_ids).mean(1)))))
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


def write_base(kind, where):
    torch.manual_seed(0)
    if kind == "nn.Module":
        Path(where).mkdir()
        safetensors.torch.save_file(Module().state_dict(), Path(where, "model.safetensors"))
    elif kind == "bert":  # it lacks the classifier and the pooler, and names another architecture
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.BertConfig(vocab_size=models.VOCABULARY, max_position_embeddings=8, **sizes)
        transformers.BertForMaskedLM(config).save_pretrained(where)
    else:
        model = models.create(kind)
        model.config.attention_dropout = 0.1  # so that a resume needs the RNG state
        model.save_pretrained(where)


def load_whole(life, folder):
    if life.model == "nn.Module":
        model = Module()
        model.load_state_dict(safetensors.torch.load_file(Path(folder, "model.safetensors")))
        return model
    loading = {}
    if life.bits:
        # A layer that the base lacks cannot be quantized.
        settings = {"llm_int8_skip_modules": ["bert.pooler.dense", "classifier"]} if life.model == "bert" else {}
        settings[f"load_in_{life.bits}bit"] = True
        loading["quantization_config"] = transformers.BitsAndBytesConfig(**settings)
        # Up to 4.57 the rest would be in float16, in which AdamW gives NaN.
        loading["dtype" if TRANSFORMERS >= (4, 56) else "torch_dtype"] = torch.float32
    model = getattr(transformers, PARTS[life.model][0]).from_pretrained(folder, **loading)
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # on some CPUs, an evaluation would repack 4-bit weights
            module.support_avx512bf16_for_cpu = False
    return model


def load_base(life, base):
    model = load_whole(life, base)
    if life.tuning == "resized":
        model.resize_token_embeddings(models.VOCABULARY + 4)
    return model


def with_lora(life, model, targets=None):
    _, usual_targets, head = PARTS[life.model]
    head = head or next(name for name, child in model.named_children() if child is model.get_output_embeddings())
    saved = [head] if life.tuning == "modules_to_save" else None
    config = peft.LoraConfig(
        r=2, target_modules=targets or usual_targets, modules_to_save=saved, lora_dropout=0.1, init_lora_weights=False
    )
    return peft.get_peft_model(model, config)


def batch(life):
    columns = models.batch(life.model, ROWS)
    if life.model in ("bert", "nn.Module"):
        columns["labels"] = torch.arange(ROWS) % 2
    return columns


@torch.no_grad()
def answer(life, model):
    was_training = model.training
    logits = model.eval()(**batch(life))["logits"]
    model.train(was_training)
    return logits[:2].float().flatten()[-400:].tolist()


def digest(model):
    """A hash of the live weights. It does not ask `state_dict`, which a script may override."""
    found = hashlib.sha256()
    for _, parameter in sorted(model.named_parameters()):
        found.update(parameter.data.contiguous().view(torch.uint8).numpy().tobytes())
    return found.hexdigest()[:12]


def trained_tensors(model):
    return {name: tensor.detach().clone() for name, tensor in model.named_parameters() if tensor.requires_grad}


def reload(life, base, saves):
    """The answer of each saved folder, or why it has none."""
    life, answers = Life(**life), {}
    torch.manual_seed(99)  # what the files lack must not come out right by chance
    for folder, kind in saves.items():
        try:
            if kind == "whole":
                model = load_whole(life, folder)
            else:
                model = load_base(life, base)
                if life.tuning == "second lora":
                    model = peft.PeftModel.from_pretrained(model, FIRST_ADAPTER).merge_and_unload()
                model = peft.PeftModel.from_pretrained(model, folder)
            answers[folder] = answer(life, model)
        except Exception as error:
            answers[folder] = repr(error)[:200]
    return answers


# The overrides. Their classes are at the top level, so that they pickle.

given = []  # each call of an override, with its folder


class OwnLoading(transformers.Trainer):
    def write(self, folder):
        given.append(f"write {folder}")
        os.makedirs(folder, exist_ok=True)
        torch.save(trained_tensors(self.model), Path(folder, OWN_FORMAT))

    def _load_from_checkpoint(self, resume_from_checkpoint, model=None):
        given.append(f"load {resume_from_checkpoint}")
        weights = torch.load(Path(resume_from_checkpoint, OWN_FORMAT), weights_only=True)
        self.model.load_state_dict(weights, strict=False)


class OwnSave(OwnLoading):
    def _save(self, output_dir=None, state_dict=None):
        self.write(output_dir)

    def _load_best_model(self):
        self._load_from_checkpoint(self.state.best_model_checkpoint)


class OwnSaveModel(OwnLoading):
    def save_model(self, output_dir=None, _internal_call=False):
        self.write(output_dir)


class TrainedAlone(transformers.Trainer):
    prefix = ""

    def _save(self, output_dir=None, state_dict=None):
        given.append(f"_save {output_dir}")
        os.makedirs(output_dir, exist_ok=True)
        weights = {self.prefix + name: tensor for name, tensor in trained_tensors(self.model).items()}
        safetensors.torch.save_file(weights, Path(output_dir, "model.safetensors"))


class RenamingSave(TrainedAlone):
    prefix = PREFIX


class AddingAFile(transformers.Trainer):
    def _save(self, output_dir=None, state_dict=None):
        given.append(f"_save {output_dir}")
        super()._save(output_dir, state_dict)
        Path(output_dir, "weights.txt").write_text(digest(self.model))


class NotingLoads(transformers.Trainer):
    def _load_from_checkpoint(self, resume_from_checkpoint, model=None):
        given.append(f"load {resume_from_checkpoint}")
        super()._load_from_checkpoint(resume_from_checkpoint, model)


class OwnLoader(transformers.Trainer):
    def get_train_dataloader(self):
        return self.accelerator.prepare(torch.utils.data.DataLoader(self.train_dataset, batch_size=1))


class Unhashable:
    def __eq__(self, other):
        return self is other


class RenamingLoad:
    def load_state_dict(self, state_dict, strict=True):
        return super().load_state_dict({name[len(PREFIX) :]: tensor for name, tensor in state_dict.items()}, strict)


class Renaming(RenamingLoad):
    def state_dict(self, *args, **kwargs):
        return {PREFIX + name: tensor for name, tensor in super().state_dict(*args, **kwargs).items()}


class Annotating:
    def save_pretrained(self, save_directory, *args, **kwargs):
        given.append(f"save_pretrained {save_directory}")
        super().save_pretrained(save_directory, *args, **kwargs)
        Path(save_directory, "weights.txt").write_text(digest(self))


@dataclasses.dataclass
class LargerState(transformers.TrainerState):
    rows_seen: int = 0


TRAINERS = {
    "_save writes its own format": OwnSave,
    "save_model writes its own format": OwnSaveModel,
    "_save writes the trained tensors alone": TrainedAlone,
    "_save and load_state_dict rename": RenamingSave,
    "_save adds a file": AddingAFile,
    "_load_from_checkpoint notes its folder": NotingLoads,
    "get_train_dataloader sets the batch": OwnLoader,
}
MODEL_MIXINS = {
    "state_dict and load_state_dict rename": Renaming,
    "_save and load_state_dict rename": RenamingLoad,
    "save_pretrained adds a file": Annotating,
}


def mixed(mixin, parent):
    name = f"My{parent.__name__}"
    globals()[name] = type(name, (mixin, parent), {"__module__": __name__})  # where pickle looks for it
    return globals()[name]


# The script.


def main(life, start, base, path, shim, report):
    """Runs one start, and writes what it saw to the file `report`. If there is a `path`, it resumes from that."""
    os.umask(UMASK)
    if shim:
        import hfsavefix

        hfsavefix.apply()
    script = Script(Life(**life), Start(**start), base, report)
    try:
        script.run(path)
    except Exception as error:
        traceback.print_exc()
        names = [cls.__name__ for cls in type(error).__mro__]
        script.leave(f"raises {'SaveError' if 'SaveError' in names else names[0]}", str(error)[:600])
    script.leave("returns")


class Script(transformers.TrainerCallback):
    def __init__(self, life, start, base, report):
        self.life, self.start, self.base, self.report = life, start, base, report
        self.target = os.path.normpath(Path(start.folder, life.target))
        self.trainer = None
        self.trainings = []  # the weights that each train() began with, stepped through, wrote and ended with
        self.saves = {}  # by folder: whether it holds a whole model or an adapter, and the live answer
        self.seen = {}  # all else that a script could act on
        self.last_checkpoints = []  # before and after
        self.beyond_lora = []  # the base's tensors that were trained, resized or drawn at random

    def leave(self, ending, message=""):
        names = ("trainings", "saves", "seen", "last_checkpoints", "beyond_lora")
        report = {"ending": ending, "message": message, "given": given, **{n: getattr(self, n) for n in names}}
        Path(self.report).write_text(json.dumps(report, default=str))
        os._exit(0)

    def run(self, path):
        self.trainer = self.build_trainer(self.build_model())
        last = self.look_for_checkpoint()
        self.train(path or {"True": True, "get_last_checkpoint": last}.get(self.start.resume))
        if self.start.saves:
            if self.life.own_files:
                self.write_own_files()
            self.save(self.target)
            self.go_on(self.life.sequel)
            config = getattr(self.trainer.model, "config", None)
            self.seen["config"] = config and config.to_dict()
        self.look_for_checkpoint()

    def build_model(self):
        life = self.life
        transformers.set_seed(1)
        model = load_base(life, self.base)
        if life.override in MODEL_MIXINS:
            model.__class__ = mixed(MODEL_MIXINS[life.override], type(model))
        if life.tuning == "full":
            return model
        if life.tuning == "second lora":
            model = with_lora(life, model, FIRST_TARGETS.get(life.model, ["o_proj"]))
            model.save_pretrained(FIRST_ADAPTER)
            model = model.merge_and_unload()
        model = with_lora(life, model)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            is_unfrozen = life.tuning == "unfrozen" and "norm" in name.lower()
            is_resized = life.tuning == "resized" and len(parameter) == models.VOCABULARY + 4
            is_drawn = life.model == "bert" and ("pooler" in name or "classifier" in name)
            if is_unfrozen:
                parameter.requires_grad_()
            if is_unfrozen or is_resized or is_drawn:
                self.beyond_lora.append(name)
        return model

    def build_trainer(self, model):
        life, start, flags = self.life, self.start, self.start.flags or ""
        settings = {
            "output_dir": start.folder,
            "max_steps": start.steps,
            "optim": "adamw_torch",
            "learning_rate": start.rate,
            "lr_scheduler_type": "inverse_sqrt",  # it changes at each step, whatever max_steps is
            "per_device_train_batch_size": BATCH * 2 if "another batch" in flags else BATCH,
            "gradient_accumulation_steps": life.accumulation * 2 if "accumulation" in flags else life.accumulation,
            "ignore_data_skip": "ignore_data_skip" in flags,
            "remove_unused_columns": False,
            "save_strategy": "steps",
            "save_steps": 1,
            "save_total_limit": life.save_total_limit,
            "save_only_model": life.save_only_model,
        }
        if life.best_step:
            settings.update(eval_strategy="steps", eval_steps=1, prediction_loss_only=True)
            settings.update(load_best_model_at_end=True, metric_for_best_model="score", greater_is_better=True)
        if "logging_dir" in inspect.signature(transformers.TrainingArguments).parameters:
            settings["logging_dir"] = "logs"  # the default holds the time of day
        trainer_class = TRAINERS.get(life.override, transformers.Trainer)
        if life.oddity == "an unhashable Trainer":
            trainer_class = mixed(Unhashable, trainer_class)
        if life.oddity == "a TrainerState with more fields":
            transformers.trainer.TrainerState = LargerState
        columns = batch(life)
        rows = [{name: column[row] for name, column in columns.items()} for row in range(ROWS)]
        parts = {"train_dataset": rows, "eval_dataset": rows[:2], "data_collator": transformers.default_data_collator}
        if life.tokenizer:
            is_new = "processing_class" in inspect.signature(transformers.Trainer.__init__).parameters
            parts["processing_class" if is_new else "tokenizer"] = models.tokenizer()
        return trainer_class(model=model, args=training.arguments(SINGLE, **settings), callbacks=[self], **parts)

    def look_for_checkpoint(self):
        folder = self.start.folder
        last = transformers.trainer_utils.get_last_checkpoint(folder) if os.path.isdir(folder) else None
        self.last_checkpoints.append(last)
        return last

    def train(self, resume=None):
        # Rotation goes by the folders' times, unless all are within a second. Let days have passed.
        for day, folder in enumerate(sorted(Path(self.start.folder).glob("checkpoint-*"), key=os.path.getmtime)):
            os.utime(folder, (1e9 + day * 86400,) * 2)
        self.trainings.append({"steps": {}, "checkpoints": {}})
        self.trainer.train(resume_from_checkpoint=resume)
        state = self.trainer.state
        self.trainings[-1].update(
            last_step=state.global_step,
            ended_with=digest(self.trainer.model),
            best_step=state.best_metric and round(state.best_metric) % 10,
            rows_seen=getattr(state, "rows_seen", None),
        )

    def on_train_begin(self, args, state, control, model, **_):
        self.trainings[-1].update(first_step=state.global_step, began_with=digest(model))

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == self.start.killed_after:
            self.leave("returns")

    def on_step_end(self, args, state, control, model, **_):
        self.trainings[-1]["steps"][state.global_step] = digest(model)
        if hasattr(state, "rows_seen"):
            state.rows_seen += BATCH
        if "before Trainer" in (self.life.callback or ""):
            self.write_into_checkpoint(state.global_step)

    def on_evaluate(self, args, state, control, metrics, **_):
        """The score's last digit is its step."""
        step = state.global_step
        metrics["eval_score"] = 100 - 10 * abs(step - self.life.best_step) + step

    def on_save(self, args, state, control, model, **_):
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        self.trainings[-1]["checkpoints"][folder.name] = digest(model) if folder.exists() else None
        if self.life.callback == "writes after Trainer":
            self.write_into_checkpoint(state.global_step)
        if self.life.during_training and state.global_step == 2:
            self.copy_trainer(self.life.during_training, "during")

    def write_into_checkpoint(self, step):
        folder, model = Path(self.start.folder, f"checkpoint-{step}"), self.trainer.model
        folder.mkdir(parents=True, exist_ok=True)
        if "pytorch_model.bin" in self.life.callback:
            torch.save(model.state_dict(), folder / "pytorch_model.bin")
        else:
            safetensors.torch.save_file(trained_tensors(model), folder / "ema.safetensors")
            if hasattr(model, "config"):  # which Trainer does not write beside an adapter
                model.config.save_pretrained(folder)
            (folder / "sampler.bin").write_text(f"{self.start.name}, step {step}")

    def write_own_files(self):
        folder, model = Path(self.target), self.trainer.model
        folder.mkdir(parents=True, exist_ok=True)
        best = {name: tensor + 1 for name, tensor in model.state_dict().items() if tensor.is_floating_point()}
        torch.save(best, folder / "pytorch_model.bin")
        safetensors.torch.save_file(trained_tensors(model), folder / "ema.safetensors")
        (folder / "notes.txt").write_text(self.start.name)

    def save(self, folder, trainer=None):
        trainer = trainer or self.trainer
        trainer.save_model(folder)
        self.note_save(folder, trainer.model)

    def note_save(self, folder, model):
        kind = "adapter" if isinstance(model, peft.PeftModel) else "whole"
        self.saves[folder] = {"kind": kind, "answer": answer(self.life, model)}

    def go_on(self, sequel):
        model = self.trainer.model
        folder = "elsewhere" if "elsewhere" in (sequel or "") else self.target
        if sequel == "saves the config again":
            model.config.task_specific_params = {"labels": ["no", "yes"]}
            model.config.save_pretrained(folder)
        elif sequel in ("pickles the Trainer", "deep-copies the Trainer"):
            if clone := self.copy_trainer(sequel, "after"):
                self.save("elsewhere", clone)
        elif sequel == "pickles functions":
            self.pickle_functions()
        elif sequel in ("trains on and saves over it", "trains on and saves elsewhere"):
            self.train()
            self.save(folder)
        elif sequel in ("saves shards over it", "saves shards, then one file"):
            model.save_pretrained(folder, max_shard_size=10_000)
            if sequel == "saves shards, then one file":
                self.save(folder)
        elif sequel in ("merges and saves over it", "merges and saves elsewhere"):
            merged = model.merge_and_unload()
            merged.save_pretrained(folder)
            self.note_save(folder, merged)

    def copy_trainer(self, how, when):
        duplicate = copy.deepcopy if how == "deep-copies the Trainer" else _through_pickle
        return self.attempt(f"{how} {when} train()", duplicate, self.trainer)

    def pickle_functions(self):
        functions = {
            "get_last_checkpoint": transformers.trainer_utils.get_last_checkpoint,
            "Trainer.save_model": transformers.Trainer.save_model,
            "trainer.save_model": self.trainer.save_model,
            "trainer.train": self.trainer.train,
            "model.save_pretrained": getattr(self.trainer.model, "save_pretrained", None),
        }
        for name, function in functions.items():
            self.attempt(f"pickles {name}", _through_pickle, function)

    def attempt(self, name, function, value):
        """Notes whether it worked, and goes on either way: stock cannot copy every model."""
        try:
            result = function(value)
        except Exception:
            traceback.print_exc()
            return None
        self.seen[name] = "works"
        return result


def _through_pickle(value):
    return pickle.loads(pickle.dumps(value))
