"""Which GPUs a scenario's processes are shown. None is used, so this runs without them."""

import contextlib

import pytest

from hfsavefix.selftest.launcher import Launcher


@pytest.mark.slow
def test_a_single_process_is_shown_only_the_first_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    with contextlib.closing(Launcher(gpus=True)) as launcher:
        assert launcher.call("os:getenv", tmp_path, key="CUDA_VISIBLE_DEVICES").checked().results == ["3"]
