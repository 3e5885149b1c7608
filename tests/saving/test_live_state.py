"""A save reads the live state as it is, changes none of it, and takes no call for what it is not."""

import contextlib
import gc
import itertools
import os
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from saving.test_push import Hub, hub  # noqa: F401
from support import CHECKPOINTS, SINGLE, Lab, assert_same_tensors, named, tensors, trained

import hfsavefix
from hfsavefix.selftest import models, training
from hfsavefix.selftest.setups import Setup, version

pytestmark = pytest.mark.slow
FSDP1, FSDP2, ZERO3 = Setup("fsdp1"), Setup("fsdp2"), Setup("zero3")
PACKAGE = os.path.dirname(hfsavefix.__file__) + os.sep
FILTERING = {f.__code__ for f in (warnings.catch_warnings.__enter__, warnings.simplefilter, warnings.filterwarnings)}


def switches():
    logging = transformers.utils.logging
    return {
        "collector": (gc.isenabled(), gc.get_threshold()),
        "verbosity": logging.get_verbosity(),
        "progress bars": logging.is_progress_bar_enabled(),
    }


@contextlib.contextmanager
def watching(trainer, report):
    """Look at the live state every few calls, on every thread, as a signal handler might."""
    places = {"trainer": vars(trainer), "args": vars(trainer.args)}
    for path, module in trainer.model.named_modules():
        places[f"model.{path}"] = vars(module)
        for name in ("_parameters", "_buffers", "_modules"):
            places[f"model.{path}.{name}"] = vars(module)[name]
        for name in ("config", "generation_config"):
            if vars(module).get(name) is not None:
                places[f"the {name}"] = vars(vars(module)[name])
    for name, config in getattr(trainer.model, "peft_config", {}).items():
        places[f"the adapter config {name}"] = vars(config)
    before = {label: dict(place.items()) for label, place in places.items()}
    identities = {label: list(map(id, place.values())) for label, place in before.items()}
    switched, calls, absent = switches(), itertools.count(), object()

    def look():
        report["looks"] += 1
        report["changed"].update(name for name, value in switches().items() if value != switched[name])
        for label, place in places.items():
            if list(map(id, place.values())) != identities[label]:
                now = dict(place.items())
                for name in now.keys() | before[label].keys():
                    old, new = before[label].get(name, absent), now.get(name, absent)
                    if old is not new and not (isinstance(old, (str, int, float, list)) and repr(old) == repr(new)):
                        report["changed"].add(f"{label}: {name}")

    def profile(frame, event, argument):
        if event != "call":
            return
        # By the caller, not by the list: upstream filters warnings briefly too, as it does on stock.
        if frame.f_code in FILTERING and frame.f_back.f_code.co_filename.startswith(PACKAGE):
            report["changed"].add("warnings.filters")
        if next(calls) % 50 == 0:
            look()

    threading.setprofile(profile)
    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    look()


def save_while_watched(setup, base, how):
    report = {"looks": 0, "changed": set()}

    class Watched(transformers.Trainer):
        def save_model(self, *args, **kwargs):
            with watching(self, report):
                super().save_model(*args, **kwargs)

    class Remembers(Watched):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, state_dict)
            self.saves = getattr(self, "saves", 0) + 1

    hfsavefix.apply()
    checkpoints = {"save_strategy": "steps", "save_steps": training.STEPS} if how == "checkpoint" else {}
    trainer_class = Remembers if how == "override" else Watched
    trainer = trained(setup, base, trainer_class=trainer_class, tokenizer=models.tokenizer(), **checkpoints)
    if how == "bad generation config":
        trainer.model.generation_config.temperature = 0.5
    if how == "_save":
        with watching(trainer, report):
            trainer._save("saved")
    elif how != "checkpoint":
        trainer.save_model("saved")
    return report["looks"], sorted(report["changed"]), getattr(trainer, "saves", None)


@pytest.mark.parametrize(
    ("setup", "how"),
    [
        pytest.param(SINGLE, "save_model", id="single"),
        pytest.param(Setup("single", ranks=1, tuning="lora"), "save_model", id="lora"),
        *(pytest.param(SINGLE, how, id=how) for how in ("bad generation config", "override", "_save")),
        pytest.param(FSDP1, "save_model", id="fsdp1"),
        pytest.param(FSDP1, "override", id="fsdp1-override"),
        pytest.param(Setup("zero3", tuning="lora"), "save_model", id="zero3-lora"),
        pytest.param(ZERO3, "save_model", id="zero3"),
        pytest.param(FSDP1, "checkpoint", id="fsdp1-checkpoint"),
        pytest.param(ZERO3, "checkpoint", id="zero3-checkpoint"),
    ],
)
def test_a_save_changes_only_what_stock_does_even_for_a_moment(lab, setup, how):
    run = lab.run(save_while_watched, setup, how=how)
    looks, _, saves = run.results[0]
    assert looks > 20
    allowed = {"the config: dtype", "the config: torch_dtype"}  # upstream's writer sets these
    allowed |= {"trainer: saves"} if how == "override" else set()
    allowed |= {"the adapter config default: inference_mode"} if setup.backend == "single" else set()  # and PEFT's
    assert not {name for _, changed, _ in run.results for name in changed} - allowed
    assert saves == (1 if how == "override" else None)
    if how == "checkpoint":
        assert (lab.folder / "run/checkpoint-2/config.json").exists()
    else:
        assert_close_to(lab.folder / "saved", tensors(lab.reference(setup)))


def assert_close_to(folder, expected):
    torch.testing.assert_close(tensors(folder), expected, atol=2e-5, rtol=0)


def save_assigned_weights(setup, base, how):
    from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

    hfsavefix.apply()
    trainer = trained(setup, base)
    model = trainer.model_wrapped
    assert isinstance(model, FullyShardedDataParallel)
    if how == "assign":
        for parameter in model.parameters():
            parameter.data = parameter.data * 0.5 + 1
    else:
        with FullyShardedDataParallel.summon_full_params(model):
            for parameter in model.parameters():
                parameter.data.mul_(0.5).add_(1)
            if how == "inside summon":
                trainer.save_model("saved")
    if how != "inside summon":
        trainer.save_model("saved")
    with FullyShardedDataParallel.state_dict_type(model, StateDictType.FULL_STATE_DICT):
        state = model.state_dict()
    if dist.get_rank() == 0:
        torch.save(dict(state), "stock.pt")


def fsdp1(use_orig_params, **settings):
    return Setup("fsdp1", fsdp={"use_orig_params": use_orig_params, **settings})


@pytest.mark.parametrize(
    ("setup", "how"),
    [
        pytest.param(fsdp1("true"), "assign", id="original parameters"),
        pytest.param(fsdp1("false"), "assign", id="flat parameters"),
        pytest.param(fsdp1("true", strategy="no_shard"), "assign", id="no_shard, original parameters"),
        pytest.param(fsdp1("false", strategy="no_shard"), "assign", id="no_shard, flat parameters"),
        pytest.param(fsdp1("true"), "after summon", id="after summon_full_params"),
        pytest.param(fsdp1("true"), "inside summon", id="inside summon_full_params"),
    ],
)
def test_fsdp1_saves_the_weights_that_the_script_assigned(lab, setup, how):
    if setup.fsdp.get("strategy") == "no_shard" and version("torch") < (2, 3):
        pytest.skip("FSDP itself cannot write these back")
    lab.run(save_assigned_weights, setup, how=how)
    expected = {name: tensor * 0.5 + 1 for name, tensor in tensors(lab.reference(setup)).items()}
    torch.testing.assert_close(torch.load(lab.folder / "stock.pt", weights_only=True), expected, atol=2e-5, rtol=0)
    assert_close_to(lab.folder / "saved", expected)


def save_channels_last(setup, base):
    hfsavefix.apply()
    model = models.load(base, "full").to(memory_format=torch.channels_last)
    names = [name for name, parameter in model.named_parameters() if not parameter.is_contiguous()]
    trainer = trained(setup, base, model=model, learning_rate=0.0)
    assert training.is_sharded(trainer, base)
    trainer.save_model("saved")
    return names


@pytest.mark.parametrize(
    "setup", named({"fsdp1": Setup("fsdp1", model="resnet")}, {"3 ranks": Setup("fsdp1", ranks=3, model="resnet")})
)
def test_fsdp1_with_channels_last_weights(lab, setup):
    names = lab.run(save_channels_last, setup).results[0]
    saved, base = tensors(lab.folder / "saved"), tensors(lab.base(setup))
    assert names and saved.keys() == base.keys()
    for name in names:
        assert torch.equal(saved[name], base[name]), name


def save_other_placements(setup, base, how):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    hfsavefix.apply()
    trainer = training.build(setup, base)
    model = trainer.model
    if how == "columns":  # FSDP2 needs them to divide evenly
        options = {
            "mesh": init_device_mesh("cpu", (2,)),
            "shard_placement_fn": lambda p: Shard(1) if p.ndim == 2 and p.shape[1] % 2 == 0 else None,
        }
    else:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        options = {"mesh": mesh["dp"]}
        for layer in model.model.layers:
            plan = {"q_proj": ColwiseParallel(), "v_proj": ColwiseParallel(), "o_proj": RowwiseParallel()}
            parallelize_module(layer.self_attn, mesh["tp"], plan)
    for module in (*model.model.layers, model):
        fully_shard(module, **options)
    trainer.save_model("saved")
    return sorted({repr(placement) for parameter in model.parameters() for placement in parameter.placements})


@pytest.mark.skipif(version("torch") < (2, 6), reason="needs shard_placement_fn")
@pytest.mark.parametrize(
    ("ranks", "how", "placement"),
    [(2, "columns", "Shard(dim=1)"), (4, "over tensor parallelism", "_StridedShard")],
)
def test_fsdp2_with_other_placements(lab, ranks, how, placement):
    setup = Setup("fsdp2", ranks=ranks)
    placements = lab.run(save_other_placements, setup, timeout=60, how=how).results[0]
    assert any(found.startswith(placement) for found in placements), placements
    assert_same_tensors(lab.folder / "saved", lab.base(setup))


def pass_internal_call(setup, base):
    class SavesByItself(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            trainer.save_model("on_step_end", _internal_call=True)

        def on_save(self, args, state, control, **_):
            trainer.save_model("on_save", _internal_call=True)

    hfsavefix.apply()
    trainer = training.build(setup, base, **CHECKPOINTS)
    trainer.add_callback(SavesByItself())
    trainer.train()
    trainer.save_model("saved", _internal_call=True)
    trainer.save_model("mine/checkpoint-2", _internal_call=True)  # the name does not make it a checkpoint
    training.record_logits(trainer, setup)


@pytest.mark.parametrize("setup", named({"fsdp1": FSDP1}, {"zero3": ZERO3}))
def test_a_script_that_passes_internal_call_gets_the_full_model(lab, setup):
    lab.run(pass_internal_call, setup)
    lab.assert_right(setup)
    for folder in ("on_step_end", "on_save", "mine/checkpoint-2"):
        assert_same_tensors(lab.folder / folder, lab.folder / "saved")
    assert not list(lab.folder.glob("run/checkpoint-*/*.safetensors"))


def checkpoint_through_an_override(setup, base):
    class OwnCheckpoints(transformers.Trainer):
        def _save_checkpoint(self, *args, **kwargs):
            folder = f"run/checkpoint-{self.state.global_step}"
            os.makedirs(folder, exist_ok=True)
            self.save_model(folder, _internal_call=True)
            self._save_optimizer_and_scheduler(folder)

    hfsavefix.apply()
    trained(setup, base, trainer_class=OwnCheckpoints, **CHECKPOINTS)


@pytest.mark.parametrize("setup", named({"fsdp1": FSDP1}, {"zero3": ZERO3}))
def test_an_overridden_save_checkpoint_still_writes_shards(lab, setup):
    lab.run(checkpoint_through_an_override, setup)
    checkpoint = lab.folder / "run/checkpoint-2"
    assert not [*checkpoint.glob("*.safetensors"), *checkpoint.glob("pytorch_model.bin")]
    hfsavefix.recover(checkpoint, lab.folder / "recovered")
    assert_close_to(lab.folder / "recovered", tensors(lab.reference(setup)))


def train_in_two_threads(setup, base):
    both, switched = threading.Barrier(2, timeout=20), switches()

    class SavesWithTheOther(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            both.wait()
            trainers[args.output_dir].save_model(f"{args.output_dir}/saved")
            both.wait()

    hfsavefix.apply()
    trainers = {}
    for name, rate in (("still", 0.0), ("learning", models.LEARNING_RATE)):
        trainers[name] = training.build(setup, base, output_dir=name, learning_rate=rate, **CHECKPOINTS)
        trainers[name].add_callback(SavesWithTheOther())
    sys.setswitchinterval(1e-4)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda trainer: trainer.train(), trainers.values()))
    assert switches() == switched


def test_two_trainers_train_and_save_in_two_threads(lab):
    lab.run(train_in_two_threads, SINGLE, timeout=60)
    for folder in ("saved", "checkpoint-2"):
        assert_same_tensors(lab.folder / "still" / folder, lab.base(SINGLE))
        assert_close_to(lab.folder / "learning" / folder, tensors(lab.reference(SINGLE)))


def save_while_another_thread_trains(setup, base):
    is_training, has_saved = threading.Event(), threading.Event()

    class Pauses(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            is_training.set()
            has_saved.wait(30)

    hfsavefix.apply(timeout=15)
    trainer = trained(setup, base)
    training.record_logits(trainer, setup)
    other = training.build(setup, base, output_dir="other")
    other.add_callback(Pauses())
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(other.train)
        assert is_training.wait(30)
        time.sleep(4 * dist.get_rank())  # longer than a callback's second Trainer waits for the other ranks
        try:
            trainer.save_model("saved")
        finally:
            has_saved.set()
        running.result()


def test_a_trainer_is_not_taken_for_the_second_trainer_of_another_thread(lab):
    run = lab.run(save_while_another_thread_trains, FSDP1, timeout=60)
    assert "another Trainer" not in run.logs[0]
    lab.assert_right(FSDP1)


class SlowHub(Hub):
    """Holds an upload, after it has listed its files and before it reads them, until the script lets it go."""

    def do_POST(self):
        if "/preupload/" in self.path:
            (self.server.folder / "uploading").touch()
            wait_for(self.server.folder / "go", 8)
            (self.server.folder / "go").touch()
        super().do_POST()


def wait_for(path, seconds):
    deadline = time.monotonic() + seconds
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    return path.exists()


def save_during_an_upload(setup, base, into):
    go, was_held = Path("go").absolute(), []

    class DuringTheFirstUpload(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 2:
                assert wait_for(Path("uploading"), 20)
                if into == "output_dir":
                    threading.Timer(1.5, go.touch).start()
                    trainer.save_model(os.path.abspath(args.output_dir))

        def on_save(self, args, state, control, **_):
            if state.global_step == 2:
                was_held.append(not go.exists())
                go.touch()

    hfsavefix.apply()
    trainer = training.build(setup, base, push_to_hub=True, hub_model_id="user/model", **CHECKPOINTS)
    trainer.add_callback(DuringTheFirstUpload())
    trainer.train()
    return was_held


@pytest.mark.xdist_group("slow push")
@pytest.mark.parametrize("into", ["checkpoint", "output_dir"])
def test_only_a_save_into_the_folder_being_uploaded_waits_for_the_upload(hub, workspace, tmp_path, into):  # noqa: F811
    server, launcher = hub
    server.RequestHandlerClass, server.folder, server.commits = SlowHub, tmp_path, []
    lab = Lab(launcher, workspace, tmp_path)
    assert lab.run(save_during_an_upload, SINGLE, timeout=60, into=into).results[0] == [into == "checkpoint"]
    uploaded = next(commit["model.safetensors"] for commit in server.commits if "model.safetensors" in commit)
    assert uploaded == (tmp_path / "run/checkpoint-1/model.safetensors").read_bytes()
    assert_close_to(tmp_path / "run/checkpoint-2", tensors(lab.reference(SINGLE)))
    if into == "output_dir":
        assert_same_tensors(tmp_path / "run", tmp_path / "run/checkpoint-2")
