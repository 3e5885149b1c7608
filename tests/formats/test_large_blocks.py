"""On Lustre a block is 4 MiB, and Python's `open` reads a whole one after each seek."""

import builtins
import functools
import io
import sys

import psutil
import pytest
import torch
import torch.distributed.checkpoint as dcp

from hfsavefix.backends import dtensor
from hfsavefix.formats import torch_zip


@pytest.mark.skipif(sys.platform != "linux", reason="it counts the bytes that are read")
def test_a_header_and_a_tensor_cost_little_more_than_their_own_bytes(tmp_path, monkeypatch):
    path, saved = tmp_path / "shard.pt", {str(number): torch.randn(2**16) for number in range(64)}
    torch.save(saved, path)
    torch_zip.read(path)["0"].read()  # what that imports is not counted
    monkeypatch.setattr(builtins, "open", functools.partial(open, buffering=4 * 2**20))
    before = psutil.Process().io_counters().read_chars
    tensor = torch_zip.read(path)["7"].read()
    assert psutil.Process().io_counters().read_chars - before < 2 * tensor.nbytes
    assert torch.equal(tensor, saved["7"])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_headers_of_a_sharded_checkpoint_take_one_open_for_each_file(tmp_path, monkeypatch):
    saved = {"state": {str(number): torch.randn(4) for number in range(20)}, "step": 3}
    dcp.save(saved, storage_writer=dcp.FileSystemWriter(tmp_path, thread_count=2), no_dist=True)
    opened, open_file = [], io.FileIO
    monkeypatch.setattr(io, "FileIO", lambda path: opened.append(path) or open_file(path))
    read = dtensor.read_nested(tmp_path)
    assert sorted(opened) == sorted(tmp_path.glob("*.distcp"))
    assert read["step"] == 3 and torch.equal(read["state"]["7"].read(), saved["state"]["7"])
