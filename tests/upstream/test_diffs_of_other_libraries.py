"""The diffs for PEFT, DeepSpeed and accelerate, on the cases that their own tests are too small for."""

import os

import pytest
import torch
from support import diffs
from support.diffs import SERIES

from hfsavefix.selftest.setups import Setup

pytestmark = [pytest.mark.slow, pytest.mark.stacks("4.39")]


def needs(upstream):
    found = any(series.startswith(upstream) for series in SERIES)
    return pytest.mark.skipif(not found, reason=f"no {upstream} series for this stack")


def run(launcher, script, folder, backend, **arguments):
    setup = Setup(backend)
    if setup.unavailable():
        pytest.skip(setup.unavailable())
    return launcher.call(f"{__name__}:{script.__name__}", folder, setup, timeout=90, **arguments).checked().results


def start(setup):
    from accelerate import PartialState

    diffs.use_the_cpu(setup)
    return PartialState()


def shard(model, **options):
    from torch.distributed.fsdp import FullyShardedDataParallel

    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)


# PEFT

# The config's class, and its arguments.
TUNERS = {
    "lora": ("LoraConfig", {"r": 2}),
    "dora": ("LoraConfig", {"r": 2, "use_dora": True}),
    "lora with biases": ("LoraConfig", {"r": 2, "bias": "all", "lora_bias": True}),
    "lora on an embedding": ("LoraConfig", {"r": 2, "target_modules": ["embed"]}),
    "modules_to_save": ("LoraConfig", {"r": 2, "modules_to_save": ["head"]}),
    "trainable tokens": ("LoraConfig", {"r": 2, "trainable_token_indices": {"embed": [1, 2]}}),
    "adalora": ("AdaLoraConfig", {"total_step": 1}),
    "ia3": ("IA3Config", {"feedforward_modules": ["second"]}),
    "loha": ("LoHaConfig", {"r": 2}),
    "lokr": ("LoKrConfig", {"r": 2}),
    "oft": ("OFTConfig", {"oft_block_size": 4}),
    "ln tuning": ("LNTuningConfig", {}),
    "vera": ("VeraConfig", {"r": 2}),
    "pvera": ("PveraConfig", {"r": 2}),
    "vblora": ("VBLoRAConfig", {"r": 2, "vector_length": 4, "num_vectors": 4}),
    "randlora": ("RandLoraConfig", {"r": 2}),
    "tinylora": ("TinyLoraConfig", {"r": 2}),
    "unilora": ("UniLoraConfig", {"r": 2, "theta_d_length": 8}),
    "frod": ("FrodConfig", {}),
    "peanut": ("PeanutConfig", {"r": 2}),
    "shira": ("ShiraConfig", {"r": 2}),
}


class Head(torch.nn.Linear):
    count = 0

    def get_extra_state(self):
        return torch.tensor(self.count)

    def set_extra_state(self, state):
        self.count = int(state)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(8, 8)
        self.first, self.second, self.head = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8), Head(8, 8)

    def forward(self, tokens):
        return self.head(self.second(self.first(self.embed(tokens))))


def tuned(tuner, moved):
    import peft

    torch.manual_seed(0)
    config, arguments = TUNERS[tuner]
    model = peft.get_peft_model(Net(), getattr(peft, config)(**{"target_modules": ["first", "second"], **arguments}))
    for parameter in model.parameters():
        if moved and parameter.requires_grad:
            parameter.data += torch.rand_like(parameter)
    if moved and tuner == "modules_to_save":
        model.head.modules_to_save["default"].count = 7
    return model.eval()


def is_a_trainable_leaf(module):
    """PEFT's own policy gives each of these an FSDP unit."""
    return not list(module.children()) and getattr(getattr(module, "weight", None), "requires_grad", False)


def load_adapters(setup, tuners, own_units, use_orig_params):
    """As accelerate does with a full state dict. Returns what went wrong on this rank, by tuner."""
    from peft import get_peft_model_state_dict, set_peft_model_state_dict
    from torch.distributed import fsdp

    start(setup)
    policy = fsdp.wrap.CustomPolicy(is_a_trainable_leaf) if own_units else None
    full = fsdp.StateDictType.FULL_STATE_DICT, fsdp.FullStateDictConfig(rank0_only=True)
    faults = {}
    for tuner in tuners:
        plain = tuned(tuner, moved=True)
        adapter = {key: value.clone() for key, value in get_peft_model_state_dict(plain).items()}
        model = tuned(tuner, moved=False)
        if not own_units and not use_orig_params:
            model.requires_grad_(True)  # a flat parameter cannot be partly frozen
        model = shard(model, auto_wrap_policy=policy, use_orig_params=use_orig_params)
        with fsdp.FullyShardedDataParallel.state_dict_type(model, *full):
            if unexpected := set_peft_model_state_dict(model, adapter).unexpected_keys:
                faults[tuner] = f"not loaded: {unexpected}"
        whole = model.state_dict()  # every rank's shard
        if wrong := [key for key, value in plain.state_dict().items() if not torch.equal(whole[key], value)]:
            faults.setdefault(tuner, f"wrong values: {wrong}")
    return faults


@needs("peft")
@pytest.mark.parametrize(
    ("tuners", "own_units", "use_orig_params"),
    [
        (list(TUNERS), False, True),
        (["lora", "dora", "modules_to_save", "trainable tokens", "vera"], True, True),
        (["lora", "dora", "modules_to_save"], True, False),  # the others would mix frozen and trainable in one unit
        (["lora", "dora"], False, False),
    ],
    ids=["one unit", "a unit per trainable module", "flat parameters", "one flat parameter"],
)
def test_every_rank_loads_its_shard_of_an_adapter(patched, tmp_path, tuners, own_units, use_orig_params):
    arguments = {"tuners": tuners, "own_units": own_units, "use_orig_params": use_orig_params}
    assert run(patched, load_adapters, tmp_path, "fsdp1", **arguments) == [{}, {}]


# DeepSpeed

ZERO_CASES = [(stage, excluded) for stage in (1, 2, 3) for excluded in (False, True)]


class PartlyFrozen(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.tied, self.trained, self.left_out = (torch.nn.Linear(4, 4) for _ in range(4))
        self.tied.weight = self.frozen.requires_grad_(False).weight
        self.register_buffer("count", torch.tensor(3))

    def get_extra_state(self):  # in the state dict, but neither a parameter nor a buffer
        return torch.ones(2)


def write_zero_checkpoints(setup):
    import deepspeed

    for stage, excluded in ZERO_CASES:
        torch.manual_seed(0)
        model = PartlyFrozen()
        optimizer = torch.optim.Adam([*model.trained.parameters(), model.tied.bias])
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage}}
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        engine.save_checkpoint(f"{stage}-{excluded}", exclude_frozen_parameters=excluded)

    # The second names of a repeated module hold bf16 copies, which must not load over the fp32 weights.
    layer = torch.nn.Linear(8, 8)
    model = torch.nn.Sequential(layer, torch.nn.Tanh(), layer)
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 1}, "bf16": {"enabled": True}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=config)
    engine.save_checkpoint("repeated")


def convert_zero_checkpoints(setup, output):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as convert

    converted = {(stage, excluded): convert(f"{stage}-{excluded}") for stage, excluded in ZERO_CASES}
    converted["excluded when converting"] = convert("1-False", exclude_frozen_parameters=True)
    converted["a repeated module"] = convert("repeated")
    torch.save(converted, output)


@needs("deepspeed")
def test_zero_to_fp32_changes_at_stage_1_only(launcher, patched, tmp_path):
    run(launcher, write_zero_checkpoints, tmp_path, "zero1")
    for on, output in ((launcher, "stock.pt"), (patched, "diff.pt")):
        on.call(f"{__name__}:convert_zero_checkpoints", tmp_path, diffs.SINGLE, output=output).checked()
    stock, diff = (torch.load(tmp_path / output, weights_only=True) for output in ("stock.pt", "diff.pt"))

    torch.manual_seed(0)
    whole = PartlyFrozen().state_dict()
    frozen = {"frozen.weight", "frozen.bias", "tied.weight"}
    assert not frozen & stock[1, False].keys()
    expected = {**stock, (1, False): whole, (1, True): {key: whole[key] for key in whole.keys() - frozen}}
    for case, tensors in expected.items():
        assert diff[case].keys() == tensors.keys(), case
        torch.testing.assert_close(dict(diff[case]), dict(tensors), atol=0, rtol=0)


# accelerate


def unwrap_compiled_models(setup):
    from accelerate import Accelerator, FullyShardedDataParallelPlugin, utils

    diffs.use_the_cpu(setup)
    os.environ["FSDP_SYNC_MODULE_STATES"] = "false"  # which accelerate 0.28 prefers to the argument
    check_compiled_keys(Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin()))

    def blocks():
        return torch.nn.Sequential(torch.nn.ModuleList([torch.nn.Linear(4, 4)]), torch.nn.Linear(4, 4))

    cases = [(torch.compile, shard, blocks())]
    if hasattr(utils, "compile_regions"):  # which on stock cannot take an FSDP1 model that has repeated blocks
        cases += [
            (utils.compile_regions, shard, torch.nn.Linear(4, 4)),
            (utils.compile_regions, torch.nn.parallel.DistributedDataParallel, blocks()),
        ]
    for compile_it, wrap, bare in cases:
        compiled = compile_it(wrap(bare), backend="eager")
        before = list(compiled.named_modules())
        for _ in range(2):
            assert utils.extract_model_from_parallel(compiled)._orig_mod is bare
        assert list(compiled.named_modules()) == before

    compiled = torch.compile(shard(blocks()[1], use_orig_params=True), backend="eager")
    compiled.register_forward_hook(lambda *_: "hooked")
    assert utils.extract_model_from_parallel(compiled)(torch.ones(4)) == "hooked"

    # On stock, attributes reach a compiled DDP model's own once it has been unwrapped.
    bare = blocks()
    bare.config = "config"
    compiled = torch.compile(torch.nn.parallel.DistributedDataParallel(bare), backend="eager")
    assert utils.extract_model_from_parallel(compiled) is compiled
    assert compiled.config == "config"


def check_compiled_keys(accelerator):
    import peft

    compiled = torch.compile(shard(torch.nn.Linear(4, 4, bias=False), use_orig_params=True), backend="eager")
    keys = [list(accelerator.get_state_dict(compiled, unwrap=unwrap)) for unwrap in (True, False)]
    compiled = torch.compile(shard(tuned("lora", moved=False), use_orig_params=True), backend="eager")
    whole = accelerator.get_state_dict(compiled)
    if accelerator.is_main_process:
        assert keys == [["weight"], ["_orig_mod.weight"]], keys
        adapter = peft.get_peft_model_state_dict(accelerator.unwrap_model(compiled), state_dict=whole)
        assert [key.split(".")[0] for key in adapter] == ["_orig_mod"] * 4


@needs("accelerate")
def test_unwrapping_keeps_fsdp_and_is_otherwise_as_stock(patched, tmp_path):
    run(patched, unwrap_compiled_models, tmp_path, "fsdp1")


class RefusesIdleSteps(torch.optim.AdamW):
    """Like a schedule-free optimizer, it refuses a step that is taken only to give it a state."""

    def step(self, closure=None):
        assert self.param_groups[0]["lr"] > 0
        return super().step(closure)


def train_or_resume(setup, resume):
    """Returns the weights at the checkpoint and after the step that follows it, by case."""
    from accelerate import Accelerator, FullyShardedDataParallelPlugin
    from accelerate.utils import load_fsdp_model, load_fsdp_optimizer, save_fsdp_model, save_fsdp_optimizer
    from transformers.optimization import Adafactor

    diffs.use_the_cpu(setup)
    diffs.stop_tracing()
    plugin = FullyShardedDataParallelPlugin(fsdp_version=1, state_dict_type="SHARDED_STATE_DICT")
    accelerator = Accelerator(fsdp_plugin=plugin)
    weights = {}
    optimizers = {"no state": torch.optim.SGD, "ignores lr": lambda weights, lr: Adafactor(weights, weight_decay=0.1)}
    optimizers["refuses an idle step"] = RefusesIdleSteps
    for case in ("original parameters", "flat parameters", "compiled", *optimizers):
        torch.manual_seed(0)
        model = torch.nn.Linear(8, 8)
        model.unused = torch.nn.Parameter(torch.ones(8))
        model = shard(model, use_orig_params=case not in ("flat parameters", "ignores lr"))
        model = torch.compile(model, backend="eager") if case == "compiled" else model
        optimizer = optimizers.get(case, torch.optim.AdamW)(model.parameters(), lr=0.1)
        if resume:
            load_fsdp_model(plugin, accelerator, model, case)
            load_fsdp_optimizer(plugin, accelerator, optimizer, model, case)
        else:
            step(model, optimizer)
            save_fsdp_model(plugin, accelerator, model, case)
            save_fsdp_optimizer(plugin, accelerator, optimizer, model, case)
        weights[case] = [parameter.tolist() for parameter in model.parameters()]
        step(model, optimizer)
        weights[case] += [parameter.tolist() for parameter in model.parameters()]
    return weights


def step(model, optimizer):
    model(torch.ones(2, 8)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


@needs("accelerate/1")
def test_an_optimizer_that_stock_saved_resumes_exactly(launcher, patched, tmp_path):
    expected = run(launcher, train_or_resume, tmp_path, "fsdp1", resume=False)
    assert run(patched, train_or_resume, tmp_path, "fsdp1", resume=True) == expected
