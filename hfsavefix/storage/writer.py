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


class Writer:
    """Within a `with` block, `put` the tensors in the order of `files`. The files are synced when they are sealed."""

    def __init__(self, folder: Path, files: Mapping[str, Mapping[str, Spec]], progress: bool) -> None:
        self.non_finite: list[str] = []
        self.digests = {folder / file: manifest.Digest() for file in files}
        self._file_of = {name: folder / file for file, specs in files.items() for name in specs}
        self._headers = {next(iter(specs)): safetensors.header(specs) for specs in files.values()}
        self._open: appending.CachedFile | appending.DirectFile | None = None
        self._pending: list[Future] = []
        total = sum(spec.nbytes for specs in files.values() for spec in specs.values())
        if len(files) > 1:
            index = {"metadata": {"total_size": total}, "weight_map": {n: p.name for n, p in self._file_of.items()}}
            (folder / folders.INDEX).write_bytes(folders.json_bytes(index))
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

    def put(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Returns once the batch before this one is written, so that its memory may be used again."""
        tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
        queued = [self._appender.submit(self._append, tensors), self._inspector.submit(self._inspect, tensors)]
        self._bar.update(sum(tensor.nbytes for tensor in tensors.values()))
        self.wait()  # only now, so that the threads never wait for us
        self._pending = queued

    def wait(self) -> None:
        for job in self._pending:
            job.result()

    def _append(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for name, tensor in tensors.items():
            if name in self._headers:
                self._close()
                self._open = appending.create(self._file_of[name])
                self._open.write(self._headers[name])
            assert self._open
            self._open.write(raw_bytes(tensor))

    def _close(self) -> None:
        file, self._open = self._open, None  # never twice, even if it raises
        if file:
            file.close()

    def _inspect(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for name, tensor in tensors.items():
            digest = self.digests[self._file_of[name]]
            digest.update(self._headers.get(name, b""))
            digest.update(raw_bytes(tensor))
            if not verify.is_finite(tensor):
                self.non_finite.append(name)
