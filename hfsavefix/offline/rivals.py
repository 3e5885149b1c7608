"""A folder with the weight files of more than one save. Their contents decide which is the model, or nothing does."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Iterable
from pathlib import Path

from hfsavefix.backends import whole
from hfsavefix.errors import SaveError
from hfsavefix.formats import folder as folders
from hfsavefix.offline import bases, likeness


class AmbiguousError(SaveError):
    """Only file times could tell which weights are wanted."""


def ambiguous(why: str, places: Iterable[Path]) -> AmbiguousError:
    commands = " or ".join(f"`hfsavefix recover {shlex.quote(str(place.absolute()))} DST`" for place in places)
    return AmbiguousError(f"{why}, and it is ambiguous which is the later save. Name the one you want: {commands}.")


def differing(entries: list[Path], thorough: bool) -> Path | None:
    """An entry that has other weights than the first, which is the one that loads."""
    for other in entries[1:]:
        with contextlib.suppress(SaveError):  # one that cannot be read is no rival
            if likeness.are_same(whole.read_checkpoint(entries[0]), whole.read_checkpoint(other), thorough) is False:
                return other
    return None


def is_base_of(adapter: Path, model: Path, base: Path | None) -> bool | None:
    """Whether the full weights beside an adapter are its base, and not a merged or later model. None if unknown."""
    with contextlib.suppress(SaveError, OSError):
        config = folders.read_json(adapter.with_name(folders.ADAPTER_CONFIG))
        if base is None and "peft_type" in config and not config.get("base_model_name_or_path"):
            return True  # it can have no other
        base = base or bases.named_by(config)
        for entry in folders.model_entries(base)[:1] if base else ():
            return likeness.are_same(whole.read_checkpoint(entry), whole.read_checkpoint(model), thorough=False)
    return None


def require_one_model(folder: Path, base: Path | None, thorough: bool) -> None:
    adapters, models = folders.present(folder, folders.ADAPTER_ENTRIES), folders.model_entries(folder)
    entries = adapters or models or folders.other_entries(folder)
    if other := differing(entries, thorough):
        raise ambiguous(f"{entries[0]} and {other.name} hold different weights", (entries[0], other))
    if adapters and models and not (verdict := is_base_of(adapters[0], models[0], base)):
        doubt = "is not its base" if verdict is False else "may be its base (--base FOLDER would show) or another save"
        raise ambiguous(f"{models[0]} lies beside an adapter and {doubt}", (adapters[0], models[0]))
