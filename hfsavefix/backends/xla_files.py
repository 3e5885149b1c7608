"""XLA FSDP v1's `rank<N>-of-<M>-pytorch_model.bin` files, read without torch-xla."""

from __future__ import annotations

import math
from pathlib import Path

from hfsavefix.formats import torch_zip
from hfsavefix.formats.tensors import Stored
from hfsavefix.model import pieces
from hfsavefix.model.pieces import Lazy

PATTERN = "rank*-of-*-pytorch_model.bin"


def read(folder: Path) -> dict[str, Lazy]:
    with pieces.understood(folder, "an XLA FSDP checkpoint"):
        # Files of another world size may be left from an earlier run.
        newest = max(folder.glob(PATTERN), key=lambda path: path.stat().st_mtime)
        size = int(newest.name.split("-")[2][:5])
        paths = [folder / f"rank{rank}-of-{size}-pytorch_model.bin" for rank in range(size)]
        pieces.require(paths)
        ranks = [torch_zip.read(path) for path in paths]
        metadata = ranks[0]["shard_metadata"]

        tensors = {}
        for key, stored in ranks[0]["model"].items():
            unit, marker, rest = key.rpartition("_fsdp_shard")
            if not marker:
                if isinstance(stored, Stored):
                    dtype = metadata.get("buffer_info", {}).get(key, {}).get("_orig_dtype")
                    tensors[key] = pieces.from_flat(key, stored.spec.shape, [(stored, 0, stored.spec.numel)], dtype)
                continue
            info = metadata["shard_info"][unit.rstrip(".")][marker + rest]
            name = unit + info["_orig_name"]
            shapes = {name: info["_orig_size"]}
            if name in metadata["flatten_info"]:
                names, sizes, _ = metadata["flatten_info"][name]
                shapes = {unit + inner: shape for inner, shape in zip(names, sizes)}
            shards, offset = [rank["model"][key] for rank in ranks], 0
            for name, shape in shapes.items():
                tensors[name] = pieces.from_flat(name, shape, pieces.stretch(shards, offset, math.prod(shape)))
                offset += math.prod(shape)
        return tensors
