"""`hfsavefix.json`: what a save wrote. Advisory, since other tools may rewrite the folder. See docs/manifest.md."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hfsavefix.errors import SaveError
from hfsavefix.export import disk
from hfsavefix.formats import folder as folders
from hfsavefix.formats import safetensors

MANIFEST = "hfsavefix.json"
FORMAT_VERSION = 1


def digest(path: Path) -> str:
    sha256 = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(2**20):
            sha256.update(block)
    return sha256.hexdigest()


def outline(path: Path) -> dict[str, Any]:
    """What can be compared without reading the data. It changes when another tool writes the file its own way."""
    result: dict[str, Any] = {"size": path.stat().st_size}
    if path.suffix == ".safetensors":
        with open(path, "rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = file.read(min(length, result["size"], safetensors.MAX_HEADER_BYTES))
        result["header_sha256"] = hashlib.sha256(header).hexdigest()
    return result


def write(folder: Path, digests: Mapping[Path, str], step: int | None) -> None:
    files = {
        path.relative_to(folder).as_posix(): {**outline(path), "sha256": sha256} for path, sha256 in digests.items()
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
