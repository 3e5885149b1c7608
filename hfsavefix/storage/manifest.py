"""`hfsavefix.json`: what a save wrote. Other tools may have changed the folder since. See docs/file-formats.md."""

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
    """CRC-32. It guards against accidents only, but SHA-256 is slower than a fast disk and would set the pace."""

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
    """What can be compared without reading the data. It changes when another tool writes the file its own way."""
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
    """What the save of an adapter has recorded about its base."""
    with contextlib.suppress(SaveError, OSError):
        base = folders.read_json(folder / MANIFEST).get("base")
        changes = base.get("changes") if isinstance(base, dict) else None
        return base if isinstance(changes, dict) and all(isinstance(each, dict) for each in changes.values()) else None
    return None


def update(folder: Path, moved: Mapping[Path, Path]) -> None:
    """Follow files that were renamed, or rewritten under the same name. Files that it does not list are ignored."""
    content = folders.read_json(folder / MANIFEST)
    for old, new in moved.items():
        entry = content["files"].pop(old.relative_to(folder).as_posix(), None) if old.is_relative_to(folder) else None
        if entry:
            rewritten = {**outline(new), "crc32": digest(new)} if new == old else {}
            content["files"][new.relative_to(folder).as_posix()] = {**entry, **rewritten}
    disk.write_synced(folder / MANIFEST, folders.json_bytes(content))


def read(folder: Path) -> dict[Path, dict[str, int | str]]:
    """The size and digest of each file that the manifest lists."""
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
