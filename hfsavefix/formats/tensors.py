"""Describes a tensor's shape and dtype, and where it lies in a file."""

from __future__ import annotations

import io
import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from hfsavefix.errors import SaveError

if TYPE_CHECKING:
    import torch

# torch's name: (safetensors' name, bytes per element)
DTYPES = {
    "bool": ("BOOL", 1),
    "uint8": ("U8", 1),
    "uint16": ("U16", 2),
    "uint32": ("U32", 4),
    "uint64": ("U64", 8),
    "int8": ("I8", 1),
    "int16": ("I16", 2),
    "int32": ("I32", 4),
    "int64": ("I64", 8),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    "float8_e8m0fnu": ("F8_E8M0", 1),
    "bfloat16": ("BF16", 2),
    "float16": ("F16", 2),
    "float32": ("F32", 4),
    "float64": ("F64", 8),
    "complex64": ("C64", 8),
}
FLOATS = ("bfloat16", "float16", "float32", "float64")


@dataclass(frozen=True)
class Spec:
    shape: tuple[int, ...]
    dtype: str

    @staticmethod
    def of(tensor: torch.Tensor) -> Spec:
        return Spec(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype][1] if self.dtype in DTYPES else self.torch_dtype.itemsize

    @property
    def torch_dtype(self) -> torch.dtype:
        import torch

        return getattr(torch, self.dtype)

    @property
    def nbytes(self) -> int:
        return self.numel * self.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(frozen=True)
class Stored:
    """A tensor in a file. Two that compare equal are the same bytes, that is, tied."""

    spec: Spec
    path: Path
    offset: int
    stride: tuple[int, ...] | None = None  # None: row-major

    def read(self) -> torch.Tensor:
        import torch

        span = self.spec.numel if self.stride is None else extent(self.spec.shape, self.stride)
        flat = torch.empty(span, dtype=self.spec.torch_dtype, device="cpu")
        self.read_into(flat)
        if self.stride is None:
            return flat.view(self.spec.shape)
        return flat.as_strided(self.spec.shape, self.stride).contiguous()

    def part(self, box: tuple[slice, ...]) -> Stored:
        shape = tuple(side.stop - side.start for side in box)
        stride = self.stride or _row_major(self.spec.shape)
        offset = self.offset + sum(side.start * step for side, step in zip(box, stride)) * self.spec.itemsize
        is_dense = all(size == 1 or a == b for size, a, b in zip(shape, stride, _row_major(shape)))
        return Stored(Spec(shape, self.spec.dtype), self.path, offset, None if is_dense else stride)

    def copy_to(self, target: torch.Tensor) -> None:
        if self.stride is None and target.is_contiguous() and Spec.of(target) == self.spec:
            self.read_into(target)
        else:
            target.copy_(self.read())

    def read_into(self, target: torch.Tensor) -> None:
        """Reads the bytes into `target`. It does not map the file, since mapped pages count as our memory."""
        view = raw_bytes(target)
        with opened_for_pieces(self.path) as file:
            file.seek(self.offset)
            if file.readinto(view) != len(view):
                raise SaveError(f"{self.path} is truncated. Copy it again, or use another checkpoint.")


def opened_for_pieces(path: Path) -> io.BufferedReader:
    """Opens it with a small buffer. `open` would read a whole block after each seek, which is 4 MiB on Lustre."""
    return io.BufferedReader(io.FileIO(path), 1024)


def _row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def extent(shape: tuple[int, ...], stride: tuple[int, ...]) -> int:
    """Returns how many elements of its storage a strided tensor spans."""
    return 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, stride))


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """Returns the memory of a contiguous CPU tensor, not copied."""
    import torch

    if tensor.numel() == 0:
        return memoryview(bytearray())
    # One element counts as contiguous whatever its stride, and a dtype view insists on stride 1.
    return memoryview(tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data)


def are_counts(values: object) -> bool:
    return isinstance(values, (list, tuple)) and all(type(value) is int and value >= 0 for value in values)
