"""`recover --merge-lora` beside from_pretrained, merge_and_unload and save_pretrained, as whole commands, in one run.

    python benchmarks/merge.py [--scales 1 10]

The adapter has rank 16, on every linear layer. Linux only; it writes below the current folder.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
from pathlib import Path

from recover import timed

from hfsavefix.selftest.launcher import Launcher

THEIRS = """
import sys
sys.modules["deepspeed"] = None  # as our command does: it takes seconds to import
import peft, transformers
base = transformers.AutoModelForCausalLM.from_pretrained("base")
peft.PeftModel.from_pretrained(base, "adapter").merge_and_unload().save_pretrained("out")
"""


def write_adapter(scale):
    import peft
    import workload

    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    peft.get_peft_model(workload.write_base("llama", scale, "base"), config).save_pretrained("adapter")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scales", nargs="+", type=float, default=[1, 10])
    parser.add_argument("--repeats", type=int, default=1)
    scales, repeats = parser.parse_args().scales, parser.parse_args().repeats
    ours = [sys.executable, "-m", "hfsavefix", "recover", "adapter", "out", "--base", "base", "--merge-lora"]
    print("| Size | Ours s | Theirs s | Ours / theirs | Ours peak MiB | Theirs peak MiB |\n" + "|---" * 6 + "|")
    with contextlib.closing(Launcher()) as launcher:
        for scale in scales:
            with tempfile.TemporaryDirectory(dir=".") as temporary:
                folder = Path(temporary).absolute()
                launcher.call("merge:write_adapter", folder, None, 1800, scale=scale).checked()
                commands = (ours, [sys.executable, "-c", THEIRS])
                runs = [[timed(command, folder) for command in commands] for _ in range(repeats)]
            seconds = [statistics.median(run[side][0] for run in runs) for side in (0, 1)]
            peaks = [str(max(run[side][1] for run in runs)) for side in (0, 1)]
            cells = [f"{scale:g}x", *(f"{value:.1f}" for value in seconds), f"{seconds[0] / seconds[1]:.2f}", *peaks]
            print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
