"""`recover` on folders as people have them: the result is the live model, or the call raises."""

# ruff: noqa: F811
import json
import os
import shlex
import shutil

import peft
import pytest
import safetensors.torch
import torch
import transformers
from support import assert_same_tensors, read_json, snapshot, tensors
from support.model_folders import adapted, codes, copy_of, cut, edit, llama, logits, lora, redate, rewrite, shelf  # noqa: F401

import hfsavefix
from hfsavefix import SaveError
from hfsavefix.selftest import models
from hfsavefix.storage import publish
from hfsavefix.storage.staging import Stage

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def saved(tmp_path):
    return tmp_path / "saved"


def state_dict_in(folder, model):
    """As FSDP's full checkpoint has it."""
    folder.mkdir(parents=True)
    torch.save(model.state_dict(), folder / "pytorch_model_fsdp.bin")
    return folder


ADAPTERS = {
    "tokens": lambda: {"config": lora(trainable_token_indices=[3, 5])},
    "resized": lambda: {"vocabulary": 105},
    "resized targets": lambda: {"config": lora(target_modules=["q_proj", "embed_tokens"]), "vocabulary": 105},
    "head": lambda: {"config": lora(modules_to_save=["lm_head"])},
    "dora": lambda: {"config": lora(use_dora=True)},
    "named": lambda: {"name": "mine"},
    "ia3": lambda: {"config": peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[])},
    "prompt": lambda: {"config": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)},
}


def live_adapter(shelf, tmp_path, kind):
    if kind == "tokens" and not hasattr(peft.LoraConfig, "trainable_token_indices"):
        pytest.skip("needs a newer PEFT")
    options = ADAPTERS[kind]()
    model = adapted(shelf / "single", **options)
    model.save_pretrained(tmp_path / "live", save_embedding_layers="vocabulary" in options)
    live = tmp_path / "live" / options.get("name", "")
    checkpoint = state_dict_in(tmp_path / "checkpoint-1", model)
    shutil.copy(live / "adapter_config.json", checkpoint)
    return checkpoint, live


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_has_all_that_peft_saves(shelf, tmp_path, saved, kind):
    checkpoint, live = live_adapter(shelf, tmp_path, kind)
    hfsavefix.recover(checkpoint, saved)
    found, expected = tensors(saved), tensors(live)
    if kind == "resized targets":  # PEFT leaves out the head, whose new rows would load as random ones
        assert len(found.pop("base_model.model.lm_head.weight")) == 105
        expected.pop("base_model.model.lm_head.weight", None)
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    report = hfsavefix.check(saved)
    assert report.ok and not report.notes, report


@pytest.mark.parametrize("kind", ["tokens", "resized", "resized targets", "head", "dora"])
def test_without_its_base_an_adapter_has_no_less(shelf, tmp_path, saved, kind):
    checkpoint, live = live_adapter(shelf, tmp_path, kind)
    edit(checkpoint / "adapter_config.json", base_model_name_or_path="nobody/nothing")
    hfsavefix.recover(checkpoint, saved)
    found, expected = tensors(saved), tensors(live)
    torch.testing.assert_close({name: found[name] for name in expected}, expected, atol=0, rtol=0)
    assert not codes(saved, base=shelf / "single")


def test_an_adapter_that_cannot_be_had_whole_is_refused(shelf, tmp_path, saved):
    checkpoint, _ = live_adapter(shelf, tmp_path, "head")
    edit(checkpoint / "adapter_config.json", modules_to_save=None)
    with pytest.raises(SaveError, match=r"also has .*lm_head"):
        hfsavefix.recover(checkpoint, saved)
    computed = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=8)
    model = adapted(shelf / "single", computed)
    model.peft_config["default"].save_pretrained(state_dict_in(tmp_path / "checkpoint-2", model))
    with pytest.raises(SaveError, match="prompt_encoder"):
        hfsavefix.recover(tmp_path / "checkpoint-2", saved)
    assert not saved.exists()


def test_an_adapter_in_a_users_wrapper_whose_checkpoint_lacks_the_resized_embeddings(shelf, tmp_path, saved, caplog):
    model = adapted(shelf / "single", vocabulary=105)
    model.save_pretrained(tmp_path / "checkpoint-1", save_embedding_layers=False)
    expected, tokenizer = tensors(tmp_path / "checkpoint-1"), models.tokenizer()
    tokenizer.add_tokens(["new"])
    tokenizer.save_pretrained(tmp_path / "checkpoint-1")
    (tmp_path / "checkpoint-1/adapter_model.safetensors").unlink()
    trainable = {f"net.{name}": tensor for name, tensor in model.named_parameters() if tensor.requires_grad}
    torch.save(trainable, tmp_path / "checkpoint-1/pytorch_model_fsdp.bin")
    hfsavefix.recover(tmp_path, saved)
    torch.testing.assert_close(tensors(saved), expected, atol=0, rtol=0)
    assert "no embeddings for them" in caplog.text


def test_a_model_with_its_own_save_pretrained_gets_tensors_that_it_does_not_build(tmp_path, saved, monkeypatch):
    """Granite Speech and CSM have one."""

    def save_pretrained(self, *args, **kwargs):
        transformers.PreTrainedModel.save_pretrained(self, *args, **kwargs)

    models.create("llama").save_pretrained(tmp_path / "source")
    weights = {**tensors(tmp_path / "source"), "draft.weight": torch.ones(2)}
    safetensors.torch.save_file(weights, tmp_path / "source/model.safetensors", {"format": "pt"})
    monkeypatch.setattr(transformers.LlamaForCausalLM, "save_pretrained", save_pretrained)
    hfsavefix.recover(tmp_path / "source/model.safetensors", saved)
    assert tensors(saved).keys() == weights.keys()


def test_a_named_adapter_in_its_subfolder(shelf, saved):
    hfsavefix.recover(shelf / "named adapter", saved)
    assert_same_tensors(saved, shelf / "named adapter/mine")


def test_everything_but_weights_and_training_state_is_carried_over(copy_of, tmp_path, saved):
    copy_of("parts", "checkpoint-3")
    source = copy_of("remote", "checkpoint-3")
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/tools.jinja").write_text("{{ tools }}")
    torch.save({"weight": torch.ones(2)}, source / "mm_projector.bin")
    expected = snapshot(source)
    for name in ("optimizer.pt", "rng_state_0.pth", "trainer_state.json", "runs/events", "model.ema.safetensors"):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("{}")
    hfsavefix.recover(source, saved)
    found = snapshot(saved)
    assert found.keys() == expected.keys() | {"hfsavefix.json"}
    assert [name for name in expected if found[name] != expected[name]] == ["model.safetensors"]
    cut(source / "2_Dense/model.safetensors")
    with pytest.raises(SaveError, match=r"2_Dense.*truncated"):
        hfsavefix.recover(source, tmp_path / "other")


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_only_what_the_model_needs_is_copied(copy_of, tmp_path, saved, caplog):
    source = copy_of("remote")
    with open(source / "helper.py", "a") as code:
        code.write('\nif False:\n    from .layers.norm import Norm\nFONT = "SimSun.ttf"\n')
    needed = ("LICENSE.txt", "assets/loss.png", "layers/norm.py", "SimSun.ttf", "custom_generate/generate.py")
    put(source, {"README.md": "![](assets/loss.png) See [the log](train.log).", **dict.fromkeys(needed, "")})
    put(source, dict.fromkeys(("preprocessor_config.json", "qformer_tokenizer/vocab.json"), "{}"))
    expected = snapshot(source).keys()
    private = ("secrets.env", "train.log", "train.py", "ds_config.json", "tokenizer_notes.txt", "assets/people.csv")
    put(source, dict.fromkeys((*private, "logs/config.json"), "{}"))
    put(tmp_path, {"elsewhere/vocab.txt": "the data", "elsewhere/NOTICE": "not ours"})
    (source / "data").symlink_to(tmp_path / "elsewhere")
    (source / "NOTICE").symlink_to(tmp_path / "elsewhere/NOTICE")
    hfsavefix.recover(source, saved)
    assert snapshot(saved).keys() == expected | {"hfsavefix.json"}
    (warning,) = [line for line in caplog.messages if "not copied" in line]
    assert set(warning.partition(": ")[2].split(", ")) == {*private, "logs/", "data", "NOTICE"}


def test_a_checkpoint_borrows_only_what_it_needs_from_its_run(copy_of, saved):
    run = copy_of("single")
    (run / "model.safetensors").unlink()
    put(run, {"secrets.env": "KEY=1"})
    state_dict_in(run / "checkpoint-1", llama())
    hfsavefix.recover(run, saved)
    assert (saved / "tokenizer.json").exists() and not (saved / "secrets.env").exists()


def test_the_parts_of_a_pipeline_are_copied(copy_of, saved):
    source = copy_of("single")
    index = {"_class_name": "Pipeline", "scheduler": ["diffusers", "DDIMScheduler"]}
    put(source, {"model_index.json": json.dumps(index), "scheduler/scheduler_config.json": "{}"})
    hfsavefix.recover(source, saved)
    assert snapshot(saved).keys() == snapshot(source).keys() | {"hfsavefix.json"}


def test_only_the_links_of_the_hub_cache_lead_out_of_the_folder(copy_of, tmp_path, saved):
    source = copy_of("parts", "snapshots/0123")
    expected = snapshot(source).keys() | {"hfsavefix.json"}
    (tmp_path / "blobs").mkdir()
    for number, name in enumerate(snapshot(source)):
        (source / name).symlink_to((source / name).rename(tmp_path / "blobs" / str(number)))
    hfsavefix.recover(source, saved)
    assert snapshot(saved).keys() == expected and not any(path.is_symlink() for path in saved.rglob("*"))
    (source / "2_Dense").symlink_to((source / "2_Dense").rename(tmp_path / "dense"))
    with pytest.raises(SaveError, match=r"2_Dense.*leads out.*cp -rL"):
        hfsavefix.recover(source, tmp_path / "other")
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize("overwrites", [False, True])
def test_no_mode_is_widened(copy_of, saved, overwrites):
    source = copy_of("parts")
    for path in source.rglob("*.*"):
        path.chmod(0o644)
    if overwrites:
        hfsavefix.recover(source, saved)
    modes = {"model.safetensors": 0o640, "tokenizer.json": 0o600, "2_Dense/model.safetensors": 0o600}
    for name, mode in modes.items():
        (source / name).chmod(mode)
    (source / "1_Pooling").chmod(0o700)
    hfsavefix.recover(source, saved, overwrite=True)
    modes |= {"1_Pooling/config.json": 0o600, "config.json": 0o644}
    umask = os.umask(0o022)
    os.umask(umask)
    assert {name: (saved / name).stat().st_mode & 0o777 for name in modes} == {n: m & ~umask for n, m in modes.items()}


@pytest.mark.slow
def test_a_real_sentence_transformer(shelf, tmp_path, saved):
    library = pytest.importorskip("sentence_transformers")
    parts = pytest.importorskip("sentence_transformers.models")
    modules = [parts.Transformer(str(shelf / "single")), parts.Pooling(16), parts.Dense(16, 4), parts.Normalize()]
    model = library.SentenceTransformer(modules=modules, device="cpu")
    model.save(str(tmp_path / "live"), create_model_card=False)
    assert not codes(tmp_path / "live")
    hfsavefix.recover(tmp_path / "live", saved)
    assert (library.SentenceTransformer(str(saved), device="cpu").encode("w3 w4") == model.encode("w3 w4")).all()


def train(run, steps, every):
    arguments = transformers.TrainingArguments(
        str(run), max_steps=steps, save_steps=every, learning_rate=0.1, report_to=[], use_cpu=True, disable_tqdm=True
    )
    trainer = transformers.Trainer(llama(), arguments, train_dataset=models.dataset("llama"))
    trainer.train()
    return trainer


@pytest.mark.slow
@pytest.mark.parametrize("save", [hfsavefix.save, transformers.Trainer.save_model], ids=["ours", "stock"])
def test_the_highest_recorded_step_wins(tmp_path, saved, save, caplog):
    run = tmp_path / "run"

    def recovered():
        places = set()
        for seed in range(2):
            redate(run, seed)
            places.add(hfsavefix.recover(run, saved, overwrite=True).parent.name)
        (place,) = places
        return place

    trainer = train(run, steps=3, every=2)
    shutil.rmtree(run / "checkpoint-3", ignore_errors=True)  # later releases also checkpoint the last step
    save(trainer, str(run))
    if save is not hfsavefix.save:  # nothing records whether the final model is of step 1 or of step 3
        with pytest.raises(SaveError, match=r"Name one: .*run/model.safetensors DST.*checkpoint-2/model.safetensors"):
            recovered()
        report = hfsavefix.check(run)
        assert "loads as a complete model" in str(report) and "may be later" in report.notes[-1]
        return
    assert recovered() == "run"

    train(run, steps=10, every=5)
    assert recovered() == "checkpoint-10" and f"skipped: {run / 'model.safetensors'}" in caplog.text
    report = hfsavefix.check(run)
    assert report.ok and report.resumable and "step 10" in str(report) and "checkpoint-10" in report.notes[-1]

    (run / "checkpoint-10/checkpoint-is-incomplete.txt").touch()
    assert "checkpoint-10 was not finished" in hfsavefix.check(run).as_dict()["resume"]
    assert hfsavefix.check(run / "checkpoint-10").resumable is False
    assert recovered() == "checkpoint-5"


def with_another_last_value(state):
    state["lm_head.weight"][-1, -1] += 1
    return state


def test_a_final_model_without_a_step_is_taken_only_if_it_equals_the_last_checkpoint(copy_of, shelf, saved):
    run, checkpoint = copy_of("single", "run"), copy_of("single", "run/checkpoint-2")
    assert hfsavefix.recover(run, saved).parent == run
    rewrite(checkpoint / "model.safetensors", with_another_last_value)
    with pytest.raises(SaveError, match="Name one"):
        hfsavefix.recover(run, saved, overwrite=True)

    rewrite(run / "model.safetensors", lambda state: {f"module.{name}": tensor for name, tensor in state.items()})
    _, _, source, target = shlex.split(hfsavefix.check(run).command)
    hfsavefix.recover(source, target)
    assert_same_tensors(target, shelf / "single")


def test_two_formats_that_differ_in_one_value_are_two_saves(copy_of, saved):
    folder = copy_of("both")
    rewrite(folder / "model.safetensors", with_another_last_value)
    assert codes(folder) == ["stale-file"]
    with pytest.raises(SaveError, match="Name one"):
        hfsavefix.recover(folder, saved)


def leave_a_stage(folder, model, step):
    with Stage(folder) as stage:
        model.save_pretrained(stage.path)
        publish.seal(stage, {}, step)
        stage.keep = True
    return stage


@pytest.mark.parametrize("is_of_0_1_0", [False, True])
def test_a_leftover_stage_counts_by_its_step(tmp_path, saved, is_of_0_1_0):
    run = tmp_path / "run"
    stage = leave_a_stage(run, llama(1), step=5)
    place = stage.path
    if is_of_0_1_0:
        place = stage.path.rename(run / "_stage-hfsavefix-0-0")
        shutil.rmtree(stage.root)
    llama(2).save_pretrained(run / "checkpoint-4")
    assert hfsavefix.recover(run, saved).parent == place
    llama(3).save_pretrained(run / "checkpoint-6")
    assert hfsavefix.recover(run, saved, overwrite=True).parent.name == "checkpoint-6"


def test_a_stage_without_a_step_beside_another_tools_save_is_ambiguous(copy_of, saved):
    folder = copy_of("single")
    stage = leave_a_stage(folder, llama(1), step=None)
    with pytest.raises(SaveError, match="ambiguous"):
        hfsavefix.recover(folder, saved)
    hfsavefix.recover(stage.path / "model.safetensors", saved)
    assert_same_tensors(saved, stage.path)


def test_a_crash_while_publishing_never_gives_parts_of_two_saves(copy_of, tmp_path, monkeypatch):
    def write(folder, value):
        shutil.copytree(copy_of("parts"), folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*token*"))
        for path in folder.rglob("*.safetensors"):
            rewrite(path, lambda state: {name: torch.full_like(t, value) for name, t in state.items()})

    folder, states, replace = tmp_path / "model", [], os.replace

    def observed(*paths):
        replace(*paths)
        states.append(shutil.copytree(folder, tmp_path / str(len(states)) / "model"))

    for step in (1, 2):
        with Stage(folder) as stage, monkeypatch.context() as patch:
            write(stage.path, step)
            publish.seal(stage, {}, step)
            patch.setattr(os, "replace", observed if step == 2 else replace)
            publish.publish(stage)
    for state in states:
        assert "interrupted-save" in codes(state)
        hfsavefix.recover(state, state.with_name("saved"))
        found = tensors(state.with_name("saved")) | tensors(state.with_name("saved") / "2_Dense")
        assert {float(tensor.flatten()[0]) for tensor in found.values()} == {2}


def test_an_unsupported_checkpoint_is_not_passed_over(tmp_path, saved):
    llama().save_pretrained(tmp_path / "checkpoint-1")
    (tmp_path / "checkpoint-2/shards/model").mkdir(parents=True)
    with pytest.raises(SaveError, match="checkpoint-2 holds"):
        hfsavefix.recover(tmp_path, saved)


@pytest.mark.parametrize("seed", range(2))
def test_an_adapter_beside_its_base(copy_of, shelf, saved, seed):
    copy_of("adapter")
    folder = copy_of("single")
    redate(folder, seed)
    assert not codes(folder)
    assert hfsavefix.recover(folder, saved).name == "adapter_model.safetensors"
    assert_same_tensors(saved, shelf / "adapter")
    assert not (saved / "config.json").exists()

    edit(folder / "adapter_config.json", base_model_name_or_path="nobody/nothing")
    with pytest.raises(SaveError, match=r"--base.*ambiguous"):
        hfsavefix.recover(folder, saved, overwrite=True)
    hfsavefix.recover(folder, saved, base=shelf / "single", overwrite=True)
    cut(folder / "adapter_model.safetensors")
    with pytest.raises(SaveError, match="truncated"):
        hfsavefix.recover(folder, saved, overwrite=True)


def test_our_adapter_is_taken_beside_weights_that_cannot_be_compared_with_its_base(copy_of, shelf, tmp_path, saved):
    source = copy_of("adapter", "source")
    edit(source / "adapter_config.json", base_model_name_or_path="nobody/nothing")
    hfsavefix.recover(source, tmp_path / "my model")
    assert hfsavefix.recover(copy_of("single"), saved).name == "adapter_model.safetensors"
    assert_same_tensors(saved, shelf / "adapter")


def test_a_merged_model_saved_over_its_adapter(copy_of, shelf, saved):
    folder = copy_of("adapter")
    merged = adapted(shelf / "single").merge_and_unload()
    merged.save_pretrained(folder)
    assert codes(folder) == ["stale-file"]
    with pytest.raises(SaveError, match=r"ambiguous.*recover '.*my model/model.safetensors' DST"):
        hfsavefix.recover(folder, saved)
    hfsavefix.recover(folder / "model.safetensors", saved)
    torch.testing.assert_close(logits(transformers.AutoModelForCausalLM.from_pretrained(saved)), logits(merged))


MISFITS = {
    "more layers": ({"num_hidden_layers": 4}, {}, "would drop"),
    "more layers, remote code": ({"num_hidden_layers": 4}, {"auto_map": {"AutoModel": "a/b--c.D"}}, "4 layers, not 2"),
    "one pipeline stage": ({"num_hidden_layers": 1}, {}, "is missing"),
    "biases": ({"attention_bias": True}, {}, "would drop"),
    "a head of its own": ({}, {"tie_word_embeddings": True}, "ties"),
}


@pytest.mark.parametrize(("live", "config", "message"), MISFITS.values(), ids=MISFITS)
def test_a_base_that_does_not_fit_is_refused(copy_of, tmp_path, saved, live, config, message):
    base = copy_of("single")
    edit(base / "config.json", **config)
    with pytest.raises(SaveError, match=message):
        hfsavefix.recover(state_dict_in(tmp_path / "checkpoint-1", llama(**live)), saved, base=base)
    assert not saved.exists()


def test_some_of_the_experts_are_refused(tmp_path, saved):
    models.create("mixtral").save_pretrained(tmp_path / "source")
    rewrite(tmp_path / "source/model.safetensors", lambda s: {n: t for n, t in s.items() if "experts.2" not in n})
    with pytest.raises(SaveError, match=r"is missing.*experts"):
        hfsavefix.recover(tmp_path / "source", saved)


@pytest.mark.parametrize(
    "name",
    ["model.fp16.safetensors", "model-00001-of-00002.safetensors", "model.safetensors.index.fp16.json", "mine.pt"],
)
def test_a_target_with_any_weights_needs_overwrite(shelf, saved, name):
    saved.mkdir()
    (saved / name).write_text("weights")
    with pytest.raises(SaveError, match="--overwrite"):
        hfsavefix.recover(shelf / "single", saved)
    assert os.listdir(saved) == [name]


@pytest.mark.parametrize("prefix", ["net.", "model.", "module.learner.net."])
def test_a_users_wrapper_and_fsdps_class_name_are_mended(copy_of, shelf, saved, prefix):
    folder = copy_of("single")
    rewrite(folder / "model.safetensors", lambda state: {prefix + name: tensor for name, tensor in state.items()})
    edit(folder / "config.json", architectures=["FSDPLlamaForCausalLM"])
    assert codes(folder) == ["wrapper-prefix"]
    hfsavefix.recover(folder, saved)
    assert_same_tensors(saved, shelf / "single")
    assert read_json(saved / "config.json")["architectures"] == ["LlamaForCausalLM"]


def test_a_wrapper_of_two_models_is_refused(shelf, tmp_path, saved):
    source = state_dict_in(tmp_path / "source", torch.nn.ModuleDict({"student": llama(1), "teacher": llama(2)}))
    with pytest.raises(SaveError, match="student"):
        hfsavefix.recover(source, saved, base=shelf / "single")


@pytest.mark.parametrize("kind", ["both", "variant", "named weights"])
def test_other_names_of_the_weights(shelf, saved, kind):
    hfsavefix.recover(shelf / kind, saved)
    assert_same_tensors(saved, shelf / "single")
    assert "transformers_weights" not in json.dumps(read_json(saved / "config.json"))
