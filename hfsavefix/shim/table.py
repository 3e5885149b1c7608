"""Every function or method that hfsavefix replaces: `WRAPS` in the libraries, and `HOOKS` on a live Trainer.

No class of the user's is patched. docs/architecture.md lists the few values that the wrappers and hooks set.
"""

from __future__ import annotations

import enum
from typing import NamedTuple


class Wrap(NamedTuple):
    """The one wrapper of a library's function, from `apply()` until `revert()`."""

    function: str  # "module:qualified name", where upstream defines it
    wrapper: str  # "file:function" in this folder
    fixes: tuple[str, ...]  # it runs while any of these is on
    bound_in: tuple[str, ...] = ()  # the modules whose name for the function is wrapped, if not just its own
    even_if_fixed: bool = False  # it also runs on code that is known not to have the fault
    options: tuple[str, ...] = ()  # it also runs if `apply()` was given one of these
    is_pinned: bool = True  # the wrapper relies on the function's code, so an unknown release gives a warning

    @property
    def places(self) -> list[tuple[str, str]]:
        """Lists each module that is patched, with the attribute."""
        home, _, attribute = self.function.partition(":")
        return [(module, attribute) for module in self.bound_in or (home,)]


class During(enum.Enum):
    """When a hook is in place, and so at which object its paths start."""

    TRAINING = enum.auto()  # one call of `train()`; a `TrainingRun`
    CHECKPOINT = enum.auto()  # one call of `_save_checkpoint()`; a `TrainerCheckpoint`
    EXIT = enum.auto()  # from a stop under `auto_resume` until the process ends; the `TrainingRun`


class Hook(NamedTuple):
    """An attribute of one live object that is replaced for a while. Unlike a wrapper, it surrounds an override."""

    during: During
    attribute: str
    replacement: str  # a method, which is called with the original first, or else a value
    only_if: tuple[str, ...] = ()  # more paths. If there are any, one must lead to a true value


IN_TRAINER = "transformers.trainer"
TRAINER = f"{IN_TRAINER}:Trainer"
FSDP = "accelerate.utils.fsdp_utils"
NEURON_TRAINERS = (
    "optimum.neuron.trainers:AugmentTrainerForNeuronMixin",
    "optimum.neuron.trainers:_TrainerForNeuron",
    "optimum.neuron.trainers.transformers:NeuronTrainer",
)
_UTILS = "transformers.trainer_utils"
_JIT = "transformers.trainer_jit_checkpoint:JITCheckpointCallback"
_LOGGERS = "transformers.integrations.integration_utils"
_ACCELERATOR = "accelerate.accelerator:Accelerator"
_FSDP_IN = (FSDP, "accelerate.utils", "accelerate.accelerator", IN_TRAINER)
_SHARDING_WRAPPERS = (
    "torch.distributed.fsdp.fully_sharded_data_parallel:FullyShardedDataParallel",
    "torch_xla.distributed.fsdp.xla_fully_sharded_data_parallel:XlaFullyShardedDataParallel",
    "deepspeed.runtime.engine:DeepSpeedEngine",
)
_MODELS = ("transformers.modeling_utils:PreTrainedModel", "peft.peft_model:PeftModel")

_SAVING = ("ddp-unwrap", "fsdp-sharded", "zero3-gather", "parallel-save", "xla-fsdp", "safe-write")
_LOADING = ("ddp-unwrap", "load-best", "fsdp-resume", "safe-checkpoint", "resume-anywhere")
_CHECKPOINT, _PRETRAINED, _XLA = ("safe-checkpoint",), ("save-pretrained",), ("xla-fsdp",)
_RESHARD, _PREEMPTION = ("resume-anywhere",), ("auto_resume", "mirror")

WRAPS = (
    # Training. XLA's gradients go wrong in the loop itself, which has no pin, so no verdict can tell that it is fixed.
    Wrap(f"{TRAINER}.__init__", "training:init", ("ddp-unwrap", *_CHECKPOINT)),
    Wrap(f"{TRAINER}.train", "training:train", (*_SAVING, *_CHECKPOINT, *_RESHARD), even_if_fixed=True),
    Wrap(
        "accelerate.data_loader:skip_first_batches",
        "training:skip_first_batches",
        (*_CHECKPOINT, *_XLA),
        ("accelerate.data_loader", "accelerate", IN_TRAINER),
    ),
    Wrap(
        "transformers.trainer_pt_utils:get_dataloader_sampler", "training:get_dataloader_sampler", _XLA, (IN_TRAINER,)
    ),
    Wrap(f"{TRAINER}._prepare_for_training", "xla_v5:prepare_for_training", _XLA),
    # Saves
    Wrap(f"{TRAINER}.save_model", "saving:save_model", _SAVING, options=_PREEMPTION),
    Wrap(f"{TRAINER}._save", "saving:direct_save", _SAVING, options=_PREEMPTION),
    *(
        Wrap(f"{model}.save_pretrained", "saving:save_pretrained", _PRETRAINED, options=_PREEMPTION)
        for model in _MODELS
    ),
    Wrap("peft.tuners.tuners_utils:BaseTuner.merge_and_unload", "saving:merge_and_unload", _PRETRAINED),
    Wrap("peft.tuners.lora.model:LoraModel.merge_and_unload", "saving:merge_and_unload", _PRETRAINED),
    Wrap(f"{_ACCELERATOR}.get_state_dict", "saving:get_state_dict", _PRETRAINED),
    Wrap(f"{_ACCELERATOR}.save_model", "saving:accelerator_save_model", _PRETRAINED),
    # Trainer's uploads only get two more of huggingface_hub's public arguments.
    Wrap("huggingface_hub:upload_folder", "saving:upload_folder", ("safe-write",), (IN_TRAINER,), is_pinned=False),
    Wrap("transformers.utils.hub:hf_api", "saving:hf_api", ("safe-write",), (IN_TRAINER,), is_pinned=False),
    # These change nothing. They tell the saves who is calling, or which wrapper shards a model.
    Wrap(f"{_LOGGERS}:WandbCallback.on_train_end", "announcing:logger", _SAVING),
    Wrap(f"{_LOGGERS}:DVCLiveCallback.on_train_end", "announcing:logger", _SAVING),
    Wrap("dvclive.huggingface:DVCLiveCallback.on_train_end", "announcing:logger", _SAVING),
    *(
        Wrap(f"{wrapper}.__init__", "announcing:new_wrapper", (*_SAVING, *_PRETRAINED), is_pinned=False)
        for wrapper in _SHARDING_WRAPPERS
    ),
    # Checkpoints
    Wrap(f"{TRAINER}._save_checkpoint", "checkpointing:save_checkpoint", (*_SAVING, *_CHECKPOINT)),
    Wrap(f"{TRAINER}._tune_save_checkpoint", "checkpointing:save_tuning_checkpoint", _SAVING),
    Wrap(f"{TRAINER}._save_optimizer_and_scheduler", "checkpointing:save_optimizer", (*_CHECKPOINT, *_XLA)),
    Wrap(
        "transformers.trainer_callback:TrainerState.save_to_json",
        "checkpointing:save_trainer_state",
        _CHECKPOINT,
        is_pinned=False,  # it is only handed an equal state that JSON can hold
    ),
    Wrap(f"{TRAINER}._sorted_checkpoints", "checkpointing:sort_checkpoints", _CHECKPOINT),
    Wrap(f"{_UTILS}:sort_checkpoints", "checkpointing:sort_checkpoints", _CHECKPOINT, (_UTILS, IN_TRAINER)),
    Wrap(f"{_UTILS}:rotate_checkpoints", "checkpointing:rotate_checkpoints", _CHECKPOINT, (IN_TRAINER,)),
    Wrap(f"{_UTILS}:get_last_checkpoint", "checkpointing:get_last_checkpoint", _CHECKPOINT, (_UTILS, IN_TRAINER)),
    Wrap(f"{_JIT}.on_step_begin", "jit:within_a_step", _CHECKPOINT),
    Wrap(f"{_JIT}.on_pre_optimizer_step", "jit:within_a_step", _CHECKPOINT),
    Wrap(f"{_JIT}.on_step_end", "jit:at_step_end", _CHECKPOINT),
    Wrap(f"{_JIT}.on_epoch_end", "jit:at_epoch_end", _CHECKPOINT),
    Wrap(f"{_ACCELERATOR}.save_state", "loops:save_state", _CHECKPOINT),
    Wrap(f"{_ACCELERATOR}.load_state", "loops:load_state", _CHECKPOINT),
    # Resume and load-best
    Wrap(f"{TRAINER}._load_from_checkpoint", "loading:load_from_checkpoint", _LOADING),
    Wrap(f"{TRAINER}._load_best_model", "loading:load_best_model", (*_LOADING, *_XLA)),
    Wrap(f"{TRAINER}._load_optimizer_and_scheduler", "loading:load_optimizer", (*_CHECKPOINT, *_RESHARD, *_XLA)),
    Wrap(f"{TRAINER}._load_scaler", "loading:load_scaler", _RESHARD),
    Wrap(f"{TRAINER}._load_rng_state", "loading:load_rng_state", _RESHARD),
    Wrap(
        "transformers.integrations.deepspeed:deepspeed_load_checkpoint",
        "loading:deepspeed_load_checkpoint",
        _RESHARD,
        (IN_TRAINER,),
    ),
    Wrap(f"{FSDP}:save_fsdp_optimizer", "fsdp_optimizer:save", ("fsdp-resume",), _FSDP_IN),
    Wrap(f"{FSDP}:load_fsdp_optimizer", "fsdp_optimizer:load", ("fsdp-resume",), _FSDP_IN),
    # Wrapped and compiled models
    Wrap(f"{TRAINER}._wrap_model", "unwrapping:wrap_model", ("ddp-unwrap",)),
    Wrap("transformers.modeling_utils:unwrap_model", "unwrapping:unwrap_model", ("ddp-unwrap",)),
    Wrap(
        "accelerate.utils.other:extract_model_from_parallel",
        "unwrapping:extract_model",
        ("fsdp-compile",),
        ("accelerate.utils.other", "accelerate.utils", "accelerate.accelerator", "transformers.modeling_utils"),
    ),
    # Neuron. Every release, even one that is right otherwise, leaves a sharded save unfinished.
    *(
        Wrap(f"{trainer}.{method}", wrapper, ("neuron-save",), even_if_fixed=True)
        for trainer in NEURON_TRAINERS
        for method, wrapper in (("save_model", "neuron:save_model"), ("_save_checkpoint", "neuron:save_checkpoint"))
    ),
    Wrap(
        "optimum.neuron.accelerate.utils.misc:create_patched_save_pretrained",
        "neuron:create_patched_save_pretrained",
        ("neuron-save",),
        ("optimum.neuron.accelerate.accelerator",),
    ),
    # Only with `auto_resume`. It only follows the call, so it needs no pin.
    Wrap(
        "torch.utils.data._utils.signal_handling:_set_worker_signal_handlers",
        "preemption:start_a_worker",
        (),
        options=("auto_resume",),
    ),
)

_TRAINING, _IN_A_CHECKPOINT = During.TRAINING, During.CHECKPOINT

HOOKS = (
    # Every run has this one.
    Hook(_TRAINING, "trainer.callback_handler.call_event", "call_event"),
    # A resume
    Hook(_TRAINING, "trainer.get_train_dataloader", "get_train_dataloader", ("plan.checkpoint",)),
    Hook(_TRAINING, "trainer._load_rng_state", "load_rng_state", ("plan.checkpoint",)),
    # `auto_resume` and `mirror`
    Hook(_TRAINING, "trainer._maybe_log_save_evaluate", "between_steps", ("auto_resume", "mirror")),
    Hook(_TRAINING, "trainer.args.eval_on_start", "auto_resume.eval_on_start", ("plan.is_automatic",)),
    Hook(_TRAINING, "trainer.save_model", "save_unless_stopped", ("auto_resume",)),
    Hook(During.EXIT, "trainer.save_model", "save_unless_stopped"),
    # XLA FSDP v1
    Hook(_TRAINING, "trainer.accelerator.prepare_optimizer", "xla_gradients.prepare_optimizer", ("xla_gradients",)),
    Hook(_TRAINING, "trainer.accelerator.clip_grad_norm_", "xla_gradients.clip_grad_norm", ("xla_gradients",)),
    # While a checkpoint is written
    Hook(_IN_A_CHECKPOINT, "trainer._rotate_checkpoints", "postpone"),
    Hook(_IN_A_CHECKPOINT, "trainer._push_from_checkpoint", "postpone"),
    Hook(_IN_A_CHECKPOINT, "trainer.save_model", "mark_after", ("may_mark_late",)),
)
