"""Lists the files beside the weights, except other weights and training state. `copying` picks the needed ones."""

from __future__ import annotations

import contextlib
import fnmatch
import os
import re
from collections.abc import Iterable
from pathlib import Path

from hfsavefix.errors import SaveError
from hfsavefix.formats import checkpoints, foreign, side_names
from hfsavefix.formats import folder as folders
from hfsavefix.formats.folder import ADAPTER_CONFIG, CONFIG
from hfsavefix.offline import needed
from hfsavefix.storage import aside, manifest, staging

Files = dict[str, Path]  # by path inside the model's folder
MAX_FILES = 10_000
ARGUMENTS = "training_args.bin"
MODULES = "modules.json"  # sentence-transformers' list of its parts
_TRAINING_FILES = (
    *(".*", "__pycache__", "runs", "wandb", "mlruns", "events.out.*", "zero_to_fp32.py", ARGUMENTS),
    *(
        "checkpoint-*",
        "checkpoint_[0-9]*",
        checkpoints.RECORD,
        checkpoints.PREVIOUS,
        "tmp-checkpoint-*",
        "_rescue-*",
        "global_step*",
        "*.distcp",
        "*_states.pt",
        "rank*-of-*",
    ),
    *("optimizer*.bin", "scheduler*.bin", "sampler*.bin", "random_states_*.pkl", "custom_checkpoint_*.pkl"),
    *(f"{staging.PREFIX}*", staging.LOCK, f"{aside.NAME}*", manifest.MANIFEST),
)
_MARKS_OF_A_SAVE = (
    ARGUMENTS,
    checkpoints.STATE,
    manifest.MANIFEST,
    "global_step*",
    "pytorch_model_fsdp*",
    "checkpoint-*",
)
_OTHER_FORMATS = ("tf_model*", "flax_model*", "rust_model.ot", "*.gguf")
_TOKENIZER = (*side_names.TOKENIZER, "*.model")


class TooManyFilesError(SaveError):
    pass


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _is_weights(path: Path) -> bool:
    return folders.is_any_weight_file(path) or _matches(path.name, _OTHER_FORMATS)


def is_training_file(path: Path) -> bool:
    return checkpoints.is_training_state(path.name) or _matches(path.name, _TRAINING_FILES)


def listing(folder: Path) -> Files:
    """Lists the folder's files without its weights. Subfolders keep theirs, unless they are another Trainer save."""
    files, own_weights, seen = {}, folders.model_entries(folder), {folder.resolve()}
    for entry in filter(folders.is_index, own_weights[:1]):
        with contextlib.suppress(SaveError):
            own_weights += folders.weight_map(entry).values()
    pending = [folder]
    while pending:
        for path in sorted(pending.pop().iterdir()):
            if (path.parent == folder and _is_weights(path)) or path in own_weights or is_training_file(path):
                continue
            name = path.relative_to(folder).as_posix()
            if not path.is_dir() or (path.is_symlink() and not needed.is_read_by_a_loader(folder, name)):
                files[name] = path
            elif path.resolve() not in seen and is_part(path):
                seen.add(path.resolve())
                pending.append(path)
        if len(files) + len(seen) > MAX_FILES:
            raise TooManyFilesError(f"{folder} has over {MAX_FILES:,} files. Move out those that are not the model's.")
    return files


def is_part(folder: Path) -> bool:
    """Returns whether a subfolder belongs to the model around it, and is neither a checkpoint nor another save."""
    is_candidate = os.access(folder, os.R_OK) and not is_training_file(folder)
    return is_candidate and not any(any(folder.glob(mark)) for mark in _MARKS_OF_A_SAVE)


def other_saves_among(names: Iterable[str]) -> set[str]:
    """Returns the subfolders that are no part of the model, given only the paths of the files below its folder."""
    paths = (each for name in names for each in (Path(name), *Path(name).parents))
    return {path.parent.as_posix() for path in paths if len(path.parts) > 1 and _matches(path.name, _MARKS_OF_A_SAVE)}


def completed(files: Files, lenders: Iterable[Path], config: str) -> Files:
    """Adds a missing config, tokenizer or remote code to `files`, from the first folder that has it.

    Each comes whole, since half of one tokenizer does not fit another. No weights are borrowed.
    """
    files = dict(files)
    for lender in lenders:
        paths = (path for path in (*lender.iterdir(), *lender.glob("additional_chat_templates/*")) if path.is_file())
        spare = {
            path.relative_to(lender).as_posix(): path
            for path in paths
            if not (path.suffix in foreign.SUFFIXES or _is_weights(path) or is_training_file(path))
        }
        tokenizer = {name: path for name, path in spare.items() if _matches(name, _TOKENIZER)}
        borrowed = _of_the_processor(spare, files)
        if not any(_matches(name, _TOKENIZER) for name in files):
            borrowed |= tokenizer
        if config not in files and config in spare:
            rest = spare.keys() - tokenizer.keys() - {MODULES, "README.md", CONFIG, ADAPTER_CONFIG}
            borrowed |= {name: spare[name] for name in (config, *rest)}
        if absent_code(borrowed | files):
            borrowed |= {name: path for name, path in spare.items() if path.suffix == ".py"}
        files = borrowed | files
    return files


def _of_the_processor(spare: Files, own: Files) -> Files:
    """Returns the spare files of a processor, unless the model's own file holds its parts, as in transformers 5."""
    with contextlib.suppress(KeyError, SaveError, OSError):
        if any(isinstance(part, dict) for part in folders.read_json(own["processor_config.json"]).values()):
            return {}
    has_template = any(name.startswith("chat_template.") for name in own)
    patterns = side_names.PROCESSOR if has_template else (*side_names.PROCESSOR, "chat_template.json")
    return {name: path for name, path in spare.items() if _matches(name, patterns)}


def _code_named_by(files: Files) -> dict[str, str]:
    """Returns the Python files that the configs' `auto_map` expect beside them, each with the config that names it."""
    named = {}
    for name in filter(lambda name: name.endswith("config.json"), files):
        with contextlib.suppress(SaveError, OSError):
            for reference in needed.strings(folders.read_json(files[name]).get("auto_map")):
                if "--" not in reference:  # that names another repository
                    named[(Path(name).parent / f"{reference.rpartition('.')[0]}.py").as_posix()] = name
    return named


def absent_code(files: Files) -> dict[str, Path]:
    """Returns the missing Python files that are named or imported, each with the file that needs it."""
    pending, seen, absent = list(_code_named_by(files).items()), set(), {}
    while pending:
        name, named_by = pending.pop()
        if name not in files:
            absent[name] = files[named_by]
        elif name not in seen and files[name].is_file():
            seen.add(name)
            imported = re.findall(rb"^\s*from\s+\.(\w+)\s+import", folders.read_bytes(files[name]), re.MULTILINE)
            pending += [(str(Path(name).with_name(f"{module.decode()}.py")), name) for module in imported]
    return absent
