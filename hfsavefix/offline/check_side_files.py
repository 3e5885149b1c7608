"""Checks what a loader reads beside the weights: tokenizer, settings, remote code and the parts in subfolders."""

from __future__ import annotations

import contextlib
import re
import zipfile
from pathlib import Path
from typing import Any

from hfsavefix.errors import SaveError, UnknownFormatError, describe
from hfsavefix.formats import folder as folders
from hfsavefix.formats import foreign, limits
from hfsavefix.formats.side_names import TOKENIZER_CONFIG
from hfsavefix.offline import check_config, check_tokens, side_files
from hfsavefix.offline.report import Report
from hfsavefix.offline.side_files import MODULES, Files

PIPELINE = "model_index.json"  # diffusers' list of its parts
TRUNCATED = "a save or a copy was interrupted, or the disk was full."
EDITED = "it was edited by hand, or truncated."
_NOT_COPIED = "only some of the model's files were copied."
_TOKENIZER_JSON = re.compile(r"(tokenizer|tokenizer_config|vocab|added_tokens|special_tokens_map|chat_template)\.json")
_SETTINGS = re.compile(
    r"((generation_|adapter_|scheduler_|sentence_bert_|\w*processor_)?config|config_sentence_transformers)\.json"
)


def check(files: Files, report: Report) -> Any:
    """Checks the files. Returns the tokenizer, if there is one that could be loaded."""
    for path in files.values():
        _check_file(path, report)
    if any(problem.code == "too-large" for problem in report.problems):
        return None  # what follows would read the file
    for name, named_by in side_files.absent_code(files).items():
        report.add("missing-file", f"{named_by} needs {name}, which is not there.", _NOT_COPIED)
    _check_parts(files, report)
    if folders.CONFIG in files and folders.ADAPTER_CONFIG not in files:
        with contextlib.suppress(SaveError, OSError):  # reported above
            check_config.check(files[folders.CONFIG], report)
    if not report.ok:
        return None
    _load_generation_config(files, report)
    vocabularies = (path for name, path in files.items() if "/" not in name and check_tokens.FILES.fullmatch(name))
    found = files.get(TOKENIZER_CONFIG) or next(vocabularies, None)
    return check_tokens.load(found.parent, report) if found else None


def _check_file(path: Path, report: Report) -> None:
    is_settings = _SETTINGS.fullmatch(path.name) or path.name in (MODULES, PIPELINE)
    try:
        if not path.exists():
            if path.suffix in (*foreign.SUFFIXES, ".json", ".jinja", ".model", ".py", ".txt"):
                report.add(
                    "missing-file", f"{path} is a broken link.", "it was copied out of the Hub cache as a link."
                )
        elif path.name == MODULES:
            folders.parse_json(path)
        elif path.name in (folders.CONFIG, folders.ADAPTER_CONFIG):
            limits.require_counts(folders.read_json(path), path)
        elif is_settings or _TOKENIZER_JSON.fullmatch(path.name):
            folders.read_json(path)
        elif check_tokens.FILES.fullmatch(path.name) or path.suffix in (".jinja", ".py"):
            limits.require_small(path)
        elif path.suffix == ".safetensors" or folders.is_any_weight_file(path):
            with contextlib.suppress(UnknownFormatError):
                folders.read_weights(path)
        elif path.suffix in (".bin", ".pt", ".pth") and _is_truncated_archive(path):
            raise SaveError(f"{path} is truncated.")
    except SaveError as error:
        code, cause = ("bad-config", EDITED) if is_settings else ("damaged-file", TRUNCATED)
        report.add_error(error, code, cause)


def _is_truncated_archive(path: Path) -> bool:
    with open(path, "rb") as file:
        return b"PK\x03\x04".startswith(file.read(4)) and not zipfile.is_zipfile(file)


def _check_parts(files: Files, report: Report) -> None:
    """Checks the subfolders of a sentence-transformer or a diffusers pipeline, and those of named adapters."""
    needs_weights = {name.rpartition("/")[0]: name for name in files if name.endswith(f"/{folders.ADAPTER_CONFIG}")}
    needs_files: dict[str, str] = {}
    with contextlib.suppress(SaveError, OSError, LookupError, TypeError, AttributeError):
        modules = folders.parse_json(files[MODULES])
        for module in modules if isinstance(modules, list) else ():
            kind = module["type"].rpartition(".")[2]
            if module["path"] and kind != "Normalize":  # it has no files
                is_learnt = kind in ("Dense", "LayerNorm", "Transformer")
                (needs_weights if is_learnt else needs_files)[module["path"]] = MODULES
                config = f"{module['path']}/{folders.CONFIG}"
                if kind == "Dense" and config not in files and any(n.startswith(module["path"]) for n in files):
                    report.add("missing-file", f"{files[MODULES]} needs {config}, which is not there.", _NOT_COPIED)
    with contextlib.suppress(SaveError, OSError, LookupError):
        for part, kind in folders.read_json(files[PIPELINE]).items():
            if part.startswith("_"):  # not a part, but the pipeline's own class
                continue
            if isinstance(kind, list) and len(kind) == 2 and all(isinstance(word, str) for word in kind):
                (needs_weights if f"{part}/{folders.CONFIG}" in files else needs_files)[part] = PIPELINE
    for part, named_by in (needs_files | needs_weights).items():
        suffixes = {path.suffix for name, path in files.items() if name.startswith(f"{part}/")}
        if not suffixes or (part in needs_weights and suffixes.isdisjoint(foreign.SUFFIXES)):
            what = "weights" if suffixes else "files"
            report.add(
                "missing-file", f"{files[named_by]} needs the {what} of {part}, which are not there.", _NOT_COPIED
            )


def _load_generation_config(files: Files, report: Report) -> None:
    path = files.get("generation_config.json")
    if path is None or not report.has("loading the generation config", "transformers"):
        return
    import transformers

    from hfsavefix.offline.quiet import quiet

    try:
        with quiet():
            transformers.GenerationConfig.from_dict(folders.read_json(path))
    except (ImportError, OSError, RuntimeError) as error:
        report.skip("loading the generation config", describe(error))
    except Exception as error:
        report.add("bad-config", f"transformers rejects {path} ({describe(error)[:200]}). Correct the file.", EDITED)
