"""The place that fsspec opens, by relative names. Each operation is retried, and no error shows a credential."""

from __future__ import annotations

import contextlib
import json
import math
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from hfsavefix import background
from hfsavefix.checkpoints import record as records
from hfsavefix.errors import SaveError, describe
from hfsavefix.mirror import secrets
from hfsavefix.storage import disk

T = TypeVar("T")
PAUSES = (1, 2, 4)  # seconds before each new attempt
FILES_AT_ONCE = 4
# S3 limits the speed of each connection, so a file travels in several parts at once. Each is held in memory, and one
# that is being uploaded is held twice. These numbers keep either direction under 256 MiB.
_PARTS_UP, _FILES_UP, _PARTS_DOWN = 8, 2, 6
_PART_BYTES, _MOST_PARTS = 5 * 2**20, 10_000  # the smallest part that S3 takes, and the most for one file


class StoreError(SaveError):
    """The store has failed, and may work again."""


class Contents(NamedTuple):
    """What one folder of the store holds directly."""

    sizes: dict[str, int]
    folders: list[str]


class Store:
    def __init__(self, url: str) -> None:
        self._url = url
        self._s3_uploads = threading.Semaphore(_FILES_UP)
        self._fs, self._root = self._attempt(self._open)
        self.folder = Path(self._root) if "file" in self._fs.protocol else None  # if it is a plain one

    def __str__(self) -> str:
        return secrets.shown(self._url)

    def _open(self) -> tuple[Any, str]:
        import fsspec

        more: dict[str, object] = {}
        if self._url.startswith(("s3://", "s3a://")):
            pool = {"max_pool_connections": 2 * FILES_AT_ONCE * _PARTS_DOWN}
            configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            # With a higher concurrency, s3fs asks for the size of each small file before it reads it.
            more = {"max_concurrency": 1, "config_kwargs": {**pool, **configured}}
        fs, root = fsspec.core.url_to_fs(self._url, use_listings_cache=False, **more)
        return fs, root.rstrip("/")

    def _attempt(self, operation: Callable[[], T]) -> T:
        try:
            return operation()
        except Exception as error:
            cause = describe(error)
        raise StoreError(secrets.hidden_in(cause, self._url))  # out here, the driver's own error does not hang on ours

    def _retried(self, operation: Callable[[], T]) -> T:
        for pause in PAUSES:
            with contextlib.suppress(StoreError):
                return self._attempt(operation)
            time.sleep(pause)
        return self._attempt(operation)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

    def contents(self, folder: str = "") -> Contents:
        """Lists one level. fsspec's `find` would take a folder that it cannot read for an empty one."""

        def listed() -> list[dict[str, Any]]:
            self._fs.invalidate_cache()  # the Hub's driver keeps listings whatever it is told
            try:
                return self._fs.ls(self._path(folder), detail=True)
            except FileNotFoundError:
                return []

        top, found = self._path(folder).strip("/") + "/", Contents({}, [])
        for entry in self._retried(listed):
            path = entry["name"].strip("/")
            if path.startswith(top):  # a listing may have the folder itself
                if entry["type"] == "directory":
                    found.folders.append(path[len(top) :])
                else:
                    found.sizes[path[len(top) :]] = entry["size"]
        return found

    def sizes(self, folder: str) -> dict[str, int]:
        """Returns the size of every file below the folder, by its name from there."""
        sizes, folders = self.contents(folder)
        for child in folders:
            sizes.update({f"{child}/{name}": size for name, size in self.sizes(within(folder, child)).items()})
        return sizes

    def read(self, name: str) -> dict[str, Any] | None:
        """Returns a JSON object, or None if the file holds none. Raises if it is absent, so list it first."""
        content = self._retried(lambda: self._fs.cat_file(self._path(name)))
        with contextlib.suppress(ValueError):
            parsed = json.loads(content)
            return parsed if isinstance(parsed, dict) else None
        return None

    def write(self, name: str, content: dict[str, Any]) -> None:
        self._create(name, lambda target: self._fs.pipe_file(target, json.dumps(content, indent=2).encode()))

    def put(self, file: Path, name: str) -> None:
        """Uploads with `put_file`, since a file from `open()` is published even after an error."""

        def upload(target: str) -> None:
            if "s3" in self._fs.protocol:
                with self._s3_uploads:
                    self._fs.put_file(str(file), target, **_parts_for(file.stat().st_size))
            else:
                self._fs.put_file(str(file), target)

        self._create(name, upload)

    def _create(self, name: str, write: Callable[[str], object]) -> None:
        def create() -> None:
            if self.folder:
                in_one_step(self.folder / name, lambda temporary: write(str(temporary)))
                return
            if not self._fs.async_impl:  # those are object stores, where this would make a bucket
                self._fs.makedirs(self._path(name).rpartition("/")[0], exist_ok=True)
            write(self._path(name))

        self._retried(create)

    def get(self, name: str, file: Path, size: int, is_right: Callable[[Path], bool] = Path.exists) -> bool:
        """Downloads a file of this size. Returns False, and leaves no file, unless it `is_right`."""

        def download(temporary: Path) -> None:
            if "s3" in self._fs.protocol and size > _PART_BYTES:
                self._get_in_parts(self._path(name), temporary)
            else:
                self._fs.get_file(self._path(name), str(temporary))
            if temporary.stat().st_size != size:
                raise SaveError(f"{name} has changed while it was fetched. Is another run using this mirror?")
            if not is_right(temporary):
                temporary.unlink()

        return self._retried(lambda: in_one_step(file, download))

    def _get_in_parts(self, path: str, file: Path) -> None:
        """Reads several ranges at once. s3fs retries each, but its parallel `get_file` fails if a connection drops."""
        size = self._fs.size(path)

        def get_part(start: int) -> None:
            content = self._fs.cat_file(path, start=start, end=min(start + _PART_BYTES, size))
            with open(file, "r+b") as opened:
                opened.seek(start)
                opened.write(content)

        file.write_bytes(b"")
        background.for_each(get_part, range(0, size, _PART_BYTES), _PARTS_DOWN)

    def remove(self, name: str) -> None:
        """Deletes the file if it is there."""

        def remove_if_there() -> None:
            try:
                self._fs.rm_file(self._path(name))
            except Exception as error:
                if "NotFound" not in type(error).__name__:  # the Hub's driver has an error of its own for that
                    raise
            if self.folder:
                for parent in list(Path(name).parents)[:-1]:
                    with contextlib.suppress(OSError):  # it holds more
                        os.rmdir(self._path(str(parent)))

        self._retried(remove_if_there)

    def proven_contents(self, folder: str = "") -> Contents:
        """Lists the folder while a file of ours is in it, so that an empty answer cannot pass for an empty folder.

        That also tries all that a mirror needs of its driver. Raises `StoreError` if any of it does not work.
        """
        name = f"_probe-hfsavefix-{records.new_id()}"
        path = within(folder, name)
        self.contents(folder)  # a driver that keeps listings will show this one again
        self.write(path, {"probe": name})
        try:
            for pause in (*PAUSES, 0):
                if name in (found := self.contents(folder)).sizes:
                    break
                time.sleep(pause)
            else:
                raise StoreError("its driver does not list a file that has just been written")
            if self.read(path) != {"probe": name}:
                raise StoreError("its driver does not give back a file that has just been written")
        finally:
            self.remove(path)
        self.remove(path)  # an absent file must be no error
        if name in self.contents(folder).sizes:
            raise StoreError("its driver still lists a file that has been deleted")
        del found.sizes[name]
        return found


def _parts_for(size: int) -> dict[str, int]:
    """Returns s3fs's options for an upload. A file that needs larger parts sends fewer at once, to save memory."""
    part = max(_PART_BYTES, math.ceil(size / _MOST_PARTS))
    return {"chunksize": part, "max_concurrency": max(_PARTS_UP * _PART_BYTES // part, 1)}


def within(folder: str, name: str) -> str:
    """Joins two names in the store, either of which may be empty."""
    return "/".join(filter(None, (folder, name)))


def partial_name(name: str | Path) -> str:
    """Returns the name that a file has in a folder until it is complete. A killed transfer leaves that."""
    return str(Path(name).with_name(f"_{Path(name).name}.part"))


def in_one_step(file: Path, write: Callable[[Path], object]) -> bool:
    """Makes the file appear in full or not at all, as in an object store. Returns False if nothing was written."""
    file.parent.mkdir(parents=True, exist_ok=True)
    temporary = Path(partial_name(file))
    try:
        write(temporary)
        if not temporary.exists():
            return False
        disk.sync(temporary)
        disk.move(temporary, file)
        disk.sync(file.parent)
        return True
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink(missing_ok=True)
