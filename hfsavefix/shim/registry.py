"""Installs and removes the wrappers, and knows which fixes are on."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import wrapt

from hfsavefix.errors import SaveError, describe
from hfsavefix.formats.fingerprints import FAULTY, FIXED, UNKNOWN, locate
from hfsavefix.log import logger
from hfsavefix.options import Options
from hfsavefix.shim import pins
from hfsavefix.shim.fixes import FIXES, WRAPS, Wrap

APPLIED = "applied"
PENDING = "pending import"
NOT_NEEDED = "not needed"
NOT_INSTALLED = "not installed"
UNKNOWN_CODE = "unknown code"
NOT_APPLIED = "not applied"


class Status(NamedTuple):
    state: str
    reason: str


options = Options()
_chosen: dict[str, str] = {}  # the verdict on the installed code, for each fix that apply() did not skip
_is_applied = False
_hooked: set[str] = set()
_wrappers: dict[Wrap, tuple[Any, Any]] = {}  # the owner of the attribute, and our wrapper
_failures: dict[Wrap, str] = {}


def verdict(fix: str) -> str | None:
    """One of the verdicts in `fingerprints`, or None if the fix is switched off."""
    return _chosen.get(fix)


def is_on(*fixes: str) -> bool:
    return any(_chosen.get(fix) in (FAULTY, UNKNOWN) for fix in fixes)


def apply(skip: Iterable[str], strict: bool, new_options: Options) -> None:
    global options, _is_applied
    skipped = {skip} if isinstance(skip, str) else set(skip)
    if skipped - FIXES.keys():
        raise ValueError(f"skip={sorted(skipped - FIXES.keys())} names no fix. The ids are: {', '.join(FIXES)}.")
    chosen = {fix: pins.verdict(fix)[0] for fix in FIXES if fix not in skipped and _missing_package(fix) is None}
    unknown = [fix for fix in chosen if chosen[fix] == UNKNOWN]
    if unknown:
        functions = sorted({function for fix in unknown for function in pins.verdict(fix)[1]})
        problem = f"unknown code in {', '.join(functions)}, on which {', '.join(unknown)} rely"
        if strict:
            raise SaveError(f"{problem}. Upgrade hfsavefix, install a supported release, or drop strict=True.")
        if any(_chosen.get(fix) != UNKNOWN for fix in unknown):
            logger.warning(f"{problem}. Upstream will save unsharded models first, and be checked.")
    options, _is_applied = new_options, True
    _chosen.clear()
    _chosen.update(chosen)
    for module in dict.fromkeys(wrap.module for wrap in WRAPS):
        if module not in _hooked:
            _hooked.add(module)
            wrapt.register_post_import_hook(partial(_install, module), module)
        elif module in sys.modules:
            _install(module, sys.modules[module])


def revert() -> None:
    global options, _is_applied
    options, _is_applied = Options(), False
    _chosen.clear()
    for wrap, (owner, wrapper) in list(_wrappers.items()):
        name = wrap.attribute.rpartition(".")[2]
        if vars(owner).get(name) is wrapper:  # under another library's wrapper it stays, switched off
            setattr(owner, name, wrapper.__wrapped__)
            del _wrappers[wrap]


def _install(name: str, module: ModuleType) -> None:
    for wrap in WRAPS:
        if wrap.module == name and wrap not in _wrappers and is_on(*wrap.fixes):
            try:
                _wrap(module, wrap)
            except Exception as error:  # this runs inside the user's import
                _failures[wrap] = f"could not wrap {name}.{wrap.attribute} ({describe(error)})"
                logger.warning(_failures[wrap])


def _wrap(module: ModuleType, wrap: Wrap) -> None:
    class_name, _, name = wrap.attribute.rpartition(".")
    owner = vars(module).get(class_name) if class_name else module
    original = vars(owner).get(name) if owner else None
    if original is None:  # not in this release; the pins tell whether that is expected
        return
    if not any(original is wrapper for _, wrapper in _wrappers.values()):  # else imported by name, already wrapped
        original = wrapt.FunctionWrapper(original, partial(_call, wrap.wrapper), partial(is_on, *wrap.fixes))
        setattr(owner, name, original)
    _wrappers[wrap] = (owner, original)


def _call(wrapper: str, wrapped: Any, instance: Any, args: tuple, kwargs: dict) -> Any:
    """Wrappers are imported at their first call, because they import torch."""
    file, _, function = wrapper.partition(":")
    run = getattr(importlib.import_module(f"hfsavefix.shim.{file}"), function)
    return run(wrapped, *([] if instance is None else [instance]), *args, **kwargs)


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
    wraps = [wrap for wrap in WRAPS if fix in wrap.fixes]
    failures = [_failures[wrap] for wrap in wraps if wrap in _failures and wrap not in _wrappers]
    if failures:
        return Status(NOT_APPLIED, failures[0])
    if _chosen[fix] == UNKNOWN:
        return Status(UNKNOWN_CODE, f"upstream saves first, because of {', '.join(pins.verdict(fix)[1])}")
    if not any(wrap in _wrappers for wrap in wraps if wrap.module.startswith(wraps[0].module)):
        return Status(PENDING, f"without it, {FIXES[fix].fault}")
    return Status(APPLIED, f"without it, {FIXES[fix].fault}")
