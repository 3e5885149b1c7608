"""Reads what `torch.save` wrote, giving each tensor as a `Stored` and leaving its data on disk."""

from __future__ import annotations

import contextlib
import io
import os
import struct
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

from hfsavefix.errors import SaveError, describe
from hfsavefix.formats import pickles
from hfsavefix.formats.tensors import Spec, Stored, are_counts, extent, opened_for_pieces

_STORAGES = {
    "Bool": "bool",
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "BFloat16": "bfloat16",
    "Half": "float16",
    "Float": "float32",
    "Double": "float64",
    "ComplexFloat": "complex64",
}
_LEGACY_MAGIC = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"


class _Storage(NamedTuple):
    dtype: str
    offset: int
    nbytes: int


class _Window(io.RawIOBase):
    """A stretch of a file that reads as a file: a `.distcp` file is many archives, end to end."""

    def __init__(self, file: io.BufferedReader, start: int, length: int) -> None:
        self.file, self.start, self.end = file, start, start + length
        file.seek(start)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (self.start, self.file.tell(), self.end)[whence]
        if position < self.start:
            raise OSError("seek before the start")
        return self.file.seek(position) - self.start

    def read(self, size: int = -1) -> bytes:
        left = max(self.end - self.file.tell(), 0)
        return self.file.read(left if size < 0 else min(size, left))


def is_legacy(path: Path) -> bool:
    """Returns whether the file has the format that torch used before 1.6, which `read` does not open."""
    with open(path, "rb") as file:
        return _LEGACY_MAGIC in file.read(32)  # after the pickle's protocol and frame


def has_meta_tensors(path: Path) -> bool:
    """Returns whether this is an archive that holds tensors without values. Its pickle is searched, not loaded."""
    with contextlib.suppress(zipfile.BadZipFile, OSError, NotImplementedError), zipfile.ZipFile(path) as archive:
        for name in (name for name in archive.namelist() if name.endswith("/data.pkl")):
            with archive.open(name) as pickled:
                return b"_rebuild_meta_tensor_no_storage" in pickled.read(pickles.MAX_BYTES)
    return False


def read(path: Path, any_class: bool = False) -> Any:
    with opened_for_pieces(path) as file:
        return read_part(file, 0, os.fstat(file.fileno()).st_size, any_class)


def read_part(file: io.BufferedReader, start: int, length: int, any_class: bool = False) -> Any:
    """Reads one of the archives in an open file."""
    path, size = Path(file.name), file.seek(0, io.SEEK_END)
    if start + length > size:
        raise SaveError(f"{path} is truncated: it should hold {start + length:,} bytes and holds {size:,}.")
    window = _Window(file, start, length)
    try:
        members = _members(window, length)
        offset, nbytes = members["data.pkl"]
        if nbytes > pickles.MAX_BYTES:
            raise ValueError(f"its pickle claims {nbytes:,} bytes")
    except (zipfile.BadZipFile, struct.error, KeyError, ValueError, OSError, NotImplementedError) as error:
        raise SaveError(f"{path} is truncated or not a torch.save archive ({describe(error)}).") from error
    window.seek(offset)
    data = window.read(nbytes)

    def storage(identifier: tuple) -> _Storage:
        offset, nbytes = members[f"data/{identifier[2]}"]
        return _Storage(identifier[1], start + offset, nbytes)

    def tensor(storage: _Storage, first: int, shape: tuple, stride: tuple, *_: Any) -> Stored:
        if not (are_counts((first, *shape, *stride)) and len(shape) == len(stride)):
            raise ValueError("a tensor has a damaged shape")
        spec = Spec(tuple(shape), storage.dtype)
        if spec.numel and max(first + extent(shape, stride), spec.numel) * spec.itemsize > storage.nbytes:
            return _expanded(spec, path, storage, first, stride)
        return Stored(spec, path, storage.offset + first * spec.itemsize, _unless_row_major(shape, stride))

    allowed = {
        "torch._utils._rebuild_tensor_v2": tensor,
        "torch._utils._rebuild_tensor_v3": lambda storage, *rest: tensor(storage._replace(dtype=rest[5]), *rest),
        "torch._utils._rebuild_parameter": lambda data, *_: data,
        "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
        "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, arguments, state: rebuild(*arguments),
        "torch._utils._rebuild_wrapper_subclass": pickles.Stub,
        "torch.Tensor": pickles.Stub,
        "torch.storage.UntypedStorage": "uint8",
        **{f"torch.{name}Storage": dtype for name, dtype in _STORAGES.items()},
    }
    return pickles.loads(data, path, allowed, storage, any_class)


def _expanded(spec: Spec, path: Path, storage: _Storage, first: int, stride: tuple) -> Stored:
    """Accepts a tensor larger than its storage only if it is a small broadcast one, such as a mask."""
    if (first + extent(spec.shape, stride)) * spec.itemsize > storage.nbytes or spec.nbytes > 2**26:
        raise ValueError(f"a tensor {spec} claims more than the {storage.nbytes:,} bytes stored for it")
    return Stored(spec, path, storage.offset + first * spec.itemsize, tuple(stride))


def _unless_row_major(shape: tuple, stride: tuple) -> tuple | None:
    expected = 1
    for size, step in zip(reversed(shape), reversed(stride)):
        if size > 1 and step != expected:
            return tuple(stride)
        expected *= size
    return None


def _members(window: _Window, length: int) -> dict[str, tuple[int, int]]:
    """Returns where each member's bytes lie. torch stores them uncompressed."""
    members = {}
    for member in zipfile.ZipFile(window).infolist():
        window.seek(member.header_offset + 26)
        offset = member.header_offset + 30 + sum(struct.unpack("<HH", window.read(4)))
        if member.compress_type != zipfile.ZIP_STORED or offset + member.file_size > length:
            raise ValueError(f"{member.filename} is compressed, or claims more than the file holds")
        members[member.filename.partition("/")[2]] = (offset, member.file_size)
    return members
