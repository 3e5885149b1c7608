"""Builds the Trainer of a setup, as a user's script would, on any supported release."""

from __future__ import annotations

import contextlib
import inspect
import os
from pathlib import Path
from typing import Any

import accelerate
import torch
import transformers

from hfsavefix.selftest import harness, models
from hfsavefix.selftest.setups import Setup, version

STEPS = 2
_BLOCKS = {"t5": "T5Block", "resnet": "ResNetBasicLayer", "neox": "GPTNeoXLayer", "mixtral": "MixtralDecoderLayer"}
_BLOCKS.update({"qwen3-moe": "Qwen3MoeDecoderLayer", "experts": "MixtralDecoderLayer"})


def arguments(setup: Setup, args_class: Any = None, **overrides: Any) -> Any:
    args_class = args_class or transformers.TrainingArguments
    settings = {
        "output_dir": "run",
        "max_steps": STEPS,
        "per_device_train_batch_size": models.ROWS // setup.ranks,
        "optim": "sgd",
        "learning_rate": models.LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
        "save_strategy": "no",
        "logging_steps": 1,
        "report_to": [],
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        "label_names": ["labels"],
        **backend_settings(setup),
        **setup.args,
        **overrides,
    }
    if setup.parallel and setup.backend != "distributed":
        settings["parallelism_config"] = _parallelism_config(setup)
    accepted = inspect.signature(args_class).parameters
    if "average_tokens_across_devices" in accepted:  # it scales T5's loss by the number of ranks
        settings["average_tokens_across_devices"] = False
    if "tf32" in accepted:  # logits are compared, and torch_compile would switch it on
        settings["tf32"] = False
    if "eval_strategy" in settings and "eval_strategy" not in accepted:
        settings["evaluation_strategy"] = settings.pop("eval_strategy")
    return args_class(**settings)


def _parallelism_config(setup: Setup) -> Any:
    if setup.parallel.get("sp_backend") != "deepspeed":
        return accelerate.ParallelismConfig(**setup.parallel)
    handler = accelerate.utils.DeepSpeedSequenceParallelConfig(
        sp_seq_length_is_variable=True, sp_attn_implementation="sdpa"
    )
    return accelerate.ParallelismConfig(**setup.parallel, sp_handler=handler)


def load(setup: Setup, base: str) -> Any:
    if setup.backend != "distributed":
        return models.load(base, setup.tuning)
    from transformers.distributed import DistributedConfig

    return models.load(base, setup.tuning, distributed_config=DistributedConfig(**setup.parallel))


def backend_settings(setup: Setup, block: str | None = None) -> dict[str, Any]:
    block = block or _BLOCKS.get(setup.model, "LlamaDecoderLayer")
    if setup.backend.startswith("zero"):  # use_cpu would turn DeepSpeed off
        return {"deepspeed": _deepspeed_config(setup)}
    if setup.backend in ("xla-fsdp", "xla-spmd"):
        xla = {"xla": True, "xla_fsdp_v2": setup.backend == "xla-spmd", "xla_fsdp_settings": dict(setup.fsdp)}
        return {"fsdp": "full_shard", "fsdp_config": {**xla, "transformer_layer_cls_to_wrap": [block]}}
    settings: dict[str, Any] = {}
    if not harness.on_gpus and not setup.on_xla:
        settings = {"use_cpu": True} if setup.backend == "single" else {"use_cpu": True, "ddp_backend": "gloo"}
    if setup.backend.startswith("fsdp"):
        config: dict[str, Any] = {
            "state_dict_type": "SHARDED_STATE_DICT",
            "transformer_layer_cls_to_wrap": [block],
            **setup.fsdp,
        }
        strategy = config.pop("strategy", "full_shard")
        if setup.backend == "fsdp1":
            config = {"sync_module_states": "false", "cpu_ram_efficient_loading": "false", **config}
            config["reshard_after_forward"] = strategy
            os.environ["FSDP_SHARDING_STRATEGY"] = strategy.upper()
        # Older releases read these two from the environment alone.
        os.environ.update(FSDP_STATE_DICT_TYPE=config["state_dict_type"], FSDP_VERSION=setup.backend[-1])
        if setup.backend == "fsdp2":
            os.environ["FSDP_RESHARD_AFTER_FORWARD"] = config["reshard_after_forward"] = "true"
        settings.update(fsdp=f"{strategy} auto_wrap", fsdp_config={**config, "version": int(setup.backend[-1])})
    return settings


def _deepspeed_config(setup: Setup) -> dict[str, Any]:
    zero = {"stage": int(setup.backend[-1]), "reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000}
    if setup.backend == "zero3":  # with the defaults, a tiny model stays gathered
        zero.update(stage3_param_persistence_threshold=0, stage3_prefetch_bucket_size=0)
    return {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": 0.0,
        "bf16": {"enabled": "auto"},
        "fp16": {"enabled": False},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {**zero, **setup.zero},
        **setup.deepspeed,
    }


def build(
    setup: Setup,
    base: str,
    trainer_class: Any = None,
    model: Any = None,
    rows: int = models.ROWS,
    tokenizer: Any = None,
    **overrides: Any,
) -> Any:
    # A model that is loaded once the DeepSpeed arguments exist is built under zero.Init.
    args = arguments(setup, **overrides) if setup.zero_init else None
    model = load(setup, base) if model is None else model
    args = args or arguments(setup, **overrides)
    for wrapper in setup.wrap:
        if wrapper == "prepare":
            model = accelerate.Accelerator(cpu=not harness.on_gpus).prepare(model)
        elif wrapper == "ddp":
            model = torch.nn.parallel.DistributedDataParallel(model.to(args.device))
        else:
            model = torch.compile(model, backend="eager")
    data = models.dataset(setup.model, rows)
    if "sp_size" in setup.parallel:
        data = [{**row, "position_ids": torch.arange(len(row["labels"]))} for row in data]
    trainer = (trainer_class or transformers.Trainer)(
        model=model,
        args=args,
        train_dataset=data,
        eval_dataset=data,
        data_collator=transformers.default_data_collator,
        **{tokenizer_argument(): tokenizer},
    )
    if setup.tuning.startswith("lora"):
        fill_both_parameter_groups(trainer)
    return trainer


def cut(setup: Setup, base: str, **overrides: Any) -> Any:
    """Returns a Trainer whose model is sharded and trained. A pipeline is not trained, since Trainer cannot."""
    trainer = build(setup, base, **overrides)
    if "pp_size" not in setup.parallel:
        trainer.train()
    return trainer


def fill_both_parameter_groups(trainer: Any) -> None:
    """Fills LoRA's empty group, which DeepSpeed would drop, failing torch's scheduler. Weight decay is zero."""
    trainer.get_decay_parameter_names = lambda model: [n for n, _ in model.named_parameters() if "lora_A" in n]


def tokenizer_argument() -> str:
    return "processing_class" if version("transformers") >= (4, 46) else "tokenizer"


def is_sharded(trainer: Any, base: str) -> bool:
    """Tells from the live parameters whether the model is sharded, with no help from hfsavefix."""
    parameters = list(trainer.model.parameters())
    if trainer.args.fsdp_config and trainer.args.fsdp_config.get("xla_fsdp_v2"):
        import torch_xla

        return any("devices=" in torch_xla._XLAC._get_xla_sharding_spec(parameter) for parameter in parameters)
    if any(hasattr(parameter, "_is_sharded") for parameter in parameters):  # XLA FSDP pads its shards
        return any(p.numel() < p._orig_size.numel() for p in parameters)
    held = sum(getattr(p, "ds_tensor", getattr(p, "_local_tensor", p)).numel() for p in parameters)
    import safetensors.torch

    whole = sum(tensor.numel() for tensor in safetensors.torch.load_file(Path(base, "model.safetensors")).values())
    return held < 0.9 * whole


def without_tracing() -> Any:
    """Returns a context in which compiled models keep their wrappers, but skip seconds of tracing."""
    stance = getattr(torch.compiler, "set_stance", None)
    return stance("force_eager") if stance else contextlib.nullcontext()


def record_logits(trainer: Any, setup: Setup, path: str = "live.pt") -> None:
    """Collective. Saves the live model's logits, for `reload.py` to compare with."""
    model = trainer.model if setup.on_xla else trainer.model_wrapped
    inputs = models.batch(setup.model)
    was_training = model.training
    if "sp_size" in setup.parallel:  # Ulysses' attention expects each rank to have a part of the sequence
        trainer.model.config._attn_implementation = "eager"
    model.eval()
    with torch.no_grad(), without_tracing():
        logits = model(**trainer._prepare_inputs(dict(inputs)))["logits"].float().cpu()
    if setup.deepspeed.get("tensor_parallel") and logits.shape[-1] < models.VOCABULARY:  # each rank has some words'
        parts: list[Any] = [None] * setup.ranks
        torch.distributed.all_gather_object(parts, logits)
        logits = torch.cat(parts, -1)
    model.train(was_training)
    if trainer.args.process_index == 0:
        torch.save({"inputs": inputs, "logits": logits}, path)
