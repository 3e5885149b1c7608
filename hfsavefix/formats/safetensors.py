"""Reads and writes safetensors headers. The library cannot stream a file, or say why one is bad."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path

from hfsavefix.errors import SaveError, UnknownFormatError
from hfsavefix.formats.tensors import DTYPES, Spec, Stored, are_counts

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_TORCH_NAMES = {code: name for name, (code, _) in DTYPES.items()}


def header(specs: Mapping[str, Spec]) -> bytes:
    """Returns the bytes that precede these tensors' data, which must follow in this order."""
    # With "writer", another tool's save of the same tensors has another header, and is not mistaken for damage.
    entries: dict[str, object] = {"__metadata__": {"format": "pt", "writer": "hfsavefix"}}
    offset = 0
    for name, spec in specs.items():
        end = offset + spec.nbytes
        entries[name] = {"dtype": DTYPES[spec.dtype][0], "shape": spec.shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def read(path: Path) -> dict[str, Stored]:
    size = path.stat().st_size
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if size < 8 or length > min(size - 8, MAX_HEADER_BYTES):
            raise SaveError(f"{path} is truncated or not safetensors: its header claims more than its {size:,} bytes.")
        text = file.read(length)
    try:
        entries = json.loads(text)
        entries.pop("__metadata__", None)
        tensors = {name: _stored(entry, path, 8 + length) for name, entry in entries.items()}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise SaveError(f"{path} has a damaged header ({type(error).__name__}: {error}).") from error
    end = 8 + length
    for tensor in sorted(tensors.values(), key=lambda tensor: (tensor.offset, tensor.spec.nbytes)):
        if tensor.offset != end:
            raise SaveError(f"{path} has a damaged header: its tensors overlap or leave a gap at byte {end:,}.")
        end += tensor.spec.nbytes
    if end != size:
        fault = "truncated" if end > size else "damaged"
        raise SaveError(f"{path} is {fault}: its header describes {end:,} bytes and the file holds {size:,}.")
    return tensors


def metadata(path: Path) -> object:
    """Returns the `__metadata__` of a file that `read` accepts."""
    with open(path, "rb") as file:
        return json.loads(file.read(int.from_bytes(file.read(8), "little"))).get("__metadata__")


def _stored(entry: dict, path: Path, data_start: int) -> Stored:
    if not (are_counts(entry["shape"]) and are_counts(entry["data_offsets"])):
        raise ValueError("a shape or an offset is not a count")
    if entry["dtype"] not in _TORCH_NAMES and re.fullmatch(r"[A-Z]+\d+(_E\dM\d[A-Z]*)?", entry["dtype"]):
        raise UnknownFormatError(f"{path} has tensors of dtype {entry['dtype']}, which hfsavefix does not read.")
    spec = Spec(tuple(entry["shape"]), _TORCH_NAMES[entry["dtype"]])
    start, end = entry["data_offsets"]
    if end - start != spec.nbytes:
        raise ValueError(f"{spec} does not take {end - start} bytes")
    return Stored(spec, path, data_start + start)
