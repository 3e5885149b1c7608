"""Streams tensors into safetensors files, front to back, while the next ones are fetched."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from tqdm.auto import tqdm

from hfsavefix.formats import folder as folders
from hfsavefix.formats import safetensors
from hfsavefix.formats.tensors import raw_bytes
from hfsavefix.plan.layout import Step, Tensors, specs_of
from hfsavefix.storage import appending, manifest, verify

BATCH_BYTES = 16 * 2**20
BATCH_ITEMS = 64  # bounds the number of transfers that one batch starts
T = TypeVar("T")


def runs(items: Iterable[T], size: Callable[[T], int], max_size: int, max_items: float = BATCH_ITEMS) -> list[list[T]]:
    """Cut `items` into consecutive runs within the limits. An oversized item stands alone."""
    result: list[list[T]] = []
    total = 0
    for item in items:
        total += size(item)
        if not result or total > max_size or len(result[-1]) >= max_items:
            result.append([])
            total = size(item)
        result[-1].append(item)
    return result


class Writer:
    """Call `write` once, with a function that fetches each of `requests`, in order.

    A batch is finished with before the one after the next is fetched, so its memory may then be used again.
    """

    def __init__(self, folder: Path, steps: list[Step], max_shard_bytes: int, file_name: str = folders.SINGLE_FILE):
        steps = _widest_first(steps)
        self.specs = specs_of(steps)
        self.batches = runs(steps, lambda step: sum(spec.nbytes for spec in step.outputs.values()), BATCH_BYTES)
        self.requests = [list(dict.fromkeys(name for step in batch for name in step.inputs)) for batch in self.batches]
        shards = runs(self.specs, lambda name: self.specs[name].nbytes, max_shard_bytes, float("inf"))
        self.folder = folder
        self.files = {
            folder / (file_name if len(shards) == 1 else f"model-{number:05d}-of-{len(shards):05d}.safetensors"): names
            for number, names in enumerate(shards, 1)
        }
        self.non_finite: list[str] = []
        self._file_of = {name: path for path, names in self.files.items() for name in names}
        self._headers = {names[0]: safetensors.header({name: self.specs[name] for name in names}) for names in shards}
        self._digests = {path: manifest.Digest() for path in self.files}
        self._open: appending.CachedFile | appending.DirectFile | None = None

    def write(self, fetch: Callable[[Sequence[str]], Tensors], progress: bool) -> dict[Path, str]:
        """Returns each file's digest. The files are synced when they are sealed."""
        total = sum(spec.nbytes for spec in self.specs.values())
        bar = tqdm(total=total, desc="Saving model", unit="B", unit_scale=True, delay=1, disable=not progress)
        pending: list[Future] = []
        try:
            with bar, ThreadPoolExecutor(1) as appender, ThreadPoolExecutor(1) as inspector:
                for batch, request in zip(self.batches, self.requests):
                    fetched = fetch(request)
                    if any(step.convert for step in batch):
                        _finish(pending)  # release the last batch first: at most three copies are ever alive
                    tensors = {n: t.contiguous() for step in batch for n, t in step.apply(fetched).items()}
                    queued = [appender.submit(self._append, tensors), inspector.submit(self._inspect, tensors)]
                    bar.update(sum(self.specs[name].nbytes for name in tensors))
                    del fetched, tensors
                    _finish(pending)  # only now, so that the threads never wait for us
                    pending = queued
                _finish(pending)
        finally:
            self._close()
        if len(self.files) > 1:
            files = {name: path.name for name, path in self._file_of.items()}
            index = {"metadata": {"total_size": total}, "weight_map": files}
            (self.folder / folders.INDEX).write_bytes(folders.json_bytes(index))
        return {path: str(digest) for path, digest in self._digests.items()}

    def _append(self, tensors: Tensors) -> None:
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

    def _inspect(self, tensors: Tensors) -> None:
        for name, tensor in tensors.items():
            digest = self._digests[self._file_of[name]]
            digest.update(self._headers.get(name, b""))
            digest.update(raw_bytes(tensor))
            if not verify.is_finite(tensor):
                self.non_finite.append(name)


def _finish(jobs: list[Future]) -> None:
    for job in jobs:
        job.result()


def _widest_first(steps: list[Step]) -> list[Step]:
    """Readers map tensors in place, so each must start at a multiple of its element size."""
    parts: dict[int, list[Step]] = {8: [], 4: [], 2: [], 1: []}
    for step in steps:
        for itemsize in {spec.itemsize for spec in step.outputs.values()}:
            outputs = {name: spec for name, spec in step.outputs.items() if spec.itemsize == itemsize}
            parts[itemsize].append(Step(step.inputs, outputs, step.convert))
    return [step for part in parts.values() for step in part]
