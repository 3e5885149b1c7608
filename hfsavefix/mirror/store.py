"""The place that fsspec opens, by relative names. Its errors never show a credential."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from hfsavefix.checkpoints import record as records
from hfsavefix.errors import SaveError, describe
from hfsavefix.storage import disk

T = TypeVar("T")
_PART_BYTES, _MOST_PARTS = 16 * 2**20, 10_000  # s3fs would hold ten parts of 50 MiB
_IN_A_URL = re.compile(r"(?<=://)[^/]*(?=@)|(?<=\?).+")
_SECRET_NAME = re.compile(r"KEY|SECRET|TOKEN|PASSWORD|CREDENTIAL|CONNECTION_STRING", re.IGNORECASE)


class StoreError(SaveError):
    """The store has failed, and may work again."""


class Store:
    def __init__(self, url: str) -> None:
        self._url = url
        self._fs, self._root = self._call(self._open)
        self.folder = Path(self._root) if "file" in self._fs.protocol else None  # if it is a plain one

    def __str__(self) -> str:
        return _IN_A_URL.sub("***", self._url)

    def _open(self) -> tuple[Any, str]:
        import fsspec

        more = {"max_concurrency": 4} if self._url.startswith(("s3://", "s3a://")) else {}
        fs, root = fsspec.core.url_to_fs(self._url, use_listings_cache=False, **more)
        return fs, root.rstrip("/")

    def _call(self, function: Callable[..., T], *arguments: object, **settings: object) -> T:
        try:
            return function(*arguments, **settings)
        except Exception as error:
            cause = describe(error)
        # Out here, the driver's own error does not hang on ours.
        hidden = [part for found in _IN_A_URL.findall(self._url) for part in (found, unquote(found.partition(":")[2]))]
        hidden += [value for name, value in os.environ.items() if _SECRET_NAME.search(name) and len(value) > 5]
        for secret in sorted(filter(None, hidden), key=len, reverse=True):
            cause = cause.replace(secret, "***")
        raise StoreError(re.sub(r"(://\S*?\?)\S+", r"\1***", cause))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

    def sizes(self, folder: str = "") -> dict[str, int]:
        """Of every file under it, by its name from there."""
        top = self._path(folder) + "/"
        found = self._call(self._fs.find, self._path(folder), detail=True)
        return {
            path[len(top) :]: info["size"] for path, info in found.items() if path.startswith(top) and path[-1] != "/"
        }

    def read(self, name: str) -> dict[str, Any]:
        """Empty if it is absent or torn."""

        def parsed() -> object:
            with contextlib.suppress(FileNotFoundError, json.JSONDecodeError, UnicodeDecodeError):
                return json.loads(self._fs.cat_file(self._path(name)))
            return None

        content = self._call(parsed)
        return content if isinstance(content, dict) else {}

    def write(self, name: str, content: dict[str, Any]) -> None:
        self._create(name, lambda target: self._fs.pipe_file(target, json.dumps(content, indent=2).encode()))

    def put(self, file: Path, name: str) -> None:
        """`put_file`, since a file from `open()` is published even after an error."""
        part = max(_PART_BYTES, -(-file.stat().st_size // _MOST_PARTS))
        more = {"chunksize": part} if "s3" in self._fs.protocol else {}
        self._create(name, lambda target: self._fs.put_file(str(file), target, **more))

    def copy(self, source: str, name: str) -> None:
        self._create(name, lambda target: self._fs.cp_file(self._path(source), target))

    def _create(self, name: str, write: Callable[[str], object]) -> None:
        if self.folder:
            return self._call(in_one_step, self.folder / name, lambda temporary: write(str(temporary)))
        if not self._fs.async_impl:  # those are object stores, where this would make a bucket
            self._call(self._fs.makedirs, self._path(name).rpartition("/")[0], exist_ok=True)
        self._call(write, self._path(name))
        return None

    def get(self, name: str, file: Path, size: int) -> None:
        def download(temporary: Path) -> None:
            self._fs.get_file(self._path(name), str(temporary))
            if temporary.stat().st_size != size:
                raise SaveError(f"{name} has changed while it was fetched. Is another run using this mirror?")

        self._call(in_one_step, file, download)

    def remove(self, name: str) -> None:
        def remove_if_there() -> None:
            with contextlib.suppress(FileNotFoundError):
                self._fs.rm_file(self._path(name))
            for parent in list(Path(name).parents)[:-1] if self.folder else ():
                with contextlib.suppress(OSError):  # it holds more
                    os.rmdir(self._path(str(parent)))

        self._call(remove_if_there)

    def require_writable(self) -> None:
        probe = f"_probe-hfsavefix-{records.new_id()}"
        self.write(probe, {})
        self.remove(probe)


def partial_name(name: str | Path) -> str:
    """Of a file in a folder, until it is complete. A killed upload leaves that."""
    return str(Path(name).with_name(f"_{Path(name).name}.part"))


def in_one_step(file: Path, write: Callable[[Path], object]) -> None:
    """As in an object store, the file is there in full or not at all."""
    file.parent.mkdir(parents=True, exist_ok=True)
    temporary = Path(partial_name(file))
    try:
        write(temporary)
        disk.sync(temporary)
        disk.move(temporary, file)
        disk.sync(file.parent)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink(missing_ok=True)
