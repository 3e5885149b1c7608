"""`hfsavefix run` puts this folder on PYTHONPATH, so every Python that the program starts runs this file first.

That may be any interpreter, of any age, with or without hfsavefix.
"""

import json
import os
import sys


def _apply():  # type: () -> None
    try:
        import hfsavefix
    except (ImportError, SyntaxError):
        if any(os.path.isdir(os.path.join(folder, "transformers")) for folder in sys.path):
            sys.stderr.write("hfsavefix: warning: " + sys.executable + " has no hfsavefix, and runs without it\n")
        return
    hfsavefix.apply(**json.loads(os.environ["HFSAVEFIX_OPTIONS"]))


def _run_shadowed_sitecustomize():  # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # noqa: F401
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


try:
    _run_shadowed_sitecustomize()  # first, since it may be what puts packages on the path
finally:
    if "HFSAVEFIX_OPTIONS" in os.environ:
        _apply()
