"""wrapt's function proxies, made to pickle and copy as the functions and methods that they stand for."""

from __future__ import annotations

import copy
import pkgutil
from collections.abc import Callable
from typing import Any

import wrapt


class _MethodProxy(wrapt.BoundFunctionWrapper):
    def __reduce_ex__(self, _protocol: object) -> Any:
        if self._self_instance is None:  # it was read from the class
            return self._self_parent.__reduce_ex__(_protocol)
        return getattr, (self._self_instance, self.__name__)

    def __copy__(self) -> _MethodProxy:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if self._self_instance is None:
            return self
        return self._self_parent.__get__(copy.deepcopy(self._self_instance, memo), type(self._self_instance))


class FunctionProxy(wrapt.FunctionWrapper):
    """Pickles by `name`, which is "module:qualified name". Where hfsavefix is not applied, that is stock's own."""

    __bound_function_wrapper__ = _MethodProxy

    def __init__(self, name: str, wrapped: Callable, wrapper: Callable, enabled: Callable | None = None) -> None:
        super().__init__(wrapped, wrapper, enabled)
        self._self_name = name

    def __reduce_ex__(self, _protocol: object) -> Any:
        return pkgutil.resolve_name, (self._self_name,)

    def __copy__(self) -> FunctionProxy:
        return self

    def __deepcopy__(self, _memo: dict[int, Any]) -> FunctionProxy:
        return self
