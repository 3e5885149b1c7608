"""A tokenizer's ids, read from its files, so that neither transformers nor remote code is needed."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from hfsavefix.errors import SaveError
from hfsavefix.formats import folder as folders

# The files that tokenizers read.
FILES = re.compile(
    r"(tokenizer|tokenizer_config|added_tokens|special_tokens_map|tekken)\.json|(\w+[-_])?vocab(-\w+)?\.(json|txt)"
    r"|merges\.txt|bpe\.codes|(tokenizer|spiece|spm\w*|tiktoken|sentencepiece[.\w]*)\.model|.+\.(spm|tiktoken)"
)
# The tokenizer emits these unasked. The mask is not among them: BART's summarizers have no row for it, and work.
_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token")
_LOOKS_SPECIAL = re.compile(r"<.+>|\[.+\]")


class Token(NamedTuple):
    text: str
    is_spare: bool  # a special token that is emitted only for text that spells it out


def has_tokenizer(folder: Path) -> bool:
    return any(FILES.fullmatch(path.name) for path in folder.iterdir())


def read(folder: Path) -> dict[int, Token]:
    """By id. Of a SentencePiece or tiktoken model without `tokenizer.json`, only the added tokens."""
    fast, config = _json(folder / "tokenizer.json"), _json(folder / "tokenizer_config.json")
    named = _json(folder / "special_tokens_map.json") | config
    roles = [each.get("content") if isinstance(each, dict) else each for each in map(named.get, _ROLES)]
    templates = json.dumps([config.get("chat_template"), fast.get("post_processor")], ensure_ascii=False)
    for path in folder.glob("chat_template.*"):
        templates += _text(path)
    tokens = {}
    with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):  # another library's layout
        for number, text, is_special in _entries(folder, fast, config):
            if isinstance(number, int):
                tokens[number] = Token(text, is_special and text not in roles and text not in templates)
    return tokens


def _entries(folder: Path, fast: dict[str, Any], config: dict[str, Any]) -> Iterator[tuple[object, str, bool]]:
    """Id, text, and whether it is special. The older files do not say that, and the later entries overrule them."""
    if fast:
        pieces = fast["model"]["vocab"]
        ids = pieces if isinstance(pieces, dict) else {text: number for number, (text, _) in enumerate(pieces)}
    else:
        lines = _text(folder / "vocab.txt").rstrip("\n").split("\n")
        ids = _json(folder / "vocab.json") or {text: number for number, text in enumerate(lines)}
    for text, number in (ids | _json(folder / "added_tokens.json")).items():
        yield number, text, bool(_LOOKS_SPECIAL.fullmatch(text))
    for token in fast.get("added_tokens", ()):
        yield token["id"], token["content"], token["special"]
    for number, token in config.get("added_tokens_decoder", {}).items():
        yield int(number), token["content"], token["special"]


def _json(path: Path) -> dict[str, Any]:
    with contextlib.suppress(SaveError, OSError):
        return folders.read_json(path)
    return {}


def _text(path: Path) -> str:
    with contextlib.suppress(SaveError, OSError):
        return folders.read_bytes(path).decode(errors="replace")
    return ""
