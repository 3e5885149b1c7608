"""Lists what `recover` copies: only what loaders, remote code and the model card need, as people publish it."""

from __future__ import annotations

import contextlib
import fnmatch
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from hfsavefix.errors import SaveError
from hfsavefix.formats import folder as folders
from hfsavefix.formats import side_names
from hfsavefix.formats.folder import ADAPTER_CONFIG, CONFIG

_MODULES, _PIPELINE, _CARD = "modules.json", "model_index.json", "README.md"
_SETTINGS = (
    *(CONFIG, ADAPTER_CONFIG, "*generation_config.json", "quant*_config.json", "hf_quant_config.json", "params.json"),
    *(_MODULES, "config_sentence_transformers.json", "sentence_*_config.json", "router_config.json"),
    *(_PIPELINE, "scheduler_config.json", "open_clip_config.json", "alphabet.json", "speaker_embeddings_path.json"),
)
# Trained tensors that some architectures keep beside the main weights.
_HEADS = (
    *("*.safetensors", "*projector.bin", "non_lora_trainables.bin", "*_head.bin", "*_head.pt", "*_linear.pt"),
    *("xlora_classifier.*", "spk_dict.pt"),
)
_CODE = tuple(
    f"{kind}_*.py" for kind in ("modeling", "configuration", "tokenization", "*processing", "feature_extraction")
)
_FOR_LOADERS = (*_SETTINGS, *side_names.TOKENIZER, *side_names.PROCESSOR, "*.model", *_HEADS, *_CODE)
_FOR_READERS = ("readme.md", "licen[cs]e*", "notice*", "copying*", "use_policy*", "citation.*")
_PICTURES = (".gif", ".jpeg", ".jpg", ".png", ".svg", ".webp")
# Subfolders that transformers reads by their name: wholly, or as it reads the top.
_WHOLE_FOLDERS = ("additional_chat_templates", "custom_generate", "language_model", "speaker_embeddings")
_PROCESSOR_FOLDERS = ("*tokenizer", "tokenizer_[0-9]", "*processor", "*feature_extractor")


def among(files: Mapping[str, Path]) -> set[str]:
    """Returns the names of the files that the model needs. `files` are keyed by their path inside its folder."""
    parts = [*_WHOLE_FOLDERS, *_declared_parts(files)]
    found = {name for name in files if _is_in(name, parts) or _has_a_usual_name(name, files)}
    pending = sorted(found)
    while pending:
        name = pending.pop()
        more = {other for other in _named_by(name, files) if other in files and other not in found}
        found |= more
        pending += more
    return found


def is_only_for_readers(name: str) -> bool:
    return _matches(posixpath.basename(name).lower(), _FOR_READERS) or name.lower().endswith(_PICTURES)


def is_read_by_a_loader(folder: Path, subfolder: str) -> bool:
    lists = {name: folder / name for name in (_MODULES, _PIPELINE)}
    is_adapter = (folder / subfolder / ADAPTER_CONFIG).exists()
    is_part = _is_in(f"{subfolder}/", [*_WHOLE_FOLDERS, *_declared_parts(lists)])
    return is_adapter or is_part or _matches(subfolder, _PROCESSOR_FOLDERS)


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _is_in(name: str, subfolders: Iterable[str]) -> bool:
    return any(name.startswith(f"{subfolder}/") for subfolder in subfolders)


def _has_a_usual_name(name: str, files: Mapping[str, Path]) -> bool:
    level, _, leaf = name.rpartition("/")
    if not level:
        return _matches(leaf, _FOR_LOADERS) or _matches(leaf.lower(), _FOR_READERS)
    is_read = f"{level}/{ADAPTER_CONFIG}" in files or _matches(level.partition("/")[0], _PROCESSOR_FOLDERS)
    return is_read and (_matches(leaf, _FOR_LOADERS) or folders.is_any_weight_file(Path(leaf)))


def _json(name: str, files: Mapping[str, Path]) -> Any:
    with contextlib.suppress(KeyError, SaveError, OSError):  # `check` reports what cannot be read
        return folders.parse_json(files[name])
    return None


def _declared_parts(files: Mapping[str, Path]) -> list[str]:
    """Returns the subfolders that sentence-transformers' and diffusers' lists name."""
    modules, pipeline = _json(_MODULES, files), _json(_PIPELINE, files)
    parts = []
    if isinstance(modules, list):
        parts += [module.get("path") for module in modules if isinstance(module, dict)]
    if isinstance(pipeline, dict):
        parts += [part for part, kind in pipeline.items() if isinstance(kind, list)]
    return [posixpath.normpath(part) for part in parts if isinstance(part, str)]


def _named_by(name: str, files: Mapping[str, Path]) -> Iterator[str]:
    """Returns the paths that a file may refer to. Nothing is run."""
    level, leaf = posixpath.split(name)
    if leaf.endswith("config.json") or leaf in (_MODULES, _PIPELINE):
        references = [f"{module}.py" for module in _modules_in(_json(name, files))]
    elif leaf.endswith(".py") and files[name].is_file():
        references = _used_by_code(files[name].read_text(errors="replace"))
    elif leaf == _CARD and files[name].is_file():
        links = re.findall(r"""(?:\]\(|src=["'])([^)"'\s]+)""", files[name].read_text(errors="replace"))
        references = [link for link in links if link.lower().endswith(_PICTURES)]
    else:
        references = []
    return (posixpath.normpath(posixpath.join(level, reference)) for reference in references)


def _modules_in(config: Any) -> list[str]:
    """Returns the Python modules that a config names for `trust_remote_code`."""
    if isinstance(config, list):  # sentence-transformers' modules
        classes = strings([module.get("type") for module in config if isinstance(module, dict)])
    elif isinstance(config, dict):
        classes = strings([config.get("auto_map"), config.get("custom_pipelines")])
        if isinstance(own_pipeline := config.get("_class_name"), list):  # diffusers' [module, class]
            classes.append(".".join(strings(own_pipeline)))
    else:
        classes = []
    return [name.rpartition("--")[2].rpartition(".")[0].replace(".", "/") for name in classes]


def strings(value: object) -> list[str]:
    if isinstance(value, (dict, list)):
        return [text for each in (value.values() if isinstance(value, dict) else value) for text in strings(each)]
    return [value] if isinstance(value, str) else []


def _used_by_code(code: str) -> list[str]:
    """Returns the code's relative imports, and the files that it names, such as a vocabulary or a font."""
    used = re.findall(r"""["']([\w./-]+\.\w+)["']""", code)
    for dots, module, names in re.findall(r"^\s*from\s+(\.+)([\w.]*)\s+import\s+(\([^)]*|.*)", code, re.MULTILINE):
        place = posixpath.join("../" * (len(dots) - 1), *module.split("."))
        used.append(f"{place}.py")
        used += [posixpath.join(place, f"{name}.py") for name in ("__init__", *re.findall(r"\w+", names))]
    return used
