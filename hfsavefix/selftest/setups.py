"""One way to train: the backend, the model and their settings. Plain data, sent to each rank."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import re
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Setup:
    backend: str  # single, ddp, fsdp1, fsdp2, zero1, zero2, zero3, distributed, xla, xla-fsdp, xla-spmd, neuron
    ranks: int = 2
    ranks_per_node: int | None = None
    model: str = "llama"  # see models.py
    tuning: str = "full"  # see models.py
    wrap: tuple[str, ...] = ()  # prepare, ddp, compile: applied in this order before Trainer sees the model
    fsdp: dict[str, Any] = field(default_factory=dict)
    deepspeed: dict[str, Any] = field(default_factory=dict)
    zero: dict[str, Any] = field(default_factory=dict)
    zero_init: bool = False
    # Under the backend `distributed`, transformers' DistributedConfig. Otherwise, accelerate's ParallelismConfig.
    parallel: dict[str, Any] = field(default_factory=dict)
    args: dict[str, Any] = field(default_factory=dict)

    @property
    def on_xla(self) -> bool:
        return self.backend.startswith(("xla", "neuron"))

    def unavailable(self) -> str | None:
        """Returns why this cannot run on the installed packages, if it cannot."""
        packages = ["torch", "transformers", "accelerate"]
        if self.backend.startswith("zero"):
            packages.append("deepspeed")
        if self.on_xla:
            packages.append("torch_xla")
        if self.tuning.startswith("lora"):
            packages.append("peft")
        for package in packages:
            if importlib.util.find_spec(package) is None:
                return f"{package} is not installed"
        if self.backend == "neuron" and not version("optimum-neuron"):
            return "optimum-neuron is not installed"
        if self.backend != "neuron" and version("transformers") < (4, 37):
            return "needs transformers 4.37"
        if self.backend == "fsdp2" and (version("transformers") < (4, 53) or version("accelerate") < (1, 6)):
            return "needs transformers 4.53 and accelerate 1.6"
        shards_layers = self.deepspeed.keys() & {"tensor_parallel", "expert_parallel"}
        if (self.parallel or shards_layers) and version("transformers") < (5, 27):
            return "needs transformers 5.27"
        if shards_layers and version("deepspeed") < (0, 20):
            return "needs DeepSpeed 0.20"
        if self.backend == "xla-spmd" and version("torch-xla") < (2, 3):
            return "needs torch-xla 2.3"
        return None


def version(distribution: str) -> tuple[int, ...]:
    """Returns the installed version as numbers, or () if the distribution is not installed."""
    try:
        return tuple(int(part) for part in re.findall(r"\d+", importlib.metadata.version(distribution))[:3])
    except importlib.metadata.PackageNotFoundError:
        return ()
