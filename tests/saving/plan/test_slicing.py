"""Fused experts are converted in slices, and give what transformers' own conversion does."""

import pytest
import torch
import transformers
from support import TRANSFORMERS, assert_same_tensors

import hfsavefix
from hfsavefix.model import inventory as inventories
from hfsavefix.model.tensors import Taken
from hfsavefix.options import Options
from hfsavefix.saving.plan import planning
from hfsavefix.selftest import models

pytestmark = pytest.mark.skipif(TRANSFORMERS < (5,), reason="transformers 4 converts nothing")


def mixtral(operations):
    """Returns a Mixtral whose `gate_up_proj` was loaded with these operations, if any."""
    from transformers import core_model_loading as loading

    model = models.create("experts")
    if operations:
        made = [getattr(loading, name)(*arguments) for name, *arguments in operations]
        model._weight_conversions = [loading.WeightConverter("experts.fused", "experts.gate_up_proj", made)]
    return model


@pytest.mark.parametrize(
    ("operations", "is_sliced"),
    [([], True), ([("Transpose", 1, 2)], True), ([("Transpose", 0, 2)], False), ([("Interleave", 1)], False)],
    ids=["split", "transposed", "transposed across experts", "interleaved"],
)
@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_the_files_hold_what_stock_writes(tmp_path, monkeypatch, operations, is_sliced, dtype):
    monkeypatch.setattr(planning, "BATCH_BYTES", 1000)
    model = mixtral(operations)
    with torch.inference_mode():
        hfsavefix.save(model, tmp_path / "ours", max_shard_size="20KB", dtype=dtype)
        listed = inventories.take(model, Taken())
        plan = planning.streamed(listed, Options(), "model.safetensors", {name: name for name in listed.state}, 3)
    transformers.PreTrainedModel.save_pretrained(model.to(getattr(torch, dtype or "float32")), tmp_path / "stock")
    assert_same_tensors(tmp_path / "ours", tmp_path / "stock")
    assert any(step.convert for share in plan.shares for step in share.steps) != is_sliced
    if not operations:  # no writer fetches another's experts
        fetched = sum(piece.spec.numel for share in plan.shares for batch in share.batches for piece in batch)
        assert fetched == model.num_parameters()
