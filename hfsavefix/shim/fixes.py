"""The fixes, as data: what each relies on upstream, and what it wraps."""

from __future__ import annotations

from typing import NamedTuple


class Fix(NamedTuple):
    fault: str
    needs: str  # the package without which the fault cannot occur
    relies_on: tuple[str, ...]  # "file::function", fingerprinted in pins.json


class Wrap(NamedTuple):
    module: str
    attribute: str
    wrapper: str  # "file:function" in this package
    fixes: tuple[str, ...]  # switched on while any of these is


def _trainer(*functions: str) -> tuple[str, ...]:
    return tuple(f"transformers/trainer.py::{function}" for function in functions)


_SAVE = _trainer("save_model", "_save")
_LOAD = _trainer("_load_from_checkpoint", "_load_best_model")
_NEURON_TRAINERS = ("optimum/neuron/trainers.py", "optimum/neuron/trainers/transformers.py")

FIXES = {
    "ddp-unwrap": Fix(
        "a model wrapped by DDP or torch.compile is saved with prefixed keys",
        "transformers",
        (*_SAVE, *_LOAD, *_trainer("_wrap_model")),
    ),
    "fsdp-sharded": Fix("FSDP with a sharded or local state dict saves nothing", "transformers", _SAVE),
    "fsdp-compile": Fix(
        "unwrapping a compiled model drops its FSDP wrapper",
        "accelerate",
        ("accelerate/utils/other.py::extract_model_from_parallel",),
    ),
    "zero3-gather": Fix("ZeRO-3 without the gather flag saves no weights", "deepspeed", _SAVE),
    "parallel-save": Fix(
        "a model cut by tensor, expert, sequence or pipeline parallelism is saved in part, or not at all",
        "transformers",
        _SAVE,
    ),
    "xla-fsdp": Fix(
        "XLA FSDP saves one rank's shard, cannot resume, or stops training",
        "torch_xla",
        (
            *_SAVE,
            *_trainer("_save_tpu", "_prepare_for_training", "_clip_grad_norm"),
            "transformers/integrations/tpu.py::save_tpu_checkpoint",
            "accelerate/data_loader.py::skip_first_batches",
        ),
    ),
    "neuron-save": Fix(
        "optimum-neuron writes from every rank, stops training, or leaves only shards",
        "optimum/neuron",
        (
            *(f"{file}::save_model" for file in _NEURON_TRAINERS),
            f"{_NEURON_TRAINERS[0]}::_save_xla",
            "optimum/neuron/accelerate/utils/misc.py::create_patched_save_pretrained",
        ),
    ),
    "safe-write": Fix(
        "a crash, a stale file or a bad side file costs the model",
        "transformers",
        _SAVE,
    ),
    "save-pretrained": Fix(
        "save_pretrained and merge_and_unload take a sharded model's placeholders for its weights", "transformers", ()
    ),
    "load-best": Fix("load-best and resume skip tensors that saving renamed", "transformers", _LOAD),
    "safe-checkpoint": Fix(
        "a run that is killed during a checkpoint cannot resume, or goes on differently",
        "transformers",
        ("transformers/trainer_utils.py::get_last_checkpoint",),
    ),
    "fsdp-resume": Fix(
        "FSDP resumes with an empty optimizer, or without its adapter",
        "accelerate",
        tuple(f"accelerate/utils/fsdp_utils.py::{name}" for name in ("_set_model_state_dict", "load_fsdp_optimizer")),
    ),
}

SAVING = ("ddp-unwrap", "fsdp-sharded", "zero3-gather", "parallel-save", "xla-fsdp", "safe-write")
_TRAINER = "transformers.trainer"
_LOADING = ("ddp-unwrap", "load-best", "fsdp-resume", "safe-checkpoint")
_UTILS = "transformers.trainer_utils"
_JIT = "transformers.trainer_jit_checkpoint"

WRAPS = (
    Wrap(_TRAINER, "Trainer.save_model", "saving:save_model", SAVING),
    Wrap(_TRAINER, "Trainer._save", "saving:direct_save", SAVING),
    Wrap(_TRAINER, "Trainer.train", "checkpointing:train", (*SAVING, "safe-checkpoint")),
    Wrap(_TRAINER, "Trainer.__init__", "loading:init", ("ddp-unwrap", "safe-checkpoint")),
    Wrap(_TRAINER, "Trainer._wrap_model", "unwrapping:wrap_model", ("ddp-unwrap",)),
    Wrap("transformers.modeling_utils", "unwrap_model", "unwrapping:unwrap_model", ("ddp-unwrap",)),
    Wrap(_TRAINER, "Trainer._load_from_checkpoint", "loading:load_from_checkpoint", _LOADING),
    Wrap(_TRAINER, "Trainer._load_best_model", "loading:load_best_model", (*_LOADING, "xla-fsdp")),
    Wrap(_TRAINER, "load_fsdp_optimizer", "loading:load_fsdp_optimizer", ("fsdp-resume",)),
    *(
        Wrap(module, attribute, f"checkpointing:{wrapper}", ("safe-checkpoint",))
        for module, attribute, wrapper in (
            (_TRAINER, "Trainer._save_checkpoint", "save_checkpoint"),
            (_TRAINER, "Trainer._push_from_checkpoint", "push_from_checkpoint"),
            (_TRAINER, "Trainer._rotate_checkpoints", "rotate_method"),
            (_TRAINER, "Trainer._sorted_checkpoints", "sort_method"),
            (_TRAINER, "rotate_checkpoints", "rotate"),
            (_UTILS, "sort_checkpoints", "sort"),
            (_UTILS, "get_last_checkpoint", "get_last_checkpoint"),
            (_TRAINER, "get_last_checkpoint", "get_last_checkpoint"),
            (_JIT, "JITCheckpointCallback.on_step_begin", "jit_within_a_step"),
            (_JIT, "JITCheckpointCallback.on_pre_optimizer_step", "jit_within_a_step"),
            (_JIT, "JITCheckpointCallback.on_epoch_end", "jit_at_epoch_end"),
            (_JIT, "JITCheckpointCallback.on_step_end", "jit_at_step_end"),
        )
    ),
    *(
        Wrap(module, f"{owner}.{method}", f"pretrained:{method}", ("save-pretrained",))
        for module, owner, method in (
            ("transformers.modeling_utils", "PreTrainedModel", "save_pretrained"),
            ("peft.peft_model", "PeftModel", "save_pretrained"),
            ("peft.tuners.tuners_utils", "BaseTuner", "merge_and_unload"),
            ("peft.tuners.lora.model", "LoraModel", "merge_and_unload"),
        )
    ),
    *(
        Wrap(module, "extract_model_from_parallel", "unwrapping:extract_model", ("fsdp-compile",))
        for module in (
            "accelerate.utils.other",
            "accelerate.utils",
            "accelerate.accelerator",
            "transformers.modeling_utils",
        )
    ),
    Wrap(_TRAINER, "Trainer._save_optimizer_and_scheduler", "loading:save_optimizer", ("xla-fsdp", "safe-checkpoint")),
    Wrap(_TRAINER, "Trainer._load_optimizer_and_scheduler", "loading:load_optimizer", ("xla-fsdp", "safe-checkpoint")),
    *(
        Wrap(module, "skip_first_batches", "loading:skip_first_batches", ("xla-fsdp", "safe-checkpoint"))
        for module in ("accelerate.data_loader", "accelerate", _TRAINER)
    ),
    Wrap(_TRAINER, "get_dataloader_sampler", "xla_before_4_45:get_dataloader_sampler", ("xla-fsdp",)),
    Wrap(_TRAINER, "Trainer._prepare_for_training", "xla_v5:prepare_for_training", ("xla-fsdp",)),
    Wrap(_TRAINER, "Trainer._clip_grad_norm", "xla_v5:clip_grad_norm", ("xla-fsdp",)),
    Wrap(_TRAINER, "Trainer._get_grad_norm", "xla_v5:get_grad_norm", ("xla-fsdp",)),
    # Also on under safe-write: every release, even one that is right otherwise, leaves sharded saves unfinished.
    *(
        Wrap(module, f"{name}.save_model", "neuron:save_model", ("neuron-save", "safe-write"))
        for module, name in (
            ("optimum.neuron.trainers", "AugmentTrainerForNeuronMixin"),
            ("optimum.neuron.trainers", "_TrainerForNeuron"),
            ("optimum.neuron.trainers.transformers", "NeuronTrainer"),
        )
    ),
    Wrap(
        "optimum.neuron.accelerate.accelerator",
        "create_patched_save_pretrained",
        "neuron:create_patched_save_pretrained",
        ("neuron-save",),
    ),
)
