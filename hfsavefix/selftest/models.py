"""Tiny models and their data. The sizes are odd on purpose, so that shards come out uneven."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
import transformers

VOCABULARY = 101
ROWS = 12  # one global batch, on one to four ranks
LEARNING_RATE = 0.1
_DECODER: dict[str, Any] = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 37,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "use_cache": False,
}
_EVEN = {**_DECODER, "vocab_size": VOCABULARY + 3, "intermediate_size": 40, "num_hidden_layers": 3}
_IMAGE_TOKEN = VOCABULARY - 1


def create(kind: str) -> Any:
    torch.manual_seed(0)
    config: Any
    sizes: dict[str, Any]
    if kind in ("llama", "tied", "long"):
        config = transformers.LlamaConfig(**_DECODER, tie_word_embeddings=kind == "tied")
        return transformers.LlamaForCausalLM(config)
    if kind in ("even", "even-tied", "phi3"):  # tensor parallelism needs sizes that divide
        sizes = {**_EVEN, "tie_word_embeddings": kind == "even-tied", "pad_token_id": 0}
        if kind == "phi3":  # its gate and up projections are packed into one matrix
            return transformers.Phi3ForCausalLM(transformers.Phi3Config(**sizes, bos_token_id=1, eos_token_id=2))
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    if kind == "experts":
        config = transformers.MixtralConfig(**_EVEN, num_local_experts=4, num_experts_per_tok=2)
        return transformers.MixtralForCausalLM(config)
    if kind == "neox":
        return transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**_DECODER))
    # Every token goes to every expert: ZeRO-3 hangs if ranks use different ones.
    if kind == "mixtral":
        sizes = {**_DECODER, "intermediate_size": 40}
        config = transformers.MixtralConfig(**sizes, num_local_experts=3, num_experts_per_tok=3)
        return transformers.MixtralForCausalLM(config)
    if kind == "qwen3-moe":
        config = transformers.Qwen3MoeConfig(**_DECODER, moe_intermediate_size=8, num_experts=3, num_experts_per_tok=3)
        return transformers.Qwen3MoeForCausalLM(config)
    if kind == "t5":
        sizes = {"d_model": 16, "d_ff": 37, "d_kv": 8, "num_layers": 2, "num_heads": 2}
        sizes["decoder_start_token_id"] = 0
        config = transformers.T5Config(vocab_size=VOCABULARY, dropout_rate=0.0, **sizes)
        return transformers.T5ForConditionalGeneration(config)
    if kind == "resnet":  # has float and integer buffers
        config = transformers.ResNetConfig(embedding_size=5, hidden_sizes=[7, 9], depths=[1, 1], layer_type="basic")
        return transformers.ResNetForImageClassification(config)
    if kind == "llava":
        sizes = {"hidden_size": 16, "intermediate_size": 19, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.LlavaConfig(
            vision_config=transformers.CLIPVisionConfig(**sizes, image_size=8, patch_size=8),
            text_config=transformers.LlamaConfig(**_DECODER),
            image_token_index=_IMAGE_TOKEN,
            image_seq_length=1,
            vision_feature_layer=-1,
        )
        return transformers.LlavaForConditionalGeneration(config)
    raise ValueError(f"no such model: {kind}")


def batch(kind: str, rows: int = ROWS) -> dict[str, torch.Tensor]:
    random = torch.Generator().manual_seed(1)
    images = torch.randn(rows, 3, 8, 8, generator=random)
    if kind == "resnet":
        return {"pixel_values": images, "labels": torch.arange(rows) % 2}
    # On a GPU, context parallelism's attention kernel pads its log-sum-exp to 32 rows.
    tokens = torch.randint(3, _IMAGE_TOKEN, (rows, 128 if kind == "long" else 8), generator=random)
    labels = tokens.clone()
    labels[:, 0] = -100  # releases disagree on whether the first label counts
    if kind == "llava":
        tokens[:, 0] = _IMAGE_TOKEN
        return {
            "input_ids": tokens,
            "labels": labels,
            "pixel_values": images,
            "attention_mask": torch.ones_like(tokens),
        }
    return {"input_ids": tokens, "labels": labels}


def dataset(kind: str, rows: int = ROWS) -> list[dict[str, torch.Tensor]]:
    columns = batch(kind, rows)
    return [{name: column[row] for name, column in columns.items()} for row in range(rows)]


def tokenizer() -> Any:
    import tokenizers

    words = tokenizers.models.WordLevel({f"w{number}": number for number in range(VOCABULARY)}, unk_token="w0")
    backend = tokenizers.Tokenizer(words)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="w0", bos_token="w1", eos_token="w2"
    )


def write_base(kind: str, where: str) -> None:
    create(kind).save_pretrained(where)


def load(base: str, tuning: str, **loading: Any) -> Any:
    """Returns the base model, made ready for one kind of fine-tuning."""
    architecture = json.loads(Path(base, "config.json").read_text())["architectures"][0]
    model = getattr(transformers, architecture).from_pretrained(base, **loading)
    torch.manual_seed(2)
    # accelerate cannot put these two under FSDP2 as they come.
    if architecture.startswith("T5"):
        model.encoder.embed_tokens = model.decoder.embed_tokens = model.shared
    if architecture.startswith("ResNet"):
        model.get_input_embeddings = model.get_output_embeddings = lambda: None
    if tuning == "frozen":
        for name, parameter in model.named_parameters():
            parameter.requires_grad = ".0." not in name
    for name, parameter in model.named_parameters():
        if "post_layernorm" in name:  # LLaVA never uses it, which DDP does not tolerate
            parameter.requires_grad = False
    if tuning == "lora-resized":
        model.resize_token_embeddings(VOCABULARY + 4)
    if not tuning.startswith("lora"):
        return model
    import peft

    config = peft.LoraConfig(
        r=2,
        target_modules=["q_proj", "v_proj"],
        modules_to_save=["lm_head"] if tuning == "lora-head" else None,
        task_type="CAUSAL_LM",
    )
    if tuning == "lora-added":
        model.add_adapter(config)
        return model
    return peft.get_peft_model(model, config)
