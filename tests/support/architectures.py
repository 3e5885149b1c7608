"""Tiny, tuned models of the installed transformers' architectures, made with stock libraries alone.

Run as a script, it reloads folders, so it must import neither hfsavefix nor `support`.
"""

import itertools
import json
import random
import re
import sys
import zlib
from pathlib import Path

import peft
import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.pytorch_utils import Conv1D

# The auto mappings of each family. A model type belongs to the first family that has it.
FAMILIES = {
    "speech": ["SPEECH_SEQ_2_SEQ", "CTC", "AUDIO_CLASSIFICATION"],
    "vision-language": ["IMAGE_TEXT_TO_TEXT", "VISION_2_SEQ", "ZERO_SHOT_IMAGE_CLASSIFICATION"],
    "vision": ["IMAGE_CLASSIFICATION", "SEMANTIC_SEGMENTATION"],
    "encoder-decoder": ["SEQ_TO_SEQ_CAUSAL_LM"],
    "encoder": ["MASKED_LM"],
    "decoder": ["CAUSAL_LM"],
}
ENCODER_HEADS = ["MASKED_LM", "SEQUENCE_CLASSIFICATION", "TOKEN_CLASSIFICATION", "QUESTION_ANSWERING"]
EXPERTS = "moe|mixtral|deepseek_v[0-9]|gpt_oss|jamba|dbrx|switch|minimax"
TUNINGS = {
    "full": [None],
    "lora": [None, "embedding", "head"],
    "modules_to_save": ["head", "embedding"],
    "unfrozen": ["head", "norms", "embedding"],
}
FIXED = {"vocab_size": 128, "mrope_section": [2, 3, 3]}
# The most that any other integer of a config may be, by the first pattern in its name.
LIMITS = {
    "vocab_size": 128,
    "image_size|qk_head_dim": 32,
    "feat_extract": 7,  # as long as the lists of kernels
    "first_k_dense|n_group|topk_group|shared_experts|depths|layer_offset|feature_layer": 1,
    "(^n|^num|coder)_(.*_)?layers?$|^depth$|heads?$|per_tok|moe_(top_?)?k": 2,
    "experts$": 4,
    "head_(dim|size)|d_kv|d_head|rotary_dim": 16,
    "position|n_ctx": 64,
    "(size|dim|width|channel|rank)s?$|^d_|embd|n_inner": 32,
}
TOLERANCE = 1e-4  # as a share of the largest output


def classes(mapping):
    names = getattr(modeling_auto, f"MODEL_FOR_{mapping}_MAPPING_NAMES", {})
    return {kind: name if isinstance(name, str) else name[0] for kind, name in names.items()}


def catalogue():
    """A family and a class for each model type, in a fixed shuffle in which the families take turns."""
    found, heads = {}, [classes(mapping) for mapping in ENCODER_HEADS]
    for family, mappings in FAMILIES.items():
        for kind, name in itertools.chain(*(classes(mapping).items() for mapping in mappings)):
            if family == "encoder":
                name = random.Random(kind).choice([head[kind] for head in heads if kind in head])
            found.setdefault(kind, ("experts" if re.search(EXPERTS, kind) else family, name))
    families = {name: family for family, name in reversed(found.values())}  # some types share a class
    shuffled = sorted(families, key=lambda name: zlib.crc32(name.encode()))
    queues = [[(each, name) for name in shuffled if families[name] == each] for each in [*FAMILIES, "experts"]]
    return [entry for turn in itertools.zip_longest(*queues) for entry in turn if entry]


def draw(seed):
    """The architectures to try, whether to tie, a tuning and its part. Among 100 seeds, each has a few of its own."""
    entries, rng = catalogue(), random.Random(seed)
    start, tuning = seed % len(entries), rng.choice(list(TUNINGS))
    return entries[start::100] + entries[~start::-1], rng.random() < 0.5, tuning, rng.choice(TUNINGS[tuning])


def shrunk(value, tied, name="", layers=None):
    if isinstance(value, dict):
        layers = value.get("num_hidden_layers", layers)
        return {key: shrunk(item, tied, str(key), layers) for key, item in value.items()}
    if name in FIXED:
        return FIXED[name]
    if isinstance(value, (list, tuple)):
        if len(value) == layers:  # one entry for each layer: keep two kinds
            value = [value[0], next((item for item in value if item != value[0]), value[0])][:layers]
        return [shrunk(item, tied, name) for item in value]
    if type(value) is not int:
        return tied if name == "tie_word_embeddings" else value
    if re.search("token_(id|index)", name):
        return value if value < 100 else 100 + value % 28
    return min(value, next((most for pattern, most in LIMITS.items() if re.search(pattern, name)), value))


def tiny(model_class, tied):
    config = model_class.config_class.from_dict(shrunk(model_class.config_class().to_dict(), tied))
    with torch.device("meta"):
        model = model_class(config)
    size = sum(tensor.numel() for tensor in [*model.parameters(), *model.buffers()])
    assert size <= 1_000_000, f"still has {size} values"
    return model_class(config).float()


def possible_inputs(family, config):
    ids, pixels = torch.randint(5, 20, (2, 12)), torch.randn(2, getattr(config, "num_channels", 3), 32, 32)
    decoder = {"decoder_input_ids": ids[:, :5]} if config.is_encoder_decoder else {}
    if family == "vision":
        yield {"pixel_values": pixels}
    if family == "speech":
        yield {"input_values": torch.randn(2, 4000), **decoder}
        for shape in [(80, 128), (128, 80), (128, 160), (128, 32)]:
            yield {"input_features": torch.randn(2, *shape), **decoder}
    if family == "vision-language":  # which wants a token for each feature of the image
        token = getattr(config, "image_token_id", None) or getattr(config, "image_token_index", None) or 5
        for count in (4, 1, 5):
            yield {"input_ids": ids.index_fill(1, torch.arange(count), token), "pixel_values": pixels, **decoder}
    if family != "vision":
        yield {"input_ids": ids, **decoder}


def inputs_for(family, model):
    errors = []
    for inputs in possible_inputs(family, model.config):
        try:
            answer(model, inputs)
            return inputs
        except Exception as error:
            errors.append(error)
    raise errors[-1]


@torch.no_grad()
def answer(model, inputs):
    torch.manual_seed(0)  # some draw random numbers in eval mode too
    output = model.eval()(**inputs)
    return output["logits"] if "logits" in output else output[0]


def distance(found, expected):
    return float((found - expected).abs().max() / expected.abs().max())


def never_trained(model, inputs):
    """The LoRA of layers whose weight the model reads without calling them. It gets no gradient, so it stays zero."""
    idle = {module for name, module in model.named_modules() if name.endswith("lora_B.default")}
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda module, _: idle.discard(module)):
        answer(model, inputs)
    return {module.weight for module in idle}


def perturb(parameters, model, inputs):
    before, generator = answer(model, inputs), torch.Generator().manual_seed(random.getrandbits(32))
    skipped = never_trained(model, inputs)
    for parameter in parameters:
        if parameter.requires_grad and parameter not in skipped:
            parameter.data += torch.randn(parameter.shape, generator=generator) / 10
    assert distance(answer(model, inputs), before) > 100 * TOLERANCE, "the perturbation hardly shows"


def load(model_class, folder):
    if Path(folder, "adapter_config.json").exists():
        return peft.PeftModel.from_pretrained(model_class.from_pretrained("base"), folder)
    return model_class.from_pretrained(folder)


def round_trip(model, model_class, inputs, folder):
    perturb(model.parameters(), model, inputs)
    model.save_pretrained(folder)
    loaded = load(model_class, Path(folder).resolve())
    assert distance(answer(loaded, inputs), answer(model, inputs)) <= TOLERANCE, f"stock's {folder} loads wrong"
    return loaded


def tuned(family, name, tied, tuning, part):
    """The model, its inputs and what it is, with its base in `base`. Raises if stock cannot do its share."""
    model_class = getattr(transformers, name)
    model = tiny(model_class, tied)
    inputs = inputs_for(family, model)
    model = round_trip(model, model_class, inputs, "base")
    modules = dict(model.named_modules())
    linear = [key for key, module in modules.items() if isinstance(module, (torch.nn.Linear, Conv1D))]
    tables = [key for key, module in modules.items() if isinstance(module, torch.nn.Embedding)]
    head = [key for key, module in modules.items() if module is model.get_output_embeddings()] or linear[-1:]
    parts = {
        "head": head,
        "embedding": [key for key in tables if modules[key].num_embeddings >= 128][:1],
        "norms": [key for key, module in modules.items() if "Norm" in type(module).__name__],
    }
    part = part and (part if parts[part] else "head")
    tied = any(modules[table].weight is getattr(modules[key], "weight", None) for table in tables for key in head)
    if tuning == "full":
        round_trip(model, model_class, inputs, "model")
    else:
        chosen = parts.get(part, [])
        unfrozen = [parameter for key in chosen for parameter in modules[key].parameters()]
        targets = [key for key in linear if key not in head and "router" not in key]
        targets = targets or [key for key, module in modules.items() if type(module) is torch.nn.Conv2d][:1]
        config = peft.LoraConfig(
            r=2,
            target_modules=targets + chosen if tuning == "lora" else targets,
            modules_to_save=chosen if tuning == "modules_to_save" else None,
        )
        model = peft.get_peft_model(model, config)
        round_trip(model, model_class, inputs, "adapter")
        if tuning == "unfrozen":  # only now, since stock is known to drop these
            perturb([parameter.requires_grad_() for parameter in unfrozen], model, inputs)
    tuning += f" + {part}" if part else ""
    return model, inputs, f"{family} {name} on {'+'.join(inputs)}, {'tied' if tied else 'untied'}, {tuning}"


if __name__ == "__main__":
    job, live, distances = json.loads(sys.argv[1]), torch.load("live.pt", weights_only=True), {}
    for folder in job["folders"]:
        try:
            loaded = load(getattr(transformers, job["name"]), folder)
            distances[folder] = distance(answer(loaded, live["inputs"]), live["output"])
        except Exception as error:
            distances[folder] = repr(error)
    assert "hfsavefix" not in sys.modules
    Path(sys.argv[2]).write_text(json.dumps(distances))
