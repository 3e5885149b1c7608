"""The files that go with the weights: config, generation config and tokenizer."""

from __future__ import annotations

import fnmatch
import os
from pathlib import Path

from hfsavefix.errors import SaveError, describe
from hfsavefix.formats.folder import ADAPTER_CONFIG, CONFIG, read_json

_MODEL = (CONFIG, "generation_config.json", "modeling_*.py", "configuration_*.py")
_TOKENIZER = (
    "tokenizer*",
    "tokenization_*.py",
    "vocab.*",
    "merges.txt",
    "*.model",
    "*.spm",
    "*.tiktoken",
    "added_tokens.json",
    "special_tokens_map.json",
    "normalizer.json",
    "chat_template.*",
    "*processor_config.json",
)


def _base_folder(base: str | os.PathLike) -> Path:
    if os.path.isdir(base):
        return Path(base)
    import huggingface_hub

    try:
        patterns = [ADAPTER_CONFIG, *_MODEL, *_TOKENIZER]  # never weights
        return Path(huggingface_hub.snapshot_download(os.fspath(base), allow_patterns=patterns))
    except Exception as error:
        reason = describe(error).strip().splitlines()[0]
        raise SaveError(f"--base {base} is neither a folder nor a model that the Hub serves ({reason}).") from error


def required(homes: list[Path], base: str | os.PathLike | None, is_adapter: bool) -> dict[str, Path]:
    """As `collect`, but with `base` as the last resort, and with a config that can be read."""
    config = ADAPTER_CONFIG if is_adapter else CONFIG
    files = collect(homes, is_adapter)
    if base and not {config, "tokenizer_config.json"} <= files.keys():
        files = collect([*homes, _base_folder(base)], is_adapter)
    if config not in files:
        remedy = "a folder that holds it" if is_adapter else "the model you fine-tuned"
        raise SaveError(f"{homes[0]} has no {config}. Pass --base with {remedy}.")
    read_json(files[config])
    return files


def collect(homes: list[Path], is_adapter: bool) -> dict[str, Path]:
    """Each set comes whole from the first folder that has it: half of one tokenizer does not fit another."""
    files: dict[str, Path] = {}
    for patterns in ((ADAPTER_CONFIG,) if is_adapter else _MODEL, _TOKENIZER):
        for home in homes:
            found = [p for p in home.iterdir() if p.is_file() and any(fnmatch.fnmatch(p.name, x) for x in patterns)]
            if found and (patterns is _TOKENIZER or (home / patterns[0]).is_file()):
                files.update({path.name: path for path in found})
                break
    return files
