"""The fixes, as data: the fault of each, and the functions whose code shows whether an installation has it."""

from __future__ import annotations

from typing import NamedTuple

from hfsavefix.shim.table import FSDP, NEURON_TRAINERS, TRAINER, WRAPS


class Fix(NamedTuple):
    fault: str
    needs: str = "transformers"  # the package without which the fault cannot occur
    also_pins: tuple[str, ...] = ()  # functions that hold the fault, but are not wrapped


FIXES = {
    "ddp-unwrap": Fix("a model wrapped by DDP or torch.compile is saved with prefixed keys"),
    "fsdp-sharded": Fix("FSDP with a sharded or local state dict saves nothing"),
    "fsdp-compile": Fix("unwrapping a compiled model drops its FSDP wrapper", "accelerate"),
    "zero3-gather": Fix("ZeRO-3 without the gather flag saves no weights", "deepspeed"),
    "parallel-save": Fix(
        "a model sharded by tensor, expert, sequence or pipeline parallelism is saved in part, or not at all"
    ),
    "xla-fsdp": Fix(
        "XLA FSDP saves one rank's shard, cannot resume, stops training, or mixes the gradients of different shards",
        "torch_xla",
        (
            f"{TRAINER}._save_tpu",
            "transformers.integrations.tpu:save_tpu_checkpoint",
            f"{TRAINER}._clip_grad_norm",
            f"{TRAINER}._get_grad_norm",
        ),
    ),
    "neuron-save": Fix(
        "optimum-neuron writes from every rank, stops training, or leaves only shards",
        "optimum/neuron",
        tuple(f"{trainer}._save_xla" for trainer in NEURON_TRAINERS[:2]),
    ),
    "safe-write": Fix("a crash, a stale file or a bad side file costs the model"),
    "save-pretrained": Fix("save_pretrained and merge_and_unload take a sharded model's placeholders for its weights"),
    "load-best": Fix("load-best and resume skip tensors that saving renamed"),
    "safe-checkpoint": Fix("a run that is killed during a checkpoint cannot resume, or goes on differently"),
    "fsdp-resume": Fix(
        "FSDP resumes with an empty optimizer, or without its adapter",
        "accelerate",
        (f"{FSDP}:_set_model_state_dict",),
    ),
    "resume-anywhere": Fix("on other ranks or under another backend, a resume raises, loses state or repeats rows"),
}


def pinned(fix: str) -> list[str]:
    """Lists the functions whose code decides whether the fix knows an installation."""
    wrapped = {wrap.function for wrap in WRAPS if fix in wrap.fixes and wrap.is_pinned}
    return sorted({*wrapped, *FIXES[fix].also_pins})


# Ways in which releases differ, each with a function and a name that its code has if the trait holds. tools/pins.py
# records the answer for every known fingerprint.
TRAITS = {
    "all ranks enter _save": (f"{TRAINER}._save", "should_save"),
    "FSDP2's optimizer is initialised": (f"{FSDP}:load_fsdp_optimizer", "get_optimizer_state_dict"),
    "FSDP2's adapter is gathered": (f"{FSDP}:_set_model_state_dict", "full_state_dict"),
}
