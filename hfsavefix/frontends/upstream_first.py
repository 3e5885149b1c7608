"""On unknown or already mended code, upstream saves first, and its files are kept if they are a complete model."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hfsavefix.errors import SaveError
from hfsavefix.frontends import routes, side_files
from hfsavefix.frontends.routes import Written
from hfsavefix.model import wrappers
from hfsavefix.model.live_model import LiveModel
from hfsavefix.options import Options
from hfsavefix.plan.layout import specs_of
from hfsavefix.ranks.ranks import Ranks
from hfsavefix.storage import staging, verify
from hfsavefix.storage.staging import Stage


def attempt(
    trainer: Any,
    source: LiveModel,
    stage: Stage | None,
    first_stage: Path,
    save: Callable[[str], object],
    ranks: Ranks,
) -> Written | None:
    """Collective. Ranks that do not write give upstream the first writer's path, so all agree on one folder."""
    with contextlib.suppress(Exception), side_files.calling_upstream():  # our own export reports a lasting cause
        save(str(stage.path if stage else first_stage))
    ranks.exchange()
    if stage is None:
        if not (first_stage / staging.OWNER).exists():  # on another disk than the writer's
            shutil.rmtree(first_stage, ignore_errors=True)
        return None
    with contextlib.suppress(SaveError):
        if _is_complete(trainer, source, stage):
            return routes.check_written(source, stage, Options())
    return None


def _is_complete(trainer: Any, source: LiveModel, stage: Stage) -> bool:
    if not (stage.path / "training_args.bin").exists():  # written last
        return False
    found = {
        str(name): stored.spec for name, stored in verify.written_by_upstream(stage.path, source.really_empty).items()
    }
    steps = routes.stock_layout(trainer, source, stage)
    if steps is not None:
        # A tensor larger than we expect means that upstream knows a way of sharding that we do not.
        return all(name in found and found[name].numel >= spec.numel for name, spec in specs_of(steps).items())
    if source.is_split and routes.has_adapter(source.hollow):
        return False  # nothing shows whether frozen embeddings were left out, and exporting an adapter is cheap
    return bool(found) and not any(part in wrappers.PATH_PARTS for name in found for part in name.split("."))
