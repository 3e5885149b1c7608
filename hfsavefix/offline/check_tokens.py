"""Loads the tokenizer with transformers, and compares its ids with the rows of the embedding."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hfsavefix.errors import SaveError, describe, some
from hfsavefix.formats import folder as folders
from hfsavefix.formats.folder import ADAPTER_CONFIG, ADAPTER_ENTRIES, CONFIG
from hfsavefix.formats.side_names import TOKENIZER_CONFIG
from hfsavefix.offline import bases
from hfsavefix.offline.report import Report

# The files that tokenizers read.
FILES = re.compile(
    r"(tokenizer|tokenizer_config|added_tokens|special_tokens_map|tekken)\.json|(\w+[-_])?vocab(-\w+)?\.(json|txt)"
    r"|merges\.txt|bpe\.codes|(tokenizer|spiece|spm\w*|tiktoken|sentencepiece[.\w]*)\.model|.+\.(spm|tiktoken)"
)
# The tokenizer emits these unasked. The mask is not among them: BART's summarizers have no row for it, and work.
_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token")
_LOADING = "loading the tokenizer and comparing it with the embedding"
_TABLE = r"(^|\.)(embed_tokens|embed_in|(word_|tok_|token_)embeddings?|embeddings|wte|shared)"
_EMBEDDING = re.compile(rf"{_TABLE}(\.(token_adapter|base_layer|modules_to_save|original_module))*\.weight$")
_LORA_EMBEDDING = re.compile(rf"{_TABLE}\.lora_embedding_A$")
# A multimodal model puts its own features in the place of these, so they may have no row.
_PLACEHOLDER = re.compile(r"(image|video|audio)_token_(id|index)")
_NOT_RESIZED = "tokens were added without resize_token_embeddings, or the tokenizer is another model's."
_NOT_SAVED = "the embeddings were resized for training but not saved with the adapter, or " + _NOT_RESIZED


def load(folder: Path, report: Report) -> Any:
    """Returns the folder's tokenizer, or None after reporting why not. Only transformers' own classes are run."""
    if not report.has(_LOADING, "transformers"):
        return None
    import transformers

    from hfsavefix.offline.quiet import quiet

    config = folder / TOKENIZER_CONFIG
    values, model = _settings(config), _settings(folder / CONFIG)
    kind = values.get("tokenizer_class")
    try:
        with quiet():
            has_own_type = not model.get("auto_map") and str(model.get("model_type")) in transformers.CONFIG_MAPPING
            is_own = hasattr(transformers, str(kind)) if kind else has_own_type
            if kind == "TokenizersBackend" and not (is_own or values.get("auto_map")):
                message = (
                    f"{config} names {kind}, which is not in transformers {transformers.__version__}, so "
                    "AutoTokenizer raises. Install transformers 5, or set tokenizer_class to PreTrainedTokenizerFast."
                )
                return report.add("bad-config", message, "transformers 5 wrote it.")
            if values.get("auto_map") or not is_own:
                return report.skip(_LOADING, "its class is not one of transformers' own")
            # Given a config, it does not read the model's, whose class may be remote code.
            neutral = transformers.PretrainedConfig() if kind else None
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, config=neutral, trust_remote_code=False, local_files_only=True
            )
        if isinstance(tokenizer.model_max_length, str):  # it would raise at its first use
            raise TypeError("model_max_length is not a number")
    except Exception as error:  # the tokenizers library raises nothing narrower
        # 4.57 imports protobuf while it handles any error, and so hides that error if protobuf is absent.
        first = error.__context__ if isinstance(error, ImportError) and error.__context__ else error
        reason = " ".join(describe(first).split())
        has_vocabulary = any(path.suffix in (".model", ".spm", ".tiktoken") for path in folder.iterdir())
        if isinstance(first, ImportError) or (has_vocabulary and "install" in reason) or not config.exists():
            return report.skip(_LOADING, reason[:200])
        message = f"The tokenizer in {folder} does not load ({reason[:200]})."
        return report.add("damaged-file", message, "a file is missing or truncated, or a newer release wrote it.")
    if (folder / "chat_template.jinja").exists() and not getattr(tokenizer, "chat_template", None):
        report.notes.append(
            f"transformers {transformers.__version__} ignores chat_template.jinja. To use it, copy its text "
            f"into {config.name}, as chat_template."
        )
    return tokenizer


def check(entry: Path, top: Path, tokenizer: Any, base: Path | None, report: Report) -> None:
    """Compares the tokenizer with the embedding in `entry`, which has passed the other checks.

    `tokenizer` is the one in `top`, which a named adapter lies below.
    """
    is_adapter = entry.name in ADAPTER_ENTRIES
    adapter = _settings(entry.with_name(ADAPTER_CONFIG)) if is_adapter else {}
    base = base or bases.named_by(adapter)
    config = _settings((base if is_adapter and base else entry.parent) / CONFIG)
    rows, owner = _rows_in(entry), entry.parent
    if is_adapter and base and not rows:
        rows, owner = _rows_of_base(base, config), base
    elif rows and not is_adapter:
        rows = max([rows, *_vocabulary_sizes(config)])  # a speech model's text may go into a table of another name
    home = next(filter(_has_tokenizer, (entry.parent, top) if is_adapter else (entry.parent,)), None)
    if home is None:
        is_lent = is_adapter and base and _has_tokenizer(base)
        if entry.parent == top and (rows or adapter.get("task_type")) and not is_lent:
            report.notes.append("There is no tokenizer. Take the one that training used, such as the base model's.")
        return
    if rows and home != top:
        tokenizer = load(home, report)
    if not rows or tokenizer is None:
        return
    trained, tokens = set(_trained_tokens(adapter)), tokenizer.get_vocab()
    beyond = {number: text for text, number in tokens.items() if number >= rows and number not in trained}
    if not beyond:
        return
    spare = [*_optional_token_ids(tokenizer), *(value for key, value in config.items() if _PLACEHOLDER.fullmatch(key))]
    sizes = f"The tokenizer in {home} has {max(tokens.values()) + 1:,} tokens, and the embedding in {owner} has"
    if in_use := [repr(text) for number, text in beyond.items() if number not in spare]:
        message = f"{sizes} {rows:,} rows, so the model fails on {some(in_use, 3)}."
        report.add("extra-tokens", message, _NOT_SAVED if owner != entry.parent else _NOT_RESIZED)
    else:
        spelt = some(map(repr, beyond.values()), 3)
        report.notes.append(f"{sizes} {rows:,} rows. That matters only to text that spells out {spelt}.")


def _has_tokenizer(folder: Path) -> bool:
    return any(FILES.fullmatch(path.name) for path in folder.iterdir())


def _optional_token_ids(tokenizer: Any) -> set[int]:
    """Returns the ids of the special tokens that are emitted only for text that spells them out."""
    emitted = {getattr(tokenizer, f"{role}_id", None) for role in _ROLES}
    with contextlib.suppress(Exception):  # some take only words with their boxes, or tables
        emitted.update(tokenizer.encode(""))
    template = str(getattr(tokenizer, "chat_template", None))
    added = getattr(tokenizer, "added_tokens_decoder", {})
    return {number for number, token in added.items() if token.special and token.content not in template} - emitted


def _settings(path: Path) -> dict[str, Any]:
    with contextlib.suppress(SaveError, OSError):
        return folders.read_json(path)
    return {}


def _rows_in(entry: Path) -> int:
    """Returns the number of rows of the largest token embedding, or 0 if there is none."""
    rows = [0]
    with contextlib.suppress(SaveError, OSError):
        for name, stored in folders.read_weights(entry).items():
            if len(shape := stored.spec.shape) == 2 and _EMBEDDING.search(name):
                rows.append(shape[0])
            elif len(shape) == 2 and _LORA_EMBEDDING.search(name):
                rows.append(shape[1])
    return max(rows)


def _rows_of_base(base: Path, config: Mapping[str, Any]) -> int:
    """Returns the base's vocabulary size. A base from the Hub may be here without its weights."""
    stored = [_rows_in(entry) for entry in folders.model_entries(base)[:1]]
    return 0 if stored == [0] else max([0, *stored, *_vocabulary_sizes(config)])


def _vocabulary_sizes(config: Mapping[str, Any]) -> Iterator[int]:
    """Yields the config's vocabulary sizes. A multimodal config's top one may be stale, and is skipped."""
    text = config.get("text_config")
    is_nested = isinstance(text, dict) and "vocab_size" in text
    for key, value in config.items():
        if isinstance(value, dict) and key.endswith(("config", "encoder", "decoder")):
            yield from _vocabulary_sizes(value)
        elif key.endswith("vocab_size") and isinstance(value, int) and not is_nested:
            yield value


def _trained_tokens(adapter: Mapping[str, Any]) -> Iterator[int]:
    """Yields the ids in `trainable_token_indices`, whose rows the adapter holds itself."""
    indices = adapter.get("trainable_token_indices") or adapter.get("token_indices")
    by_layer = indices.values() if isinstance(indices, dict) else [indices]
    for each in by_layer:
        if isinstance(each, list):
            yield from (index for index in each if isinstance(index, int))
