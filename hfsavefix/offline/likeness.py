"""Whether two sets of stored tensors are the same weights. After a copy or a download, file times cannot tell."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from typing import TYPE_CHECKING

from hfsavefix.formats.tensors import Spec, Stored
from hfsavefix.model import names
from hfsavefix.model.tensors import Weight

if TYPE_CHECKING:
    import torch

_SAMPLE = 4096  # elements


def are_same(first: Mapping[str, Weight], second: Mapping[str, Weight], thorough: bool) -> bool | None:
    """Judged by the tensors that both have, apart from a cast. None if there is none that can be compared.

    Unless `thorough`, only the start of each is read, which needs no torch where the dtypes agree.
    """
    first, second = _plain(first), _plain(second)
    pairs = [(weight, second[name]) for name, weight in first.items() if name in second and weight.spec.numel]
    fitting = [(a, b) for a, b in pairs if a.spec.shape == b.spec.shape]
    if len(pairs) - len(fitting) > 3:  # resizing the vocabulary changes the embeddings, the head and its bias
        return False
    verdicts = {_start_alike(a, b) for a, b in fitting} - {None}
    if False in verdicts or not verdicts:
        return False if verdicts else None
    return not thorough or all(_equal(a.read(), b.read()) for a, b in fitting)


def _plain(tensors: Mapping[str, Weight]) -> dict[str, Weight]:
    return {names.without_adapter(name, "default"): w for name, w in names.without_wrappers(tensors).items()}


def _start_alike(first: Weight, second: Weight) -> bool | None:
    chunks = [min(weight.stored, key=lambda pair: pair[0].offsets)[1] for weight in (first, second)]
    count = min(_SAMPLE, *(chunk.spec.shape[-1] if chunk.spec.shape and not chunk.stride else 1 for chunk in chunks))
    a, b = (Stored(Spec((count,), chunk.spec.dtype), chunk.path, chunk.offset) for chunk in chunks)
    if a.spec == b.spec:
        return _bytes(a) == _bytes(b)
    return _equal(a.read(), b.read()) if importlib.util.find_spec("torch") else None


def _bytes(stored: Stored) -> bytes:
    with open(stored.path, "rb") as file:
        file.seek(stored.offset)
        return file.read(stored.spec.nbytes)


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    import torch

    # As bytes, so that NaN equals itself.
    return any(
        torch.equal(x.to(y.dtype).reshape(-1).view(torch.uint8), y.reshape(-1).view(torch.uint8))
        for x, y in ([(a, b)] if a.dtype == b.dtype else [(a, b), (b, a)])
    )
