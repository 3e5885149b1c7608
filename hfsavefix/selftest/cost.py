"""Measures one sharded save with and without hfsavefix, on the ranks of the selftest."""

from __future__ import annotations

import os
import shutil
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers

import hfsavefix
from hfsavefix.selftest import harness, training
from hfsavefix.selftest.setups import Setup

_REPEATS = 3
_MIB = 2**20


def measure(setup: Setup) -> dict[str, Any]:
    """Returns what this rank runs on, and what each save costs it."""
    config = transformers.LlamaConfig(
        vocab_size=8000,
        hidden_size=1024,
        intermediate_size=2816,
        num_hidden_layers=16 if harness.on_gpus else 1,
        num_attention_heads=8,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config)
    model_bytes = sum(parameter.nbytes for parameter in model.parameters())
    trainer = training.build(setup, "", model=model, max_steps=1, per_device_train_batch_size=1)
    trainer.train()
    backend = str(dist.get_backend())
    if harness.on_gpus:
        backend += f" {'.'.join(map(str, torch.cuda.nccl.version()))}, CUDA {torch.version.cuda}"
    return {
        "device": torch.cuda.get_device_name() if harness.on_gpus else "CPU",
        "backend": backend,
        "model_mib": model_bytes // _MIB,
        # Ours is first, so that it pays for any connection that NCCL opens and both use.
        "hfsavefix": _cost_of(lambda: hfsavefix.save(trainer, "saved")),
        "stock": _cost_of(lambda: trainer.save_model("saved")),
    }


def _cost_of(save: Callable[[], object]) -> dict[str, float]:
    if not harness.on_gpus:
        return {"seconds": _seconds(save)}
    torch.cuda.reset_peak_memory_stats()
    allocated, outside = torch.cuda.memory_allocated(), _bytes_outside_torch()
    seconds = _seconds(save)
    peak = torch.cuda.max_memory_allocated() - allocated
    if torch.cuda.device_count() > 1:  # or the other rank's memory would count too
        peak += max(_bytes_outside_torch() - outside, 0)
    return {"seconds": seconds, "gpu_mib": peak // _MIB}


def _bytes_outside_torch() -> int:
    """Returns the GPU memory in use that torch's allocator does not count, such as NCCL's buffers."""
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


def _seconds(save: Callable[[], object]) -> float:
    """Returns the median time until the files are on the disk. Stock does not sync them itself."""
    times = []
    for _ in range(_REPEATS):
        dist.barrier()
        started = time.perf_counter()
        save()
        for path in Path("saved").iterdir() if dist.get_rank() == 0 else ():
            with open(path, "rb") as file:
                os.fsync(file.fileno())
        dist.barrier()
        times.append(time.perf_counter() - started)
        if dist.get_rank() == 0:
            shutil.rmtree("saved", ignore_errors=True)
    return statistics.median(times)
