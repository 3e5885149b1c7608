"""The block that ends the selftest: versions, devices, and the cost of a save. It holds no path and no host name."""

from __future__ import annotations

import contextlib
import importlib.metadata
import platform
import sys
from pathlib import Path
from typing import Any

from hfsavefix.selftest.launcher import Launcher, RunFailedError
from hfsavefix.selftest.setups import Setup

_PACKAGES = ("hfsavefix", "torch", "transformers", "accelerate", "peft", "deepspeed", "safetensors", "torch-xla")


def facts(launcher: Launcher, folder: Path, gpus: int) -> dict[str, Any]:
    """Saves a model that is sharded over all GPUs, or over two ranks. `save` is None if that did not work."""
    versions = {"Python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    known = {"versions": versions, "system": f"{platform.system()} {platform.machine()}", "gpus": gpus, "save": None}
    backend = "fsdp1" if Setup("fsdp2").unavailable() else "fsdp2"
    setup = Setup(backend, max(gpus, 2), fsdp={"state_dict_type": "FULL_STATE_DICT"})  # or stock would save nothing
    if setup.unavailable():
        return known
    try:
        run = launcher.call("hfsavefix.selftest.cost:measure", folder, setup, 600).checked()
    except RunFailedError as error:
        print(f"The save on {setup.ranks} ranks has failed: {error}", file=sys.stderr)
        return known
    save = {**run.results[0], "sharding": backend.upper(), "ranks": setup.ranks}
    for writer in ("stock", "hfsavefix"):
        save[writer] = {figure: max(result[writer][figure] for result in run.results) for figure in save[writer]}
    return {**known, "save": save}


def block(known: dict[str, Any], rows: list[dict[str, Any]], wrong: list[dict[str, Any]]) -> str:
    lines = {
        "versions": ", ".join(f"{package} {version}" for package, version in known["versions"].items()),
        "system": f"{known['system']}, {known['gpus']} GPUs",
        "scenarios": "; ".join(
            [
                f"{len(rows) - len(wrong)} of {len(rows)} right",
                *(f"{row['scenario']}: {row['fixed']}" for row in wrong),
            ]
        ),
        "save": "FAILED, or cannot run on these packages; see the errors above",
    }
    if save := known["save"]:
        lines["save"] = "{model_mib} MiB, {sharding}, {ranks} ranks on {device}, over {backend}".format(**save)
        for writer in ("stock", "hfsavefix"):
            memory = f", {save[writer]['gpu_mib']} MiB more GPU memory at peak" if "gpu_mib" in save[writer] else ""
            lines[writer] = f"{save[writer]['seconds']:.2f} s{memory}"
    return "\n".join(["```text", *(f"{name:<11}{line}" for name, line in lines.items()), "```"])
