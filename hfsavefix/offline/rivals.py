"""Compares the weights of several saves in one folder. Unless they agree or the manifest decides, the user must."""

from __future__ import annotations

import contextlib
import importlib.util
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from hfsavefix.backends import whole
from hfsavefix.errors import SaveError
from hfsavefix.formats import folder as folders
from hfsavefix.model import names
from hfsavefix.model.tensors import Weight
from hfsavefix.offline import bases, records

Weights = Mapping[str, Weight]


def ask_to_choose(why: str, *places: Path) -> str:
    commands = " or ".join(f"`hfsavefix recover {shlex.quote(str(place.absolute()))} DST`" for place in places)
    return f"{why}, so it is ambiguous which is the later save. Name one: {commands}."


def are_equal(first: Weights, second: Weights) -> bool | None:
    """Compares all values, up to the first that differs. Returns None without torch, or if the names do not match.

    One side may have more tensors, since formats differ in whether they store a tied tensor twice.
    """
    if importlib.util.find_spec("torch") is None:
        return None
    first, second = _with_clean_names(first), _with_clean_names(second)
    shared = [name for name in first if name in second]
    if not all(is_equal(first[name], second[name]) for name in shared):
        return False
    return True if shared and len(shared) == min(len(first), len(second)) else None


def _with_clean_names(tensors: Weights) -> Weights:
    return {names.without_adapter(name, "default"): w for name, w in names.without_wrappers(tensors).items()}


def is_equal(first: Weight, second: Weight) -> bool:
    """Compares the bytes, so that NaN equals itself. Allows a cast, and rows that were added for new tokens."""
    import torch

    if first.cut == second.cut:
        return True
    if first.spec.shape[1:] != second.spec.shape[1:]:
        return False
    a, b = torch.atleast_1d(first.read(), second.read())
    a, b = a[: len(b)].flatten(), b[: len(a)].flatten()
    return any(torch.equal(x.to(y.dtype).view(torch.uint8), y.view(torch.uint8)) for x, y in ((a, b), (b, a)))


def among(entries: list[Path]) -> Iterator[tuple[Path, bool | None]]:
    """Yields each entry that may be a later save than the first, which loads, with the result of `are_equal`."""
    for other in entries[1:]:
        # A save of ours leaves the other format alone. Shards of its own format must have been written since.
        if folders.format_of(other) != folders.format_of(entries[0]) and records.is_as_saved(entries[0]):
            continue
        try:
            verdict = are_equal(whole.read_checkpoint(entries[0]), whole.read_checkpoint(other))
        except SaveError:  # one that cannot be read is no rival
            continue
        if not verdict:
            yield other, verdict


def is_base_of(adapter: Path, model: Path, base: Path | None) -> bool | None:
    """Returns whether the full weights beside an adapter are its base, and not a later model. None if unknown."""
    with contextlib.suppress(SaveError, OSError):
        config = folders.read_json(adapter.with_name(folders.ADAPTER_CONFIG))
        if base is None and "peft_type" in config and not config.get("base_model_name_or_path"):
            return True  # it can have no other
        base = base or bases.named_by(config)
        if base and (entries := folders.model_entries(base)):
            first = entries[0]
            return first.samefile(model) or are_equal(whole.read_checkpoint(first), whole.read_checkpoint(model))
    return None


def require_one_model(folder: Path, base: Path | None) -> None:
    adapters, models = folders.present(folder, folders.ADAPTER_ENTRIES), folders.model_entries(folder)
    entries = adapters or models or folders.other_entries(folder)
    for other, _ in among(entries):
        raise SaveError(ask_to_choose(f"{entries[0]} and {other.name} may hold different weights", entries[0], other))
    if not (adapters and models):
        return
    verdict = is_base_of(adapters[0], models[0], base)
    if verdict is False or (verdict is None and not records.is_as_saved(adapters[0])):
        doubt = "is not its base" if verdict is False else "may be its base (--base FOLDER would show) or another save"
        raise SaveError(ask_to_choose(f"{models[0]} lies beside an adapter and {doubt}", adapters[0], models[0]))
