"""`hfsavefix.json`: what a save wrote. Advisory, since other tools may rewrite the folder. See docs/manifest.md."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hfsavefix.errors import SaveError
from hfsavefix.export import disk
from hfsavefix.formats import folder as folders

MANIFEST = "hfsavefix.json"
FORMAT_VERSION = 1


def digest(path: Path) -> str:
    sha256 = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(2**20):
            sha256.update(block)
    return sha256.hexdigest()


def write(folder: Path, digests: Mapping[Path, str], step: int | None) -> None:
    files = {
        path.relative_to(folder).as_posix(): {"size": path.stat().st_size, "sha256": sha256}
        for path, sha256 in digests.items()
    }
    content = {"format_version": FORMAT_VERSION, "step": step, "files": files}
    disk.write_synced(folder / MANIFEST, folders.json_bytes(content))


def read(folder: Path) -> dict[Path, dict[str, Any]]:
    """The size and digest of each file that the manifest lists."""
    path = folder / MANIFEST
    content = folders.read_json(path)
    if content.get("format_version") != FORMAT_VERSION:
        raise SaveError(f"{path} has format_version {content.get('format_version')!r}; this release reads 1.")
    files = content.get("files")
    if not isinstance(files, dict) or not all(
        isinstance(entry, dict) and entry.keys() >= {"size", "sha256"} for entry in files.values()
    ):
        raise SaveError(f"{path} has no valid list of files.")
    return {folders.inside(folder, name, path): entry for name, entry in files.items()}
