"""Reads pickles through an allow-list. Nothing that a pickle names is imported or called."""

from __future__ import annotations

import collections
import io
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from hfsavefix.errors import SaveError, UnknownFormatError, describe
from hfsavefix.formats.tensors import DTYPES

MAX_BYTES = 2**28  # tensor data lies outside the pickle; a 405B model's metadata on 1,024 ranks stays below this


class Stub:
    """Stands in for an allowed class, and only keeps the arguments and attributes that it was given."""

    arguments: tuple[Any, ...]

    def __new__(cls, *arguments: Any, **_: Any) -> Stub:
        stub = super().__new__(cls)
        stub.arguments = arguments
        return stub

    def __setstate__(self, state: Any) -> None:
        for part in state if isinstance(state, tuple) else (state,):
            if isinstance(part, dict):
                vars(self).update(part)


class _Unknown(Stub):
    """Stands in for any class, which may be a kind of dict or list. Its items are dropped."""

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def extend(self, items: Any) -> None:
        pass

    append = extend


_PLAIN: dict[str, Any] = {
    "collections.OrderedDict": collections.OrderedDict,
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "torch.Size": tuple,
    **{f"torch.{dtype}": dtype for dtype in DTYPES},
}
_STUBBED = (
    "_codecs.encode",
    "argparse.Namespace",
    "deepspeed.",
    "numpy.",
    "pathlib.",
    "torch.device",
    "torch.distributed.",
    "torch.serialization._get_layout",
)


# The C unpickler sizes its memo, and both size a bytearray, by a number in the file.
class _Unpickler(pickle._Unpickler):
    dispatch = {  # noqa: RUF012
        code: load for code, load in pickle._Unpickler.dispatch.items() if code != pickle.BYTEARRAY8[0]
    }
    allowed: Mapping[str, Any]
    any_class: bool

    def find_class(self, module: str, name: str) -> Any:
        qualified = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if qualified in self.allowed:
            return self.allowed[qualified]
        if qualified.startswith(_STUBBED):
            return Stub
        if self.any_class:
            return _Unknown
        raise UnknownFormatError(f"it refers to {qualified}, which is not on hfsavefix's allow-list")


def loads(
    data: bytes,
    path: Path,
    extra: Mapping[str, Any] | None = None,
    storage: Callable[[Any], Any] | None = None,
    any_class: bool = False,
) -> Any:
    """Unpickles `data`. With `any_class`, a name that is not on the allow-list gives a `Stub`, not an error."""
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.allowed, unpickler.any_class = {**_PLAIN, **(extra or {})}, any_class
    if storage:
        unpickler.persistent_load = storage  # type: ignore[method-assign, assignment]
    try:
        return unpickler.load()
    except Exception as error:  # a damaged pickle can raise anything
        kind = UnknownFormatError if isinstance(error, UnknownFormatError) else SaveError
        raise kind(f"{path} was not read: {describe(error)}.") from error
