"""The fixes, as data: the fault that each mends, and every upstream function that is wrapped for it."""

from __future__ import annotations

from typing import NamedTuple


class Fix(NamedTuple):
    fault: str
    needs: str = "transformers"  # the package without which the fault cannot occur
    also_pins: tuple[str, ...] = ()  # functions that hold the fault, but are not wrapped


class Wrap(NamedTuple):
    function: str  # "module:qualified name", where upstream defines it
    wrapper: str  # "file:function" in this folder
    fixes: tuple[str, ...]  # it runs while any of these is on
    bound_in: tuple[str, ...] = ()  # the modules whose name for the function is wrapped, if not just its own
    even_if_fixed: bool = False  # it also runs on code that is known not to have the fault
    options: tuple[str, ...] = ()  # in place of `fixes`: it runs only if `apply()` was given one of these

    @property
    def places(self) -> list[tuple[str, str]]:
        """Each module that is patched, with the attribute."""
        home, _, attribute = self.function.partition(":")
        return [(module, attribute) for module in self.bound_in or (home,)]


_IN_TRAINER = "transformers.trainer"
_TRAINER = f"{_IN_TRAINER}:Trainer"
_UTILS = "transformers.trainer_utils"
_JIT = "transformers.trainer_jit_checkpoint:JITCheckpointCallback"
_LOGGERS = "transformers.integrations.integration_utils"
_DEEPSPEED_LOAD = "transformers.integrations.deepspeed:deepspeed_load_checkpoint"
_ACCELERATOR = "accelerate.accelerator:Accelerator"
_FSDP = "accelerate.utils.fsdp_utils"
_NEURON_TRAINERS = (
    "optimum.neuron.trainers:AugmentTrainerForNeuronMixin",
    "optimum.neuron.trainers:_TrainerForNeuron",
    "optimum.neuron.trainers.transformers:NeuronTrainer",
)
# Only the new object is noted, so no release's code can matter, and these constructors need no pin.
_SHARDING = (
    "torch.distributed.fsdp.fully_sharded_data_parallel:FullyShardedDataParallel",
    "torch_xla.distributed.fsdp.xla_fully_sharded_data_parallel:XlaFullyShardedDataParallel",
    "deepspeed.runtime.engine:DeepSpeedEngine",
)
# Trainer's uploads only get two more of huggingface_hub's public arguments, so these need none either.
_UPLOADS = {"huggingface_hub:upload_folder": "saving:upload_folder", "transformers.utils.hub:hf_api": "saving:hf_api"}
# Nor does this method, which is only handed an equal state that JSON can hold.
_SAVE_STATE = "transformers.trainer_callback:TrainerState.save_to_json"
_UNPINNED = (*_SHARDING, *_UPLOADS, _SAVE_STATE)

FIXES = {
    "ddp-unwrap": Fix("a model wrapped by DDP or torch.compile is saved with prefixed keys"),
    "fsdp-sharded": Fix("FSDP with a sharded or local state dict saves nothing"),
    "fsdp-compile": Fix("unwrapping a compiled model drops its FSDP wrapper", "accelerate"),
    "zero3-gather": Fix("ZeRO-3 without the gather flag saves no weights", "deepspeed"),
    "parallel-save": Fix(
        "a model cut by tensor, expert, sequence or pipeline parallelism is saved in part, or not at all"
    ),
    "xla-fsdp": Fix(
        "XLA FSDP saves one rank's shard, cannot resume, stops training, or mixes the gradients of different shards",
        "torch_xla",
        (
            f"{_TRAINER}._save_tpu",
            "transformers.integrations.tpu:save_tpu_checkpoint",
            f"{_TRAINER}._clip_grad_norm",
            f"{_TRAINER}._get_grad_norm",
        ),
    ),
    "neuron-save": Fix(
        "optimum-neuron writes from every rank, stops training, or leaves only shards",
        "optimum/neuron",
        tuple(f"{trainer}._save_xla" for trainer in _NEURON_TRAINERS[:2]),
    ),
    "safe-write": Fix("a crash, a stale file or a bad side file costs the model"),
    "save-pretrained": Fix("save_pretrained and merge_and_unload take a sharded model's placeholders for its weights"),
    "load-best": Fix("load-best and resume skip tensors that saving renamed"),
    "safe-checkpoint": Fix("a run that is killed during a checkpoint cannot resume, or goes on differently"),
    "fsdp-resume": Fix(
        "FSDP resumes with an empty optimizer, or without its adapter",
        "accelerate",
        (f"{_FSDP}:_set_model_state_dict",),
    ),
    "resume-anywhere": Fix("on other ranks or under another backend, a resume raises, loses state or repeats rows"),
}

_SAVING = ("ddp-unwrap", "fsdp-sharded", "zero3-gather", "parallel-save", "xla-fsdp", "safe-write")
_LOADING = ("ddp-unwrap", "load-best", "fsdp-resume", "safe-checkpoint")
_CHECKPOINT, _PRETRAINED, _XLA = ("safe-checkpoint",), ("save-pretrained",), ("xla-fsdp",)
_ELSEWHERE, _SURVIVAL = ("resume-anywhere",), ("auto_resume", "mirror")
_WORKERS_SIGNALS = "torch.utils.data._utils.signal_handling:_set_worker_signal_handlers"
_PRETRAINEDS = (
    "transformers.tokenization_utils_base:PreTrainedTokenizerBase",
    "transformers.processing_utils:ProcessorMixin",
    "transformers.configuration_utils:PretrainedConfig",
    "transformers.configuration_utils:PreTrainedConfig",
    "transformers.generation.configuration_utils:GenerationConfig",
    "transformers.feature_extraction_utils:FeatureExtractionMixin",
    "transformers.image_processing_utils:ImageProcessingMixin",
    "transformers.image_processing_base:ImageProcessingMixin",
)
_SKIP_BATCHES = "accelerate.data_loader:skip_first_batches"
_FSDP_IN = (_FSDP, "accelerate.utils", "accelerate.accelerator", _IN_TRAINER)
_SKIP_BATCHES_IN = ("accelerate.data_loader", "accelerate", _IN_TRAINER)

# Of two wrappers of one function, the earlier is the outer.
WRAPS = (
    # Pre-emption. These rely on no code but that which `safe-checkpoint` pins.
    Wrap(f"{_TRAINER}.train", "surviving:train", (), options=_SURVIVAL),
    *(Wrap(f"{owner}.save_pretrained", "preemption:save_side_files", (), options=_SURVIVAL) for owner in _PRETRAINEDS),
    Wrap(f"{_ACCELERATOR}.save_state", "surviving:save_state", (), options=_SURVIVAL),
    Wrap(_WORKERS_SIGNALS, "surviving:start_a_worker", (), options=("auto_resume",)),
    # Checkpoints
    Wrap(f"{_TRAINER}.train", "checkpointing:train", _CHECKPOINT),
    Wrap(f"{_TRAINER}._save_checkpoint", "checkpointing:save_checkpoint", _CHECKPOINT),
    Wrap(f"{_TRAINER}._sorted_checkpoints", "checkpointing:sort", _CHECKPOINT),
    Wrap(f"{_UTILS}:rotate_checkpoints", "checkpointing:postpone", _CHECKPOINT, (_IN_TRAINER,)),
    Wrap(f"{_UTILS}:sort_checkpoints", "checkpointing:sort", _CHECKPOINT),
    Wrap(f"{_UTILS}:get_last_checkpoint", "checkpointing:get_last_checkpoint", _CHECKPOINT, (_UTILS, _IN_TRAINER)),
    Wrap(f"{_JIT}.on_step_begin", "signals:within_a_step", _CHECKPOINT),
    Wrap(f"{_JIT}.on_pre_optimizer_step", "signals:within_a_step", _CHECKPOINT),
    Wrap(f"{_JIT}.on_step_end", "signals:at_step_end", _CHECKPOINT),
    Wrap(f"{_JIT}.on_epoch_end", "signals:at_epoch_end", _CHECKPOINT),
    Wrap(f"{_ACCELERATOR}.save_state", "loops:save_state", _CHECKPOINT),
    Wrap(f"{_ACCELERATOR}.load_state", "loops:load_state", _CHECKPOINT),
    # These change nothing. They tell the wrappers below what kind of call is under way.
    Wrap(f"{_TRAINER}.train", "announcing:train", (*_SAVING, *_CHECKPOINT, *_ELSEWHERE)),
    Wrap(f"{_TRAINER}._save_checkpoint", "announcing:checkpoint", _SAVING),
    Wrap(f"{_TRAINER}._tune_save_checkpoint", "announcing:tuning_checkpoint", _SAVING),
    Wrap(f"{_LOGGERS}:WandbCallback.on_train_end", "announcing:logger", _SAVING),
    Wrap(f"{_LOGGERS}:DVCLiveCallback.on_train_end", "announcing:logger", _SAVING),
    Wrap("dvclive.huggingface:DVCLiveCallback.on_train_end", "announcing:logger", _SAVING),
    # Saves
    Wrap(f"{_TRAINER}.save_model", "saving:save_model", _SAVING, options=_SURVIVAL),
    Wrap(f"{_TRAINER}._save", "saving:direct_save", _SAVING, options=_SURVIVAL),
    Wrap(f"{_TRAINER}.train", "surviving:save_at_the_end", _SAVING),
    Wrap(
        "transformers.modeling_utils:PreTrainedModel.save_pretrained",
        "saving:save_pretrained",
        _PRETRAINED,
        options=_SURVIVAL,
    ),
    Wrap("peft.peft_model:PeftModel.save_pretrained", "saving:save_pretrained", _PRETRAINED, options=_SURVIVAL),
    Wrap("peft.tuners.tuners_utils:BaseTuner.merge_and_unload", "saving:merge_and_unload", _PRETRAINED),
    Wrap("peft.tuners.lora.model:LoraModel.merge_and_unload", "saving:merge_and_unload", _PRETRAINED),
    Wrap(f"{_ACCELERATOR}.get_state_dict", "saving:get_state_dict", _PRETRAINED),
    Wrap(f"{_ACCELERATOR}.save_model", "saving:accelerator_save_model", _PRETRAINED),
    *(Wrap(f"{wrapper}.__init__", "announcing:new_wrapper", (*_SAVING, *_PRETRAINED)) for wrapper in _SHARDING),
    *(Wrap(function, wrapper, ("safe-write",), (_IN_TRAINER,)) for function, wrapper in _UPLOADS.items()),
    # A checkpoint of another shape. What these do not load themselves goes on to the wrappers below.
    Wrap(f"{_TRAINER}.train", "resuming_elsewhere:train", _ELSEWHERE),
    Wrap(f"{_TRAINER}._load_from_checkpoint", "resuming_elsewhere:load_from_checkpoint", _ELSEWHERE),
    Wrap(_DEEPSPEED_LOAD, "resuming_elsewhere:deepspeed_load_checkpoint", _ELSEWHERE, (_IN_TRAINER,)),
    Wrap(f"{_TRAINER}._load_optimizer_and_scheduler", "resuming_elsewhere:load_optimizer", _ELSEWHERE),
    Wrap(f"{_TRAINER}._load_scaler", "resuming_elsewhere:load_scaler", _ELSEWHERE),
    Wrap(f"{_TRAINER}._load_rng_state", "resuming_elsewhere:load_rng_state", _ELSEWHERE),
    Wrap(f"{_TRAINER}._load_best_model", "resuming_elsewhere:load_best_model", _ELSEWHERE),
    # Resume and load-best
    Wrap(f"{_TRAINER}.__init__", "loading:init", _CHECKPOINT),
    Wrap(f"{_TRAINER}._load_from_checkpoint", "loading:load_from_checkpoint", _LOADING),
    Wrap(f"{_TRAINER}._load_best_model", "loading:load_best_model", (*_LOADING, *_XLA)),
    Wrap(f"{_TRAINER}._save_optimizer_and_scheduler", "loading:save_optimizer", _CHECKPOINT),
    Wrap(f"{_TRAINER}._load_optimizer_and_scheduler", "loading:load_optimizer", _CHECKPOINT),
    Wrap(f"{_TRAINER}._save_checkpoint", "loading:save_checkpoint", _CHECKPOINT),
    Wrap(_SAVE_STATE, "loading:save_state", _CHECKPOINT),
    Wrap(f"{_FSDP}:save_fsdp_optimizer", "fsdp_optimizer:save", ("fsdp-resume",), _FSDP_IN),
    Wrap(f"{_FSDP}:load_fsdp_optimizer", "fsdp_optimizer:load", ("fsdp-resume",), _FSDP_IN),
    # The position in the data. By now, `checkpointing:train` has chosen the checkpoint.
    Wrap(f"{_TRAINER}.train", "positioning:train", _CHECKPOINT),
    Wrap(f"{_TRAINER}._save_optimizer_and_scheduler", "positioning:save_optimizer", _CHECKPOINT),
    Wrap(_SKIP_BATCHES, "positioning:skip_first_batches", _CHECKPOINT, _SKIP_BATCHES_IN),
    # Wrapped and compiled models
    Wrap(f"{_TRAINER}.__init__", "unwrapping:init", ("ddp-unwrap",)),
    Wrap(f"{_TRAINER}._wrap_model", "unwrapping:wrap_model", ("ddp-unwrap",)),
    Wrap("transformers.modeling_utils:unwrap_model", "unwrapping:unwrap_model", ("ddp-unwrap",)),
    Wrap(
        "accelerate.utils.other:extract_model_from_parallel",
        "unwrapping:extract_model",
        ("fsdp-compile",),
        ("accelerate.utils.other", "accelerate.utils", "accelerate.accelerator", "transformers.modeling_utils"),
    ),
    # XLA
    Wrap(f"{_TRAINER}._save_optimizer_and_scheduler", "xla_before_4_45:save_optimizer", _XLA),
    Wrap(f"{_TRAINER}._load_optimizer_and_scheduler", "xla_before_4_45:load_optimizer", _XLA),
    Wrap(_SKIP_BATCHES, "xla_before_4_45:skip_first_batches", _XLA, _SKIP_BATCHES_IN),
    Wrap("transformers.trainer_pt_utils:get_dataloader_sampler", "xla_before_4_45:get_sampler", _XLA, (_IN_TRAINER,)),
    Wrap(f"{_TRAINER}._prepare_for_training", "xla_v5:prepare_for_training", _XLA),
    # On 4.x this fault is in the training loop, which has no pin, so no verdict can tell that it is gone.
    Wrap(f"{_TRAINER}.train", "xla_gradients:train", _XLA, even_if_fixed=True),
    # Neuron. Every release, even one that is right otherwise, leaves a sharded save unfinished.
    *(
        Wrap(f"{trainer}.{method}", wrapper, ("neuron-save",), even_if_fixed=True)
        for trainer in _NEURON_TRAINERS
        for method, wrapper in (("save_model", "neuron:save_model"), ("_save_checkpoint", "neuron:save_checkpoint"))
    ),
    Wrap(
        "optimum.neuron.accelerate.utils.misc:create_patched_save_pretrained",
        "neuron:create_patched_save_pretrained",
        ("neuron-save",),
        ("optimum.neuron.accelerate.accelerator",),
    ),
)


def pinned(fix: str) -> list[str]:
    """The functions whose code decides whether the fix knows an installation."""
    wrapped = {wrap.function for wrap in WRAPS if fix in wrap.fixes and not wrap.function.startswith(_UNPINNED)}
    return sorted({*wrapped, *FIXES[fix].also_pins})


# Ways in which releases differ, each with a function and a name that its code has if the trait holds. tools/pins.py
# records the answer for every known fingerprint.
TRAITS = {
    "all ranks enter _save": (f"{_TRAINER}._save", "should_save"),
    "FSDP2's optimizer is initialised": (f"{_FSDP}:load_fsdp_optimizer", "get_optimizer_state_dict"),
    "FSDP2's adapter is gathered": (f"{_FSDP}:_set_model_state_dict", "full_state_dict"),
}
