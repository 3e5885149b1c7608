"""Upstream releases from the package index, unpacked once into `.upstream/`."""

from __future__ import annotations

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CACHE = ROOT / ".upstream"
# distribution: (its folder once installed, where that lies in its repository)
UPSTREAMS = {
    "transformers": ("transformers", "src"),
    "accelerate": ("accelerate", "src"),
    "optimum-neuron": ("optimum", "."),
    "deepspeed": ("deepspeed", "."),
    "peft": ("peft", "src"),
    "dvclive": ("dvclive", "src"),
}


def key(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version))


def published(distribution: str, since: str) -> list[str]:
    command = [sys.executable, "-m", "pip", "index", "versions", "--ignore-requires-python", distribution]
    listing = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    versions = listing.partition("Available versions: ")[2].splitlines()[0].split(", ")
    return sorted((version for version in versions if key(version) >= key(since)), key=key)


def unpack(distribution: str, version: str, target: Path) -> None:
    """Put the release's package folder into `target`."""
    with tempfile.TemporaryDirectory() as scratch:
        install = ["uv", "pip", "install", "-q", "--no-deps", "--python", sys.executable, "--link-mode", "copy"]
        subprocess.run([*install, "--target", scratch, f"{distribution}=={version}"], check=True, cwd=scratch)
        target.mkdir(parents=True, exist_ok=True)
        shutil.move(Path(scratch, UPSTREAMS[distribution][0]), target)
