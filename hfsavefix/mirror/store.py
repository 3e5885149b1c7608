"""The place that fsspec opens, by relative names. Each operation is retried, and no error shows a credential."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from hfsavefix.checkpoints import record as records
from hfsavefix.errors import SaveError, describe
from hfsavefix.mirror import secrets
from hfsavefix.storage import disk

T = TypeVar("T")
PAUSES = (1, 2, 4)  # seconds before each new attempt
FILES_AT_ONCE = 4
# s3fs holds this many parts of each file in memory. Its own defaults are ten parts of 50 MiB.
_PARTS_AT_ONCE, _PART_BYTES, _MOST_PARTS = 4, 8 * 2**20, 10_000


class StoreError(SaveError):
    """The store has failed, and may work again."""


class Contents(NamedTuple):
    """What one folder of the store holds directly."""

    sizes: dict[str, int]
    folders: list[str]


class Store:
    def __init__(self, url: str) -> None:
        self._url = url
        self._fs, self._root = self._attempt(self._open)
        self.folder = Path(self._root) if "file" in self._fs.protocol else None  # if it is a plain one

    def __str__(self) -> str:
        return secrets.shown(self._url)

    def _open(self) -> tuple[Any, str]:
        import fsspec

        more: dict[str, object] = {}
        if self._url.startswith(("s3://", "s3a://")):
            pool = {"max_pool_connections": 2 * FILES_AT_ONCE * _PARTS_AT_ONCE}
            configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            more = {"max_concurrency": _PARTS_AT_ONCE, "config_kwargs": {**pool, **configured}}
            more["default_block_size"] = _PART_BYTES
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
            part = max(_PART_BYTES, -(-file.stat().st_size // _MOST_PARTS))
            self._fs.put_file(str(file), target, **({"chunksize": part} if "s3" in self._fs.protocol else {}))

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
            self._fs.get_file(self._path(name), str(temporary))
            if temporary.stat().st_size != size:
                raise SaveError(f"{name} has changed while it was fetched. Is another run using this mirror?")
            if not is_right(temporary):
                temporary.unlink()

        return self._retried(lambda: in_one_step(file, download))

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
