"""Importing this does once, in the fork server, what each process of a life would do again. It patches nothing."""

import contextlib
import importlib
import pkgutil
import tempfile
from pathlib import Path

import hfsavefix
from hfsavefix.shim import pins
from support import one_process_script as script
from support.one_process_programs import MODELS, Life

NEVER_IN_TRAINING = ("__main__", "launch", "selftest", "offline", "mirror", "xla", "neuron")


def import_below(package):
    for found in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        if not found.name.endswith(NEVER_IN_TRAINING):
            with contextlib.suppress(ImportError):
                module = importlib.import_module(found.name)
                if found.ispkg:
                    import_below(module)


def use_once(life, folder):
    script.write_base(life.model, folder / "base")
    model = script.with_lora(life, script.load_base(life, folder / "base"))
    script.answer(life, model)
    model.save_pretrained(folder / "adapter")


for kind in MODELS:
    if not Life(kind).unavailable():
        with tempfile.TemporaryDirectory() as scratch:
            use_once(Life(kind), Path(scratch))
import_below(hfsavefix)
for fix in hfsavefix.status():
    pins.verdict(fix)
