"""The readers, on truncated and altered copies of real files: a result or a SaveError, quickly, in little memory."""

import contextlib
import json
import os
import pickle
import resource
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import CHECKPOINTS, SINGLE, trained

import hfsavefix
from hfsavefix import SaveError
from hfsavefix.formats import folder as folders
from hfsavefix.formats import pickles, torch_zip
from hfsavefix.formats.tensors import Spec
from hfsavefix.model.inventory import Inventory
from hfsavefix.model.tensors import Weight
from hfsavefix.offline import choosing
from hfsavefix.options import Options
from hfsavefix.saving import engine
from hfsavefix.saving.request import SaveRequest
from hfsavefix.selftest.setups import Setup

SEEDED = settings(max_examples=120, derandomize=True, deadline=None, database=None)


@contextlib.contextmanager
def memory_cap(extra=2**28):
    limits = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + extra, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def checkpoint(setup, base):
    trained(setup, base, **CHECKPOINTS, max_steps=1)


@pytest.mark.parametrize(
    ("setup", "file"),
    [
        (SINGLE, "model.safetensors"),
        (Setup("fsdp1"), "pytorch_model_fsdp_0/.metadata"),
        (Setup("fsdp1"), "pytorch_model_fsdp_0/__1_0.distcp"),
        (Setup("zero3"), "global_step1/zero_pp_rank_0_mp_rank_00_model_states.pt"),
        pytest.param(Setup("zero3"), "global_step1/zero_pp_rank_0_mp_rank_00_optim_states.pt", marks=pytest.mark.slow),
        pytest.param(Setup("zero2"), "global_step1/mp_rank_00_model_states.pt", marks=pytest.mark.slow),
    ],
    ids=lambda value: value.rpartition("/")[2] if isinstance(value, str) else value.backend,
)
def test_altered_checkpoints(lab, setup, file):
    lab.run(checkpoint, setup)
    folder = lab.folder / "run/checkpoint-1"
    if setup.backend == "zero2":
        (folder / "model.safetensors").unlink()
    original = (folder / file).read_bytes()
    # Structure lies at both ends of these files.
    places = st.integers(0, min(len(original), 5000) - 1) | st.integers(len(original) - 1000, len(original) - 1)

    @SEEDED
    @given(st.lists(st.tuples(places, st.binary(min_size=1, max_size=4)), max_size=2), st.none() | places)
    def reads_or_refuses(changes, cut):
        content = bytearray(original)
        for place, replacement in changes:
            content[place : place + len(replacement)] = replacement
        (folder / file).write_bytes(content[:cut])
        try:
            with memory_cap():
                for tensor in choosing.find(folder).tensors.values():
                    assert tensor.read().shape == tensor.spec.shape
        except SaveError as error:
            assert str(folder) in str(error) or "shards are missing" in str(error)
            assert changes or cut is not None
        else:
            assert cut is None

    reads_or_refuses()


DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool])
SHAPES = st.lists(st.integers(0, 3), max_size=3)


@SEEDED
@given(st.lists(st.tuples(SHAPES, DTYPES, st.booleans()), min_size=1, max_size=6), st.integers(1, 200))
def test_our_files_and_the_libraries_agree(tmp_path_factory, kinds, max_shard_bytes):
    folder, state = tmp_path_factory.mktemp("files"), {}
    for number, (shape, dtype, transposed) in enumerate(kinds):
        tensor = torch.arange(torch.Size(shape).numel()).view(shape).to(dtype)
        state[f"t{number}"] = tensor.transpose(0, -1) if transposed and shape else tensor
    weights = {name: Weight(Spec.of(tensor), tensor) for name, tensor in state.items()}
    inventory = Inventory(weights, state=[], as_named=list(state))
    engine.save(SaveRequest(inventory, folder, Options(max_shard_bytes=max_shard_bytes), lambda *_: None))
    loaded = {}
    for path in folder.glob("*.safetensors"):
        loaded |= safetensors.torch.load_file(path)
    torch.testing.assert_close(loaded, state, atol=0, rtol=0)

    torch.save(state, folder / "pytorch_model.bin")
    for entry in (folders.entry_point(folder), folder / "pytorch_model.bin"):
        ours = {name: stored.read() for name, stored in folders.read_weights(entry).items()}
        torch.testing.assert_close(ours, state, atol=0, rtol=0)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_pickle_cannot_call_anything(tmp_path):
    torch.save({"weight": MakesAFolder(tmp_path / "made")}, tmp_path / "pytorch_model.bin")
    with pytest.raises(SaveError, match=r"mkdir.*allow-list"):
        torch_zip.read(tmp_path / "pytorch_model.bin")
    (tmp_path / "pytorch_model.bin").unlink()
    (tmp_path / ".metadata").write_bytes(pickle.dumps(MakesAFolder(tmp_path / "made")))
    with pytest.raises(SaveError, match="allow-list"):
        hfsavefix.recover(tmp_path, tmp_path / "out")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "opcode", [pickle.BYTEARRAY8, pickle.BINBYTES8, pickle.FRAME, pickle.NONE + pickle.LONG_BINPUT]
)
def test_a_pickle_cannot_claim_memory(tmp_path, opcode):
    with memory_cap(), pytest.raises(SaveError) as caught:
        pickles.loads(b"\x80\x05" + opcode + (2**31 - 1).to_bytes(8, "little") + b".", tmp_path)
    assert "MemoryError" not in str(caught.value)


@pytest.mark.parametrize("target", ["../outside.safetensors", "/outside.safetensors", 7])
def test_an_index_may_not_point_outside_its_folder(lab, target):
    folder = shutil.copytree(lab.base(SINGLE), lab.folder / "model")
    (folder / "model.safetensors").rename(lab.folder / "outside.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"lm_head.weight": target}}))
    assert "points outside" in hfsavefix.check(folder).problems[0].message
    with pytest.raises(SaveError, match="points outside"):
        hfsavefix.recover(folder, lab.folder / "out")


def test_a_header_may_not_claim_more_than_the_file_holds(tmp_path):
    header = json.dumps({"x": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}}).encode()
    for length in (len(header), 2**50):
        (tmp_path / "model.safetensors").write_bytes(length.to_bytes(8, "little") + header)
        with memory_cap(), pytest.raises(SaveError, match="truncated"):
            choosing.find(tmp_path)
