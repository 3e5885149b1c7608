"""Recognises upstream code by fingerprint. transformers changes contracts without changing signatures."""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import importlib.util
import os
import re

FAULTY, FIXED, UNKNOWN = "faulty", "fixed", "unknown"  # what may be known of such code
ABSENT = "absent"
_IGNORED_FIELDS = {"annotation", "returns", "type_comment", "type_params", "kind", "ctx"}


@functools.cache
def locate(relative: str) -> str | None:
    """Returns the installed file or folder, found without importing its package."""
    package, _, rest = relative.partition("/")
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return None
    if spec is None or (not rest and spec.origin is None):  # a stray folder of that name is no installation
        return None
    paths = (os.path.join(folder, rest) for folder in spec.submodule_search_locations or ())
    return next(filter(os.path.exists, paths), None)


def definition(source: str, name: str) -> ast.FunctionDef | None:
    """Parses the first function of that name, or the method `Class.name`, alone. That keeps `apply()` quick."""
    owner, _, function = name.rpartition(".")
    if owner:
        source = _classes(source).get(owner, "")
    start = re.search(rf"\n( *)def {function}\(", source)
    if start is None:
        return None
    begin, indent = start.start() + 1, len(start[1])
    for end in re.compile(rf"\n {{0,{indent}}}[^\s#)]|\Z").finditer(source, start.end()):
        with contextlib.suppress(SyntaxError):  # the outdented line was inside a string or brackets
            tree = ast.parse(("if 1:\n" if indent else "") + source[begin : end.start()])
            return next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    return None


@functools.lru_cache(maxsize=4)
def _classes(source: str) -> dict[str, str]:
    """Returns the source from each top-level class up to the next top-level definition."""
    parts = re.split(r"\n(?=class |def )", source)
    return {header[1]: part for part in parts if (header := re.match(r"class (\w+)", part))}


def fingerprint(source: str, name: str) -> str:
    function = definition(source, name)
    return ABSENT if function is None else hashlib.sha256(_canonical(function).encode()).hexdigest()[:12]


@functools.cache
def _significant_fields(fields: tuple[str, ...]) -> list[str]:
    return sorted(set(fields) - _IGNORED_FIELDS)


def _canonical(node: object) -> str:
    """Dumps a node without docstrings and annotations. Unlike `ast.dump`, it is the same on every Python."""
    if isinstance(node, list):
        return "[" + ",".join([_canonical(item) for item in node if not _is_docstring(item)]) + "]"
    if not isinstance(node, ast.AST):
        return ascii(node)
    if isinstance(node, ast.JoinedStr):  # 3.12 puts empty strings between the parts
        return "f" + _canonical([part for part in node.values if getattr(part, "value", None) != ""])
    if isinstance(node, ast.AnnAssign) and node.value:
        node = ast.Assign(targets=[node.target], value=node.value)
    shown = []
    for name in _significant_fields(node._fields):
        value = getattr(node, name, None)
        if value is not None and value != []:
            shown.append(f"{name}={_canonical(value)}")
    return f"{type(node).__name__}({','.join(shown)})"


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


@functools.cache
def _source(file: str) -> str:
    path = locate(file)
    if path is None:
        return ""
    with open(path, encoding="utf-8") as opened:
        return opened.read()


@functools.cache
def installed(function: str) -> str:
    """Returns the fingerprint of "module:name"."""
    return fingerprint(_source(file_of(function)), function.partition(":")[2])


def file_of(function: str) -> str:
    return function.partition(":")[0].replace(".", "/") + ".py"
