"""Reads and writes `hfsavefix.json`, the list of what a save wrote. See docs/file-formats.md.

It is only advisory, since other tools may rewrite the folder.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hfsavefix.errors import SaveError
from hfsavefix.formats import folder as folders
from hfsavefix.formats import safetensors
from hfsavefix.storage import disk

try:
    from zlib_ng.zlib_ng import crc32  # the same values, with the processor's own instructions
except ImportError:
    from zlib import crc32

MANIFEST = "hfsavefix.json"
FORMAT_VERSION = 1


class Digest:
    """A running CRC-32. It guards only against accidents, but SHA-256 would be slower than a fast disk."""

    def __init__(self, data: bytes = b"") -> None:
        self.value = crc32(data)

    def update(self, data: bytes | memoryview) -> None:
        self.value = crc32(data, self.value)

    def __str__(self) -> str:
        return f"{self.value:08x}"


def digest(path: Path) -> str:
    result = Digest()
    with open(path, "rb") as file:
        while block := file.read(2**20):
            result.update(block)
    return str(result)


def outline(path: Path) -> dict[str, int | str]:
    """Returns what can be compared without reading the data. It changes when another tool rewrites the file."""
    size = path.stat().st_size
    result: dict[str, int | str] = {"size": size}
    if path.suffix == ".safetensors":
        with open(path, "rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = file.read(min(length, size, safetensors.MAX_HEADER_BYTES))
        result["header_crc32"] = str(Digest(header))
    return result


def write(folder: Path, digests: Mapping[Path, str], step: int | None, base: Mapping | None = None) -> None:
    files = {path.relative_to(folder).as_posix(): {**outline(path), "crc32": crc32} for path, crc32 in digests.items()}
    content = {"format_version": FORMAT_VERSION, "step": step, "files": files, **({"base": base} if base else {})}
    disk.write_synced(folder / MANIFEST, folders.json_bytes(content))


def base_in(folder: Path) -> dict[str, Any] | None:
    """Returns what the save of an adapter has recorded about its base."""
    with contextlib.suppress(SaveError, OSError):
        base = folders.read_json(folder / MANIFEST).get("base")
        changes = base.get("changes") if isinstance(base, dict) else None
        return base if isinstance(changes, dict) and all(isinstance(each, dict) for each in changes.values()) else None
    return None


def update(folder: Path, moved: Mapping[Path, Path]) -> None:
    """Updates the entries of files that were renamed or rewritten. Files that are not listed are ignored."""
    content = folders.read_json(folder / MANIFEST)
    for old, new in moved.items():
        entry = content["files"].pop(old.relative_to(folder).as_posix(), None) if old.is_relative_to(folder) else None
        if entry:
            rewritten = {**outline(new), "crc32": digest(new)} if new == old else {}
            content["files"][new.relative_to(folder).as_posix()] = {**entry, **rewritten}
    disk.write_synced(folder / MANIFEST, folders.json_bytes(content))


def read(folder: Path) -> dict[Path, dict[str, int | str]]:
    """Returns the size and digest of each file that the manifest lists."""
    path = folder / MANIFEST
    content = folders.read_json(path)
    if content.get("format_version") != FORMAT_VERSION:
        raise SaveError(f"{path} has format_version {content.get('format_version')!r}; this release reads 1.")
    files = content.get("files")
    if not isinstance(files, dict) or not all(
        isinstance(entry, dict) and entry.keys() >= {"size", "crc32"} for entry in files.values()
    ):
        raise SaveError(f"{path} has no valid list of files.")
    return {folders.inside(folder, name, path): entry for name, entry in files.items()}
