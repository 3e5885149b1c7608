"""Checks an adapter's tensors against its config, and against its base where that is known."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path

from hfsavefix.errors import SaveError, some
from hfsavefix.formats import folder as folders
from hfsavefix.formats.folder import CONFIG
from hfsavefix.formats.limits import TooLargeError
from hfsavefix.formats.tensors import Spec
from hfsavefix.offline import bases
from hfsavefix.offline.report import Report

_OTHER_CONFIG = "the config or the base is another adapter's, or the config was edited by hand."
_OTHER_HALF = {"A": "B", "B": "A"}
_ON_BASE = "the comparison of the adapter with its base"


def check(config: Path, specs: Mapping[str, Spec], base: Path | None, report: Report) -> None:
    """Runs `check_tensors`, and adds a note if the tokenizer has outgrown the base."""
    check_tensors(config, specs, base, report)
    if base := base or bases.named_by(folders.read_json(config)):
        _note_added_tokens(config.with_name("tokenizer.json"), specs, base, report)


def check_tensors(config: Path, specs: Mapping[str, Spec], base: Path | None, report: Report) -> None:
    values = folders.read_json(config)
    if not isinstance(values.get("peft_type"), str):
        return report.add("bad-config", f"{config} names no peft_type. Correct the file.", _OTHER_CONFIG)
    halves = {re.sub(r"(\.lora_(?:embedding_)?)([AB])(?=\.weight$|$)", _other_half, name) for name in specs}
    if absent := halves - specs.keys():
        message = f"The adapter in {config.parent} has one half of a LoRA pair, and is missing {some(absent, 2)}."
        return report.add("missing-tensors", message, "the tensors were filtered by name before they were saved.")
    if report.has("trying the adapter with PEFT", "torch", "transformers", "peft"):
        _try_with_peft(config, specs, base or bases.named_by(values), report)


def _note_added_tokens(tokenizer: Path, specs: Mapping[str, Spec], base: Path, report: Report) -> None:
    """Notes added tokens without embeddings. Backends leave frozen ones out, but the tokens may be unused."""
    with contextlib.suppress(SaveError, OSError, LookupError, TypeError, ValueError):
        last = max(token["id"] for token in folders.read_json(tokenizer)["added_tokens"])
        has_embeddings = any(spec.shape[0] > last for spec in specs.values() if spec.shape)
        if last >= folders.read_json(base / CONFIG)["vocab_size"] and not has_embeddings:
            report.notes.append(
                f"{tokenizer} has tokens that are not in the base, and the adapter has no embeddings for them. If "
                "the embeddings were resized for training, keep them from that run."
            )


def _other_half(match: re.Match[str]) -> str:
    return match[1] + _OTHER_HALF[match[2]]


def _try_with_peft(config: Path, specs: Mapping[str, Spec], base: Path | None, report: Report) -> None:
    from hfsavefix.offline import adapters
    from hfsavefix.offline.quiet import quiet
    from hfsavefix.saving.plan.architecture import BadConfigError, NotBuiltError

    fit, where = None, f"The adapter in {config.parent}"
    try:
        with quiet():
            try:
                if base is None or not (base / CONFIG).is_file():
                    raise NotBuiltError("the base's config.json was not found. Pass --base")
                fit, where = adapters.fit_on_base(config, specs, base / CONFIG), f"{where}, on the base in {base},"
            except NotBuiltError as reason:
                report.skip(_ON_BASE, reason)
                fit = adapters.fit_alone(config, specs)
    except NotBuiltError as reason:
        return report.skip("trying the adapter with PEFT", reason)
    except TooLargeError as error:
        return report.add_error(error, "bad-config", _OTHER_CONFIG)
    except BadConfigError as error:
        return report.add("bad-config", str(error), "it was edited by hand, or written by a newer PEFT.")
    if fit.wrong_shape:
        report.add("wrong-shape", f"{where} does not fit its config: {fit.wrong_shape}", _OTHER_CONFIG)
    if fit.missing:
        report.add(
            "missing-tensors", f"{where} is missing {len(fit.missing)} tensors: {some(fit.missing, 2)}.", _OTHER_CONFIG
        )
    if fit.unused:
        message = f"{where} has {len(fit.unused)} tensors that PEFT would not load: {some(fit.unused, 2)}."
        report.add("extra-tensors", message, _OTHER_CONFIG)
