"""The sets of packages that the tests and the sweep run on."""

from __future__ import annotations

from typing import NamedTuple

from releases import key


class Stack(NamedTuple):
    torch: str  # names the environment, which the sweep shares between releases
    packages: list[str]
    without_dependencies: tuple[str, ...] = ()  # their own pins want a torch that has no torch-xla for the CPU
    built_in_place: tuple[str, ...] = ()  # their setup.py imports torch


_TORCH_2_2 = ["torch==2.2.2", "numpy<2", "setuptools<70"]
_XLA_2_2 = [*_TORCH_2_2, "torch-xla==2.2.0"]
_XLA_2_9 = ["torch==2.9.0", "torch-xla==2.9.0"]
_BACKENDS = ["deepspeed==0.20.3", "setuptools", "bitsandbytes==0.50.2"]
_FOR_S3 = ["s3fs", "py-rattler"]  # the second fetches MinIO from conda-forge
_OLD_DATASETS = ["datasets==2.14.6", "pyarrow<16", "fsspec==2023.10.0"]
_OLDEST_WRAPT = "wrapt==1.14.1"  # the floor in pyproject.toml

# optimum-neuron: transformers, tokenizers, accelerate, optimum, huggingface-hub
_OLDER_NEURON = {
    "0.0.9": ("4.31.0", "0.13.3", "0.21.0", "1.11.0", "0.16.4"),
    "0.0.13": ("4.33.3", "0.13.3", "0.23.0", "1.13.2", "0.17.3"),
    "0.0.14": ("4.35.0", "0.14.1", "0.23.0", "1.14.1", "0.17.3"),
    "0.0.15": ("4.35.0", "0.14.1", "0.23.0", "1.14.1", "0.17.3"),
    "0.0.17": ("4.36.2", "0.15.2", "0.23.0", "1.17.1", "0.23.2"),
    "0.0.18": ("4.36.2", "0.15.2", "0.23.0", "1.17.1", "0.23.2"),
    "0.0.19": ("4.36.2", "0.15.2", "0.23.0", "1.17.1", "0.23.2"),
    "0.0.20": ("4.36.2", "0.15.2", "0.23.0", "1.17.1", "0.23.2"),
    "0.0.21": ("4.36.2", "0.15.2", "0.23.0", "1.18.1", "0.23.2"),
    "0.0.22": ("4.36.2", "0.15.2", "0.23.0", "1.19.1", "0.23.2"),
    "0.0.23": ("4.41.1", "0.19.1", "0.29.2", "1.20.0", "0.23.2"),
    "0.0.24": ("4.41.1", "0.19.1", "0.29.2", "1.20.0", "0.23.2"),
}
# optimum-neuron: accelerate, peft
_NEWER_NEURON = {
    "0.2.0": ("0.29.2", "0.14.0"),
    "0.2.2": ("0.29.2", "0.14.0"),
    "0.3.0": ("1.8.1", "0.16.0"),
    "0.4.3": ("1.8.1", "0.17.0"),
    "0.4.5": ("1.8.1", "0.17.0"),
}
NEURON_RELEASES = [*_OLDER_NEURON, *_NEWER_NEURON]


def neuron_stack(release: str) -> Stack:
    if release in _NEWER_NEURON:
        accelerate, peft = _NEWER_NEURON[release]
        training = [f"accelerate=={accelerate}", f"peft=={peft}", "datasets<4", "pyarrow<20"]
        return Stack("2.9.0-neuron", [*_XLA_2_9, f"optimum-neuron=={release}", *training])
    names = ("transformers", "tokenizers", "accelerate", "optimum", "huggingface-hub")
    exact = (f"optimum-neuron=={release}", *(f"{name}=={v}" for name, v in zip(names, _OLDER_NEURON[release])))
    return Stack(
        "2.2.2-neuron", [*_XLA_2_2, "transformers==4.39.2", "accelerate==0.28.0", "coloredlogs", *_OLD_DATASETS], exact
    )


def stack_of(transformers: str, accelerate: str, peft: str) -> Stack:
    packages = [f"transformers=={transformers}", f"accelerate=={accelerate}", f"peft=={peft}"]
    if key(transformers) < (4, 45):
        return Stack("2.2.2", [*_XLA_2_2, *packages])
    if key(transformers) < (4, 48):  # these cannot read their own RNG state with a later torch
        return Stack("2.2.2", [*_TORCH_2_2, *packages])
    return Stack("2.13.0", ["torch==2.13.0", *packages])


STACKS = {
    "4.39": Stack(
        "2.2.2",
        [".[transformers4.39]", _OLDEST_WRAPT, "wheel", "trl==0.8.1", "rich", *_OLD_DATASETS],
        built_in_place=("deepspeed==0.14.1",),
    ),
    "4.57": Stack("2.13.0", [".[transformers4.57]", *_BACKENDS, "trl==0.24.0", "sentence-transformers==5.7.0"]),
    "5.27": Stack(
        "2.13.0",
        [".[transformers5.27]", *_BACKENDS, "trl==1.20.0", "sentence-transformers==6.3.0", "cloudpickle", *_FOR_S3],
    ),
    "xla-4.39": Stack("2.2.2", [".[transformers4.39]", "torch-xla==2.2.0"]),
    "xla-4.57": Stack("2.9.0", [*_XLA_2_9, "transformers==4.57.6", "accelerate==1.16.0", "peft==0.18.1"]),
    "xla-5.27": Stack("2.9.0", [*_XLA_2_9, "transformers==5.27.1", "accelerate==1.16.0", "peft==0.22.0"]),
    **{f"neuron-{release}": neuron_stack(release) for release in ("0.0.15", "0.0.22", "0.0.23", "0.4.5")},
    "newest": Stack("newest", ["--upgrade", "torch", "transformers", "accelerate", "peft", "deepspeed", "setuptools"]),
}
# Each brings the transformers that it wants.
FRAMEWORKS = {
    name: Stack("2.13.0", ["torch==2.13.0", f"{name}=={release}"])
    for name, release in {"ms-swift": "4.6.0", "axolotl": "0.19.0", "llamafactory": "0.9.5"}.items()
}


def install_commands(stack: Stack, python: str, extra: tuple[str, ...] = ()) -> list[list[str]]:
    install = ["uv", "pip", "install", "-q", "--python", python]
    packages = [part for package in stack.packages for part in (["-e", package] if package[0] == "." else [package])]
    commands = [[*install, *packages, *([] if "-e" in packages else ["-e", "."]), *extra]]
    if stack.without_dependencies:
        commands.append([*install, "--no-deps", *stack.without_dependencies])
    if stack.built_in_place:
        commands.append(["env", "DS_ACCELERATOR=cpu", *install, "--no-build-isolation", *stack.built_in_place])
    return commands
