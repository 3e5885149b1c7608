"""Rotation stays upstream's. This edits the list from which it deletes, so that a run keeps a good checkpoint."""

from __future__ import annotations

from pathlib import Path

from hfsavefix.checkpoints import checkpoint, choosing


def offered(ordered: list[str], written: Path) -> list[str]:
    """Returns the list from which upstream may delete, the first to go first. `written` has just been finished."""
    held = {name: checkpoint.read(Path(name)) for name in ordered}
    own = checkpoint.read(written)
    spared = set()
    if not own.is_finite:
        finite = (each for each in choosing.last_first(held.values())[0] if each.is_finished and each.is_finite)
        spared = {next((each.path for each in finite), None)}
    rest = sorted((name for name in ordered if held[name].path not in spared), key=lambda name: held[name].is_finished)
    # Upstream spares the last, which may be an earlier run's, with a higher step.
    return [name for name in rest if name == rest[-1] or Path(name).resolve() != written.resolve()]
