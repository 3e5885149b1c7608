"""Compares the tokenizer's ids with the rows of the embedding, from the files alone."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hfsavefix.errors import SaveError, some
from hfsavefix.formats import folder as folders
from hfsavefix.formats.folder import ADAPTER_CONFIG, ADAPTER_ENTRIES, CONFIG
from hfsavefix.offline import bases, vocabulary
from hfsavefix.offline.report import Report

_TABLE = r"(^|\.)(embed_tokens|embed_in|(word_|tok_|token_)embeddings?|embeddings|wte|shared)"
_EMBEDDING = re.compile(rf"{_TABLE}(\.(token_adapter|base_layer|modules_to_save|original_module))*\.weight$")
_LORA_EMBEDDING = re.compile(rf"{_TABLE}\.lora_embedding_A$")
# A multimodal model puts its own features in the place of these, so they may have no row.
_PLACEHOLDER = re.compile(r"(image|video|audio)_token_(id|index)")
_NOT_RESIZED = "tokens were added without resize_token_embeddings, or the tokenizer is another model's."
_NOT_SAVED = "the embeddings were resized for training but not saved with the adapter, or " + _NOT_RESIZED


def check(entry: Path, top: Path, base: Path | None, report: Report) -> None:
    """`entry` has passed the other checks. A named adapter's tokenizer lies above it, in `top`."""
    is_adapter = entry.name in ADAPTER_ENTRIES
    adapter = _settings(entry.with_name(ADAPTER_CONFIG)) if is_adapter else {}
    base = base or bases.named_by(adapter)
    config = _settings((base if is_adapter and base else entry.parent) / CONFIG)
    rows, owner = _rows_in(entry), entry.parent
    if is_adapter and base and not rows:
        rows, owner = _rows_of_base(base, config), base
    elif rows and not is_adapter:
        rows = max([rows, *_vocabulary_sizes(config)])  # a speech model's text may go into a table of another name
    home = next(filter(vocabulary.has_tokenizer, (entry.parent, top) if is_adapter else (entry.parent,)), None)
    if home is None:
        is_lent = is_adapter and base and vocabulary.has_tokenizer(base)
        if entry.parent == top and (rows or adapter.get("task_type")) and not is_lent:
            report.notes.append("There is no tokenizer. Take the one that training used, such as the base model's.")
        return
    if not rows:
        return
    trained = set(_trained_tokens(adapter))
    tokens = vocabulary.read(home)
    beyond = {number: token for number, token in tokens.items() if number >= rows and number not in trained}
    placeholders = [value for key, value in config.items() if _PLACEHOLDER.fullmatch(key)]
    in_use = [number for number, token in beyond.items() if not token.is_spare and number not in placeholders]
    sizes = f"The tokenizer in {home} has {max(tokens, default=-1) + 1:,} tokens, and the embedding in {owner} has"
    if in_use:
        message = f"{sizes} {rows:,} rows, so the model fails on {some((repr(beyond[n].text) for n in in_use), 3)}."
        report.add("extra-tokens", message, _NOT_SAVED if owner != entry.parent else _NOT_RESIZED)
    elif beyond:
        spare = some((repr(token.text) for token in beyond.values()), 3)
        report.notes.append(f"{sizes} {rows:,} rows. That matters only to text that spells out {spare}.")


def _settings(path: Path) -> dict[str, Any]:
    with contextlib.suppress(SaveError, OSError):
        return folders.read_json(path)
    return {}


def _rows_in(entry: Path) -> int:
    """Of the largest table of tokens. 0 if there is none."""
    rows = [0]
    with contextlib.suppress(SaveError, OSError):
        for name, stored in folders.read_weights(entry).items():
            if len(shape := stored.spec.shape) == 2 and _EMBEDDING.search(name):
                rows.append(shape[0])
            elif len(shape) == 2 and _LORA_EMBEDDING.search(name):
                rows.append(shape[1])
    return max(rows)


def _rows_of_base(base: Path, config: Mapping[str, Any]) -> int:
    """A base from the Hub may be here without its weights."""
    stored = [_rows_in(entry) for entry in folders.model_entries(base)[:1]]
    return 0 if stored == [0] else max([0, *stored, *_vocabulary_sizes(config)])


def _vocabulary_sizes(config: Mapping[str, Any]) -> Iterator[int]:
    """A multimodal config's own `vocab_size` may be left over, and is then not the one that counts."""
    text = config.get("text_config")
    is_nested = isinstance(text, dict) and "vocab_size" in text
    for key, value in config.items():
        if isinstance(value, dict) and key.endswith(("config", "encoder", "decoder")):
            yield from _vocabulary_sizes(value)
        elif key.endswith("vocab_size") and isinstance(value, int) and not is_nested:
            yield value


def _trained_tokens(adapter: Mapping[str, Any]) -> Iterator[int]:
    """An adapter with `trainable_token_indices` holds these rows itself."""
    indices = adapter.get("trainable_token_indices") or adapter.get("token_indices")
    for each in indices.values() if isinstance(indices, dict) else [indices]:
        if isinstance(each, list):
            yield from (index for index in each if isinstance(index, int))
