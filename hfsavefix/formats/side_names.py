"""Lists the file names of tokenizers and processors, as patterns inside a model's folder."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

TOKENIZER_CONFIG = "tokenizer_config.json"
# A tokenizer reads these wherever it finds them, and prefers them to its own config and vocabulary.
TOKENIZER_EXTRAS = (
    *("tokenizer.json", "added_tokens.json", "special_tokens_map.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
TOKENIZER = (
    TOKENIZER_CONFIG,
    *TOKENIZER_EXTRAS,
    *("tokenizer.*.json", "tokenizer*.model", "tokenizer.model.v*", "tekken.json", "*.tiktoken", "tiktoken.model"),
    *("spiece.model", "sentencepiece*.model", "spm*.model", "*.spm", "prophetnet.tokenizer"),
    *("vocab.*", "vocab-*.json", "*_vocab.json", "merges.txt", "bpe.codes", "dict.txt", "normalizer.json"),
    *("byte_maps.json", "emoji.json", "word_pronunciation.json", "word_shape.json"),
)
PROCESSOR = ("*processor_config.json", "audio_tokenizer_config.json")


def found_in(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if not path.is_dir()})
