"""Good folders are damaged, copied and re-dated at random. What the real loaders make of them is the oracle."""

# ruff: noqa: F811
import contextlib
import os
import pickle
import shutil

import huggingface_hub.errors
import peft
import pytest
import torch
import transformers
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from safetensors import SafetensorError
from support import TRANSFORMERS, read_json
from support.model_folders import adapted, cut, edit, llama, logits, redate, rewrite, shelf  # noqa: F401

import hfsavefix

pytestmark = pytest.mark.stacks("4.57")
EXAMPLES = int(os.environ.get("HFSAVEFIX_EXAMPLES", 15))
KINDS = ["single", "sharded", "bin", "both", "variant", "ours", "adapter", "named adapter"]
KINDS += ["named weights"] if TRANSFORMERS >= (4, 57) else []
# The keys whose values decide which tensors there are. No file shows that a value such as `lora_alpha` has changed.
KEYS = ["num_hidden_layers", "hidden_size", "intermediate_size", "r", "target_modules", "peft_type", "metadata"]
UNREAD = (".", "special_tokens_map")  # 4.x writes that file for older releases; `check` reports damage to it


def set_a_key(path, number):
    keys = [key for key in KEYS if key in read_json(path)]
    if keys:
        edit(path, **{keys[number % len(keys)]: [1, 3, "2", None, ["q_proj"]][number % 5]})


def change_a_tensor(path, number):
    def change(state):
        name = sorted(state)[number % len(state)]
        tensor = state.pop(name)
        return state | [{}, {name: tensor[:1].clone()}, {name: torch.empty(0)}, {f"{name}_": tensor}][number % 4]

    rewrite(path, change)


def wrap(path, number):
    prefix = ["module.", "_orig_mod.", "net."][number % 3]
    rewrite(path, lambda state: {prefix + name: tensor for name, tensor in state.items()})


CHANGES = {
    "cut": ("*", lambda path, _: cut(path)),
    "empty": ("*", lambda path, _: path.write_bytes(b"")),
    "remove": ("*model*", lambda path, _: path.unlink()),
    "byte order mark": ("*.json", lambda path, _: path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes())),
    "line ends": ("*.json", lambda path, _: path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))),
    "key": ("*[gx].json", set_a_key),
    "tensor": ("*.safetensors", change_a_tensor),
    "wrap": ("*.safetensors", wrap),
    "litter": ("*", lambda path, _: path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7")),
}


def as_in_the_hub_cache(folder):
    (folder.parent / "blobs").mkdir()
    for number, path in enumerate([path for path in folder.rglob("*") if path.is_file()]):
        path.symlink_to(path.rename(folder.parent / "blobs" / str(number)))


# How the loaders refuse a folder. Any other exception is a fault of this test.
REFUSALS = (OSError, ValueError, TypeError, KeyError, RuntimeError, EOFError, SafetensorError, pickle.UnpicklingError)
REFUSALS += (getattr(huggingface_hub.errors, "StrictDataclassError", OSError),)


def loads_as(folder, kind, base, expected):
    place = folder / "mine" if (folder / "mine").exists() else folder
    if "adapter" in kind and not any(place.glob("adapter_model.*")):  # PEFT would ask the Hub
        return False
    try:
        if "adapter" in kind:
            model = peft.PeftModel.from_pretrained(transformers.LlamaForCausalLM.from_pretrained(base), str(place))
        else:
            variant = "fp16" if any(folder.glob("model.fp16.*")) else None
            model, info = transformers.AutoModelForCausalLM.from_pretrained(
                folder, variant=variant, output_loading_info=True
            )
            transformers.GenerationConfig.from_pretrained(folder)
            if info["missing_keys"] or transformers.AutoTokenizer.from_pretrained(folder)("w3")["input_ids"] != [3]:
                return False
    except REFUSALS:
        return False
    except Exception as error:
        # tokenizers raises a bare Exception, and 4.57 then looks for protobuf
        if Exception not in (type(error), type(error.__context__)):
            raise
        return False
    if any(parameter.is_meta for parameter in model.parameters()):  # 4.57 leaves those that a shard lacks
        return False
    return torch.allclose(logits(model), expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_check_and_recover_agree_with_the_loader(shelf, tmp_path_factory, kind):
    base = shelf / "single"
    expected = logits(adapted(base) if "adapter" in kind else llama())
    assert loads_as(shelf / kind, kind, base, expected)
    numbers, verdicts = st.integers(0, 999), set()

    @settings(max_examples=EXAMPLES, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
    @given(st.lists(st.tuples(st.sampled_from(list(CHANGES)), numbers, numbers), min_size=1, max_size=2), numbers)
    def agree(changes, seed):
        folder = shutil.copytree(shelf / kind, tmp_path_factory.mktemp("case") / "my model")
        for change, which, number in changes:
            pattern, apply = CHANGES[change]
            paths = [
                path for path in sorted(folder.rglob(pattern)) if path.is_file() and not path.name.startswith(UNREAD)
            ]
            with contextlib.suppress(Exception):  # the first change may have left nothing for the second
                apply(paths[which % len(paths)], number)
        if seed % 3 == 0:
            as_in_the_hub_cache(folder)
        redate(folder, seed)
        report = hfsavefix.check(folder)
        assert report.ok == loads_as(folder, kind, base, expected), report
        verdicts.add(report.ok)
        try:
            hfsavefix.recover(folder, folder.with_name("saved"))
        except hfsavefix.SaveError as error:
            assert not report.ok, error
        else:
            assert loads_as(folder.with_name("saved"), kind, base, expected)

    agree()
    assert verdicts == {True, False}
