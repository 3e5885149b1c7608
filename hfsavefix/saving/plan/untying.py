"""A merge may give tied tensors different values. The config must then keep the loader from tying them again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import nn
from transformers.modeling_outputs import MoEModelOutputWithPastAndCrossAttentions

from hfsavefix.errors import SaveError, describe, some
from hfsavefix.model.stand_ins import twin
from hfsavefix.model.tensors import Weight
from hfsavefix.saving.plan import architecture

# transformers 5 does not tie two tensors that it finds in the files with different values.
LOADER_KEEPS_DIFFERENCES = architecture.release() >= (5,)


def untie(model: Any, weights: Mapping[str, Weight]) -> tuple[list[list[str]], float]:
    """Changes the config if need be.

    Returns the sets of names that must each be stored apart, and a factor for the head that makes up for the change.
    """
    if not isinstance(model, transformers.PreTrainedModel):
        raise _refusal("tensors", f"a {type(model).__name__} has no config that could untie them")
    if not parted(model, weights):
        return [], 1
    before, factor = _ties(model, weights), _output_scale(model)
    for config in {id(m.config): m.config for m in model.modules() if hasattr(m, "config")}.values():
        for setting in ("tie_word_embeddings", "scale_decoder_outputs"):
            if getattr(config, setting, False):
                setattr(config, setting, False)

    apart = []
    tied = {name for group in before if len(group) > 1 for name in group}
    for group in (group for group in _ties(model, weights) if tied.intersection(group)):
        others = [name for name in group if weights[name] is not weights[group[0]]]
        if others and not LOADER_KEEPS_DIFFERENCES:
            raise _refusal(some(group), f"transformers {transformers.__version__} ties them whatever the config says")
        apart += [[name for name in group if name not in others], *([name] for name in others)]
    return apart, factor


def parted(model: Any, weights: Mapping[str, Weight]) -> bool:
    """Returns whether the loader would tie two of these weights that are not one."""
    return any(len({weights[name] for name in group}) > 1 for group in _ties(model, weights))


def _ties(model: Any, names: Mapping[str, object]) -> list[list[str]]:
    """Returns the names of each tensor in the model that the loader would build from this one's config."""
    try:
        config = type(model.config).from_dict(model.config.to_dict())
        built = twin.blank(twin.shallow_copy(model, config=config))
        built.tie_weights()
    except Exception as error:
        raise _refusal("tensors", f"the model could not be built to see its ties ({describe(error)})") from error
    state = architecture.state_of(built)
    if missing := [name for name, _ in built.named_parameters() if name not in names]:
        raise _refusal("tensors", f"the loader would then ask for {some(missing)}")
    return architecture.aliases({name: tensor for name, tensor in state.items() if name in names})


def _output_scale(model: Any) -> float:
    """Returns the factor that T5 and its kin apply before a tied head, and drop once the config unties it."""
    config = model.config
    if model.get_output_embeddings() is None:
        return 1
    if hasattr(config, "scale_decoder_outputs"):
        return config.hidden_size**-0.5 if config.scale_decoder_outputs else 1
    if not (getattr(config, "is_encoder_decoder", False) and hasattr(config, "relative_attention_num_buckets")):
        return 1
    try:
        return _reaching_the_head(model, tied=config.tie_word_embeddings) / _reaching_the_head(model, tied=False)
    except Exception as error:
        raise _refusal("tensors", f"the model could not be run to see its output scale ({describe(error)})") from error


def _reaching_the_head(model: Any, tied: bool) -> float:
    """Runs the model's own `forward` without weights, and returns what the head gets if the decoder gives ones."""
    blank, tokens = twin.blank(model), torch.zeros((1, 1), dtype=torch.long, device="cpu")
    blank.config.tie_word_embeddings = tied
    blank.encoder = blank.decoder = _Ones(blank.config)
    blank.set_output_embeddings(nn.Identity())
    return blank(input_ids=tokens, decoder_input_ids=tokens, return_dict=True).logits.item()


class _Ones(nn.Module):
    """Stands in for an encoder or a decoder, with the fields that any of T5's kin reads from one."""

    def __init__(self, config: object) -> None:
        super().__init__()
        self.config = config

    def forward(self, *_: object, **__: object) -> object:
        ones: Any = torch.ones((1, 1, 1), dtype=torch.float64, device="cpu")
        output = MoEModelOutputWithPastAndCrossAttentions(last_hidden_state=ones)
        output.attention_mask = None
        return output


def _refusal(what: str, why: str) -> SaveError:
    return SaveError(f"a merge would give the tied {what} different values, and {why}. Keep the adapter unmerged")
