"""Installs and removes the wrappers that `table.WRAPS` lists, and knows which fixes are on."""

from __future__ import annotations

import contextlib
import importlib
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import wrapt

from hfsavefix import bugs
from hfsavefix.errors import SaveError, describe
from hfsavefix.formats.fingerprints import FAULTY, FIXED, UNKNOWN, locate
from hfsavefix.log import logger
from hfsavefix.options import ActiveFixes, Options
from hfsavefix.shim import pins
from hfsavefix.shim.fixes import FIXES
from hfsavefix.shim.proxies import FunctionProxy
from hfsavefix.shim.table import WRAPS, Wrap

APPLIED = "applied"
PENDING = "pending import"
NOT_NEEDED = "not needed"
NOT_INSTALLED = "not installed"
UNKNOWN_CODE = "unknown code"
NOT_APPLIED = "not applied"
Binding = tuple[str, str]  # a module, and an attribute in it


class Status(NamedTuple):
    state: str
    reason: str


options = Options()
_chosen: dict[str, str] = {}  # the verdict on the installed code, for each fix that apply() did not skip
_is_applied = False
_wraps = {place: wrap for wrap in WRAPS for place in wrap.places}
until_revert = contextlib.ExitStack()  # the hooks that stay after a signal has stopped training
_hooked: set[str] = set()
_proxies: dict[Binding, tuple[Any, Any]] = {}  # the owner of the attribute, and what we put there
_failures: dict[Binding, str] = {}


def verdict(fix: str) -> str | None:
    """Returns one of the verdicts in `fingerprints`, or None if the fix is switched off."""
    return _chosen.get(fix)


def is_on(fix: str) -> bool:
    return _chosen.get(fix) in (FAULTY, UNKNOWN)


def active_fixes() -> ActiveFixes:
    return ActiveFixes(frozenset(filter(is_on, _chosen)), frozenset(_chosen), pins.holds)


def apply(skip: Iterable[str], strict: bool, new_options: Options) -> None:
    global options, _is_applied
    skipped = {skip} if isinstance(skip, str) else set(skip)
    if skipped - FIXES.keys():
        raise ValueError(f"skip={sorted(skipped - FIXES.keys())} names no fix. The ids are: {', '.join(FIXES)}.")
    if "safe-checkpoint" in skipped and (new_options.auto_resume or new_options.mirror):
        raise ValueError("auto_resume and mirror need the records that safe-checkpoint writes. Do not skip it.")
    chosen = {fix: pins.verdict(fix)[0] for fix in FIXES if fix not in skipped and _missing_package(fix) is None}
    unknown = [fix for fix in chosen if chosen[fix] == UNKNOWN]
    if unknown:
        functions = sorted({function for fix in unknown for function in pins.verdict(fix)[1]})
        problem = f"unknown code in {', '.join(functions)}, on which {', '.join(unknown)} rely"
        if strict:
            raise SaveError(f"{problem}. Upgrade hfsavefix, install a supported release, or drop strict=True.")
        if any(_chosen.get(fix) != UNKNOWN for fix in unknown):
            logger.warning(f"{problem}. Upstream will save unsharded models first, and be checked.")
    if new_options.mirror:
        is_the_same = new_options.mirror == options.mirror
        new_options = new_options._replace(mirror_since=options.mirror_since if is_the_same else time.time())
    options, _is_applied, bugs.strict = new_options, True, strict
    _chosen.clear()
    _chosen.update(chosen)
    for module in dict.fromkeys(module for module, _ in _wraps):
        if module not in _hooked:
            _hooked.add(module)
            wrapt.register_post_import_hook(partial(_install, module), module)
        elif module in sys.modules:
            _install(module, sys.modules[module])


def revert() -> None:
    global options, _is_applied
    options, _is_applied, bugs.strict = Options(), False, False
    _chosen.clear()
    until_revert.close()
    for place, (owner, proxy) in list(_proxies.items()):
        name = place[1].rpartition(".")[2]
        if vars(owner).get(name) is proxy:  # under another library's wrapper it stays, switched off
            setattr(owner, name, proxy.__wrapped__)
            del _proxies[place]


def _install(name: str, module: ModuleType) -> None:
    for place in _wraps:
        if place[0] == name and place not in _proxies and _runs(_wraps[place]):
            try:
                _wrap(module, place)
            except Exception as error:  # this runs inside the user's import
                _failures[place] = f"could not wrap {'.'.join(place)} ({describe(error)})"
                logger.warning(_failures[place])


def _wrap(module: ModuleType, place: Binding) -> None:
    class_name, _, name = place[1].rpartition(".")
    owner = vars(module).get(class_name) if class_name else module
    found = vars(owner).get(name) if owner else None
    if found is None:  # not in this release; the pins tell whether that is expected
        return
    if not any(found is proxy for _, proxy in _proxies.values()):  # else it was imported by name, already wrapped
        call = partial(_call, _wraps[place], getattr(owner, name))
        found = FunctionProxy(":".join(place), found, call, partial(_runs, _wraps[place]))
        setattr(owner, name, found)
    _proxies[place] = (owner, found)


def _runs(wrap: Wrap) -> bool:
    if any(getattr(options, name) for name in wrap.options):
        return True
    return any(fix in _chosen if wrap.even_if_fixed else is_on(fix) for fix in wrap.fixes)


def _call(wrap: Wrap, original: Callable, _: Callable, instance: object, args: tuple, kwargs: dict) -> Any:
    """Calls the wrapper. It gets the original as a plain function, which takes a method's `self` first."""
    arguments = args if instance is None else (instance, *args)
    return bugs.guarded(partial(_run, wrap), original, *arguments, **kwargs)


def _run(wrap: Wrap, /, *args: Any, **kwargs: Any) -> Any:
    file, _, function = wrap.wrapper.partition(":")
    module = importlib.import_module(f"hfsavefix.shim.{file}")  # only now, because it imports torch
    return getattr(module, function)(*args, **kwargs)


def _missing_package(fix: str) -> str | None:
    packages = ("transformers", FIXES[fix].needs)
    return next((package.replace("/", "-") for package in packages if locate(package) is None), None)


def status() -> dict[str, Status]:
    return {fix: _status(fix) for fix in FIXES}


def _status(fix: str) -> Status:
    missing = _missing_package(fix)
    if missing:
        return Status(NOT_INSTALLED, f"{missing} is not installed")
    if fix not in _chosen:
        return Status(NOT_APPLIED, "skipped" if _is_applied else "call hfsavefix.apply()")
    if _chosen[fix] == FIXED:
        also = "; a tensor-parallel save is still consolidated" if fix == "neuron-save" else ""
        return Status(NOT_NEEDED, f"the installed code is known not to have this fault{also}")
    places = [place for wrap in WRAPS if fix in wrap.fixes for place in wrap.places]
    if failures := [_failures[place] for place in places if place in _failures and place not in _proxies]:
        return Status(NOT_APPLIED, failures[0])
    if _chosen[fix] == UNKNOWN:
        return Status(UNKNOWN_CODE, f"upstream saves first, because of {', '.join(pins.verdict(fix)[1])}")
    is_imported = any(place in _proxies for place in places if place[0].startswith(places[0][0]))
    return Status(APPLIED if is_imported else PENDING, f"without it, {FIXES[fix].fault}")
