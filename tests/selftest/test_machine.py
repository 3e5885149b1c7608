"""The block that a user pastes into an issue."""

import socket

import pytest
import torch

from hfsavefix.selftest import machine

pytestmark = [pytest.mark.slow, pytest.mark.stacks("4.39")]


def test_the_block_has_versions_and_both_saves_and_nothing_private(launcher, tmp_path):
    rows = [{"scenario": "one", "fixed": "right"}, {"scenario": "two", "fixed": "hangs"}]
    facts = machine.facts(launcher, tmp_path, gpus=0)
    assert facts["save"]["stock"]["seconds"] > 0 and facts["save"]["hfsavefix"]["seconds"] > 0
    block = machine.block(facts, rows, rows[1:])
    assert f"torch {torch.__version__.partition('+')[0]}" in block
    assert "2 ranks on CPU, over gloo" in block and "1 of 2 right; two: hangs" in block
    assert str(tmp_path) not in block and socket.gethostname() not in block.split()
