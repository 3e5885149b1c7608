"""Streams tensors into safetensors files, front to back, while the next ones are fetched."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path

import torch
from tqdm.auto import tqdm

from hfsavefix.background import Worker
from hfsavefix.formats import folder as folders
from hfsavefix.formats import safetensors
from hfsavefix.formats.tensors import Spec, raw_bytes
from hfsavefix.storage import appending, manifest, verify

Parts = list[tuple[str, torch.Tensor]]  # by tensor, its next elements, on the CPU


class Writer:
    """Writes the tensors that are `put` within its `with` block, whole or in parts, in the order of `files`."""

    def __init__(self, folder: Path, files: Mapping[str, Mapping[str, Spec]], progress: bool) -> None:
        self.non_finite: dict[str, None] = {}
        self.digests: dict[str, manifest.Digest] = {}
        self._folder, self._headers = folder, {file: safetensors.header(specs) for file, specs in files.items()}
        self._file_of = {name: file for file, specs in files.items() for name in specs}
        self._open: appending.CachedFile | appending.DirectFile | None = None
        self._open_name = ""
        self._pending: list[Future] = []
        total = sum(spec.nbytes for specs in files.values() for spec in specs.values())
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(self._close)
        bar = tqdm(total=total, desc="Saving model", unit="B", unit_scale=True, delay=1, disable=not progress)
        self._bar = self._cleanup.enter_context(bar)
        self._appender, self._inspector = (self._cleanup.enter_context(Worker()) for _ in range(2))

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        with self._cleanup:
            if error_type is None:
                self.wait()

    def put(self, parts: Parts) -> None:
        """Queues a batch. Returns once the previous one is written, so that its memory may be used again."""
        parts = [(name, tensor.contiguous()) for name, tensor in parts]
        queued = [self._appender.submit(self._append, parts), self._inspector.submit(self._inspect, parts)]
        self._bar.update(sum(tensor.nbytes for _, tensor in parts))
        self.wait()  # only now, so that the threads never wait for us
        self._pending = queued

    def wait(self) -> None:
        for job in self._pending:
            job.result()

    def _append(self, parts: Parts) -> None:
        for name, tensor in parts:
            if self._file_of[name] != self._open_name:
                self._close()
                self._open_name = self._file_of[name]
                self._open = appending.create(self._folder / self._open_name)
                self._open.write(self._headers[self._open_name])
            assert self._open
            self._open.write(raw_bytes(tensor))

    def _close(self) -> None:
        file, self._open = self._open, None  # never twice, even if it raises
        if file:
            file.close()

    def _inspect(self, parts: Parts) -> None:
        for name, tensor in parts:
            file = self._file_of[name]
            if file not in self.digests:
                self.digests[file] = manifest.Digest(self._headers[file])
            self.digests[file].update(raw_bytes(tensor))
            if not verify.is_finite(tensor):
                self.non_finite[name] = None


def write_index(folder: Path, files: Mapping[str, Mapping[str, Spec]], model: torch.nn.Module | None) -> None:
    metadata = {"total_size": sum(spec.nbytes for specs in files.values() for spec in specs.values())}
    if model is not None:
        metadata["total_parameters"] = sum(parameter.numel() for parameter in model.parameters())
    weight_map = {name: file for file, specs in files.items() for name in specs}
    (folder / folders.INDEX).write_bytes(folders.json_bytes({"metadata": metadata, "weight_map": weight_map}))
