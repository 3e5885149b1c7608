"""Installs and removes the hooks that `table.HOOKS` lists. A pickle or a deep copy has the original methods."""

from __future__ import annotations

import contextlib
import copy
import operator
from collections.abc import Callable, Iterator
from typing import Any

from hfsavefix import bugs
from hfsavefix.model.attributes import replaced
from hfsavefix.shim.table import HOOKS, During


class _HookedMethod:
    def __init__(self, hook: Callable, method: Callable) -> None:
        self._hook, self.__wrapped__ = hook, method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return bugs.guarded(self._hook, self.__wrapped__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Callable, tuple]:
        return operator.itemgetter(0), ((self.__wrapped__,),)  # it unpickles as the method itself

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable:
        return copy.deepcopy(self.__wrapped__, memo)


@contextlib.contextmanager
def installed(during: During, scope: object) -> Iterator[None]:
    """Installs the hooks of this stage for the length of the block. The table's paths start at `scope`."""
    with contextlib.ExitStack() as entered:
        for hook in HOOKS:
            if hook.during is during and (not hook.only_if or any(_at(path, scope) for path in hook.only_if)):
                path, _, name = hook.attribute.rpartition(".")
                owner, replacement = _at(path, scope), _at(hook.replacement, scope)
                if hasattr(owner, name):  # some are not in every release
                    value = _HookedMethod(replacement, getattr(owner, name)) if callable(replacement) else replacement
                    entered.enter_context(replaced(owner, **{name: value}))
        yield


def _at(path: str, scope: object) -> Any:
    return operator.attrgetter(path)(scope)
