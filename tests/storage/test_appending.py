"""The weight files' bytes, written through the page cache and past it."""

import errno
import fcntl
import mmap
import os
import random
import re
import resource
import tempfile
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import EVERY_BACKEND, trained

import hfsavefix
from hfsavefix.selftest import training
from hfsavefix.storage import appending

BLOCK = 2 * mmap.PAGESIZE
pytestmark = pytest.mark.skipif(not appending.HUGE_PAGES.exists(), reason="needs Linux with huge pages")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(appending, "BLOCK_BYTES", BLOCK)


@pytest.fixture
def path(tmp_path):
    try:
        appending.DirectFile(tmp_path / "file").close()
    except OSError:
        pytest.skip("the temporary folder has no direct writes")
    return tmp_path / "file"


def noise(size):
    return random.Random(size).randbytes(size)


def write(file, pieces):
    try:
        for piece in pieces:
            file.write(piece)
    finally:
        file.close()


def kind_chosen_for(path):
    file = appending.create(path)
    file.close()
    return type(file)


def is_still_direct(file):
    return bool(fcntl.fcntl(file._descriptor, fcntl.F_GETFL) & os.O_DIRECT)


@pytest.mark.parametrize("kind", [appending.CachedFile, appending.DirectFile])
def test_the_file_holds_exactly_what_was_written(path, kind):
    @settings(max_examples=40, derandomize=True, deadline=None)
    @given(st.lists(st.integers(0, 6 * BLOCK), max_size=8))
    @example([BLOCK, 0, 9 * BLOCK])
    @example([BLOCK - 1, 1, 1])
    @example([2**20 + 1])
    def check(sizes):
        write(kind(path), map(noise, sizes))
        assert path.read_bytes() == b"".join(map(noise, sizes))

    check()


def test_the_callers_memory_may_be_reused_at_once(path):
    file, memory = appending.DirectFile(path), bytearray(BLOCK)
    for value in range(50):
        memory[:] = bytes([value]) * BLOCK
        file.write(memoryview(memory))
    assert is_still_direct(file)
    file.close()
    assert path.read_bytes() == b"".join(bytes([value]) * BLOCK for value in range(50))


def test_a_forked_child_does_not_inherit_the_buffers(path):
    file = appending.DirectFile(path)
    start = f"{file._block.ctypes.data:x}"
    regions = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:([^\n]*)", Path("/proc/self/smaps").read_text(), re.M | re.S)
    (flags,) = [flags for first, end, flags in regions if int(first, 16) <= int(start, 16) < int(end, 16)]
    file.close()
    assert "dc" in flags.split()  # do not copy on fork


def test_an_alignment_that_the_disk_refuses_costs_nothing(path, monkeypatch):
    monkeypatch.setattr(appending, "BLOCK_BYTES", 1001)
    write(appending.DirectFile(path), [noise(20_000)])
    assert path.read_bytes() == noise(20_000)


@pytest.mark.parametrize("room", [0, 100, BLOCK, BLOCK + BLOCK // 2, 9 * BLOCK + 1, 10 * BLOCK + 5])
def test_a_write_error_in_any_block_is_raised_with_its_cause(path, room):
    data, limit = noise(10 * BLOCK + 10), resource.getrlimit(resource.RLIMIT_FSIZE)
    descriptors = len(os.listdir("/proc/self/fd"))
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limit[1]))
    try:
        with pytest.raises(OSError, match=os.strerror(errno.EFBIG)):
            write(appending.DirectFile(path), [data])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert path.read_bytes() == data[:room]
    assert len(os.listdir("/proc/self/fd")) <= descriptors


@pytest.mark.parametrize("failing", range(7))
def test_an_error_that_happens_once_is_not_lost(path, monkeypatch, failing):
    calls, real = iter(range(100)), os.write

    def flaky(descriptor, data):
        if next(calls) == failing:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return real(descriptor, data)

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", flaky)
        with pytest.raises(OSError, match=os.strerror(errno.EIO)):
            write(appending.DirectFile(path), [noise(6 * BLOCK + 1)])


@pytest.mark.parametrize(
    ("setting", "kind"),
    [("always [madvise] never", appending.DirectFile), ("always madvise [never]", appending.CachedFile)],
)
def test_a_local_disk_is_written_directly_if_there_are_huge_pages(path, monkeypatch, setting, kind):
    if not appending._is_on_block_device(path.parent):
        pytest.skip("the temporary folder is not on a local disk")
    monkeypatch.setattr(appending, "HUGE_PAGES", path.with_name("setting"))
    appending.HUGE_PAGES.write_text(setting)
    assert kind_chosen_for(path) is kind


def test_a_mount_without_a_disk_goes_through_the_page_cache():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        assert kind_chosen_for(Path(folder, "file")) is appending.CachedFile


def save_in_small_blocks(setup, base):
    direct, put = [], appending.DirectFile._put

    def watched(file, block):
        put(file, block)
        direct.append(is_still_direct(file))
        return block

    appending.BLOCK_BYTES, appending.DirectFile._put = mmap.PAGESIZE, watched
    hfsavefix.apply(max_shard_size="30KB")
    trainer = trained(setup, base)
    trainer.save_model("saved")
    training.record_logits(trainer, setup)
    return sum(direct)


@pytest.mark.parametrize("setup", EVERY_BACKEND)
def test_a_model_of_many_direct_blocks_is_saved_right(lab, path, setup):
    if kind_chosen_for(path) is not appending.DirectFile:
        pytest.skip("the temporary folder is written through the page cache")
    direct_blocks = lab.run(save_in_small_blocks, setup).results[0]
    shards = list(lab.folder.glob("saved/*.safetensors"))
    assert len(shards) > 1
    assert direct_blocks == sum(shard.stat().st_size // mmap.PAGESIZE for shard in shards) > appending.BLOCKS
    lab.assert_right(setup)
