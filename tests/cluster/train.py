"""The script of `slurm_jobs.py`, which does not apply hfsavefix. Its mishap comes in step 5 of the first start."""

import os
import signal
import sys
from pathlib import Path

import transformers
from support import moves, preemption

from hfsavefix.selftest import harness
from hfsavefix.selftest.setups import Setup

backend, base, mishap = sys.argv[1:]
home, rank, setup = Path.cwd(), int(os.environ["RANK"]), Setup(backend, ranks_per_node=1)


class Mishap(transformers.TrainerCallback):
    is_due = not (home / "reached").exists()

    def on_step_begin(self, args, state, control, **_):
        if mishap == "crash":
            raise RuntimeError("the script has crashed")
        if rank == 0:
            with open(home / "steps", "a") as steps:
                print(state.global_step + 1, file=steps)
        if state.global_step == 4 and self.is_due:
            preemption.wait_for(lambda: "uploaded checkpoint-4" in (home / "job.log").read_text() or mishap != "kill")
            (home / "reached").touch()
            if mishap != "kill":
                preemption.wait_for((home / "signalled").exists, 300)
            elif rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)


meeting_place = home / f"store-{os.environ['MASTER_PORT']}"  # torchrun draws another port for each start
disk = home / f"{os.environ['SLURMD_NODENAME']}-{os.environ.get('SLURM_RESTART_COUNT', 0)}"
for folder in (meeting_place, disk):
    folder.mkdir(exist_ok=True)
harness.start(setup, rank, meeting_place, gpus=False)
os.chdir(disk)
trainer = moves.build(setup, base, max_steps=preemption.STEPS, save_strategy="steps", save_steps=4)
trainer.add_callback(Mishap())
if Mishap.is_due and mishap in ("requeue", "time limit"):
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: (home / "signalled").touch())
trainer.train()
trainer.save_model()
trainer.accelerator.wait_for_everyone()
