"""Copies the side files that a model needs, and lets nobody read a copy who could not read the original."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from pathlib import Path

from hfsavefix.errors import SaveError, some
from hfsavefix.log import logger
from hfsavefix.offline import needed
from hfsavefix.storage import disk


def copy(files: Mapping[str, Path], target: Path) -> None:
    """Copies the needed `files`, which are keyed by their path in the model's folder. Warns of the others."""
    inside = {name: path for name, path in files.items() if not _leads_out(name, path)}
    wanted = needed.among(files)
    if links := [files[name] for name in wanted - inside.keys() if not needed.is_only_for_readers(name)]:
        raise SaveError(
            f"the model needs {some(links)}, but a link there leads out of its folder, and is not followed. Put a "
            "copy in the link's place, as `cp -rL` does"
        )
    copied = {name for name in needed.among(inside) if inside[name].is_file()}  # not a socket or a broken link
    for name in sorted(copied):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(files[name], target / name)
        subfolders = list(files[name].parents)[: name.count("/")]
        disk.restrict(target / name, [files[name], *subfolders])
    if left := {_summary(name, copied) for name in files.keys() - copied}:
        logger.warning(f"not copied, since no loader is known to need them: {some(left, 40)}")


def _leads_out(name: str, path: Path) -> bool:
    """Returns whether a link leads out of the model's folder. The Hub cache's links to its blobs do not count."""
    root, real = path.parents[name.count("/")].resolve(), path.resolve()
    is_cached = path.parent.resolve().is_relative_to(root) and "blobs" in real.parent.parts[-2:]
    return path.exists() and not (real.is_relative_to(root) or is_cached)


def _summary(name: str, copied: set[str]) -> str:
    """Returns the file's name, or its subfolder's if nothing of that was copied."""
    top, slash, _ = name.partition("/")
    return name if any(other.startswith(f"{top}/") for other in copied) else top + slash
