"""optimum-neuron's real trainer and consolidation on real torch-xla, with stand-ins for AWS's packages."""

import os

import pytest
import torch
from support import assert_same_tensors, refusal

import hfsavefix
from hfsavefix.selftest.setups import Setup, version

pytestmark = pytest.mark.stacks("neuron")
RELEASE = version("optimum-neuron")
TENSOR_PARALLEL = Setup("neuron", args={"tensor_parallel_size": 2})


def save_pretrained_directly(setup, base):
    from hfsavefix.selftest import neuron_scripts

    hfsavefix.apply()
    model = neuron_scripts.build(setup, base).model
    before = [id(parameter) for parameter in model.parameters()]
    model.save_pretrained("saved")
    assert [id(parameter) for parameter in model.parameters()] == before


@pytest.mark.skipif(RELEASE < (0, 0, 23), reason="save_pretrained is patched from optimum-neuron 0.0.23")
def test_save_pretrained_keeps_the_parameters_that_the_optimizer_holds(lab):
    lab.run(save_pretrained_directly, Setup("neuron"))
    assert_same_tensors(lab.folder / "saved", lab.base(Setup("neuron")))


def save_shards(setup, base, own_disk=False):
    """AWS's parallel layers cannot run here, so the weights are cut by hand, as those layers would hold them."""
    from hfsavefix.selftest import neuron_scripts

    hfsavefix.apply()
    rank = int(os.environ["HFSAVEFIX_RANK"])
    trainer = neuron_scripts.build(setup, base)
    model = trainer.model
    for name, parameter in model.named_parameters():
        if "q_proj" in name or "o_proj" in name:
            parameter.tensor_model_parallel, parameter.partition_dim = True, int("o_proj" in name)
            parameter.partition_stride, parameter.num_partitions = 1, 2
            parameter.data = parameter.data.chunk(2, parameter.partition_dim)[rank].clone()
    if RELEASE >= (0, 3):
        from optimum.neuron.models.training.modeling_utils import NeuronModelMixin

        model.trn_config, model.parameters_for_current_stage = trainer.trn_config, dict(model.named_parameters())
        model.save_pretrained = NeuronModelMixin.save_pretrained.__get__(model)
    else:
        from neuronx_distributed.parallel_layers import ColumnParallelLinear

        model.model.layers[0].__class__ = type("Layer", (torch.nn.Module, ColumnParallelLinear), {})
        model._gqa_qkv_metadata = {"original_names_to_gqa_qkv_names": {}, "output_projections_names": set()}
        trainer.args.mp_plugin.parallelize_embeddings = False
    if own_disk:
        return refusal(lambda: trainer.save_model(f"node{rank}"))
    return trainer.save_model("saved")


needs_tensor_parallel = pytest.mark.skipif(RELEASE < (0, 0, 23), reason="the stand-in writes 0.0.23's shard layout")


@needs_tensor_parallel
def test_a_tensor_parallel_save_ends_in_a_folder_that_loads(lab):
    lab.run(save_shards, TENSOR_PARALLEL)
    assert_same_tensors(lab.folder / "saved", lab.base(TENSOR_PARALLEL))
    assert len(list(lab.folder.glob("saved/shards/model/*.pt"))) == 2


@needs_tensor_parallel
def test_shards_on_another_disk_are_kept_and_the_error_gives_the_command(lab):
    for message in lab.run(save_shards, TENSOR_PARALLEL, own_disk=True).results:
        assert "sees 1 of 2 shards" in message and "optimum-cli neuron consolidate" in message
    assert len(list(lab.folder.glob("node*/shards/model/*.pt"))) == 2
    assert not list(lab.folder.glob("node*/*.safetensors"))
