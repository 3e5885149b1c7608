"""The networks that P-tuning and prefix tuning train. PEFT saves only their output, which is all that inference needs.

They get a file of their own, since a model that is loaded for inference has no place for them.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn
from transformers import Trainer

from hfsavefix import trainers
from hfsavefix.checkpoints import interruptions
from hfsavefix.log import logger
from hfsavefix.model import wrappers
from hfsavefix.model.tensors import Tensors

FILE = "prompt_encoder.safetensors"
_EMBEDDING = "embedding.weight"


def of(model: Any) -> dict[str, nn.Module]:
    """Returns, by adapter, the encoders that have layers besides their embedding."""
    encoders = getattr(model, "prompt_encoder", {}) if wrappers.is_a(model, "peft", "PeftModel") else {}
    bare = {adapter: wrappers.bare(encoder) for adapter, encoder in encoders.items()}
    return {adapter: encoder for adapter, encoder in bare.items() if len(list(encoder.children())) > 1}


def _state_of(model: Any, adapter: str) -> Tensors:
    """Returns an encoder's tensors under their names in the model."""
    encoder = of(model).get(adapter)
    return {} if encoder is None else encoder.state_dict(prefix=f"prompt_encoder.{adapter}.")


def save(trainer: Trainer, checkpoint: Path) -> None:
    """Adds their file to a checkpoint, unless a backend that shards has written them in its own."""
    is_sharded = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or trainer.is_fsdp_xla_enabled
    model = wrappers.bare(trainers.model_of(trainer))
    if is_sharded or not trainer.args.should_save:
        return
    # Copies, since an LSTM's weights may be views of one buffer.
    tensors = {name: t.to("cpu", copy=True) for each in of(model) for name, t in _state_of(model, each).items()}
    if tensors:
        safetensors.torch.save_file(tensors, checkpoint / FILE, {"format": "pt"})


def read(checkpoint: Path, model: Any, adapter: str) -> Tensors:
    """Returns what must be added to the adapter's tensors, for PEFT to load the encoder as it was trained."""
    names = _state_of(model, adapter).keys()
    if not names:
        return {}
    is_there = (checkpoint / FILE).is_file() and not interruptions.is_overwritten(checkpoint)
    stored = safetensors.torch.load_file(checkpoint / FILE) if is_there else {}
    if not names <= stored.keys():
        logger.warning(
            f"{checkpoint} holds only the output of the prompt encoder {adapter!r}, which cannot be restored from it. "
            "For inference, load it with PeftModel.from_pretrained. Checkpoints written with hfsavefix hold all of it."
        )
        return {}
    # PEFT puts `prompt_embeddings` into the encoder's embedding, though it has saved the output under that name.
    embedding = stored[f"prompt_encoder.{adapter}.{_EMBEDDING}"]
    return {**{name: stored[name] for name in names}, "prompt_embeddings": embedding}
