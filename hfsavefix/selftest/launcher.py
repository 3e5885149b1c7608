"""Runs a function on several real processes, with a timeout, on loopback."""

from __future__ import annotations

import dataclasses
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hfsavefix.selftest.setups import Setup

_HERE = Path(__file__).parent
# torch-xla and AWS's tools would otherwise ask a cloud metadata server where they are.
NO_CLOUD = {"TPU_SKIP_MDS_QUERY": "1", "AWS_EC2_METADATA_DISABLED": "true", "PJRT_DEVICE": "CPU"}
_ALWAYS = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "USE_HUB_KERNELS": "0",  # v5 would look for kernels on the Hub, and has none for XLA
    "TOKENIZERS_PARALLELISM": "false",
    **NO_CLOUD,
}
_LIBRARIES = (
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.checkpoint",
    "transformers.trainer",
    "transformers.models.llama.modeling_llama",
    "peft",
)
_DEEPSPEED = ("deepspeed", "deepspeed.runtime.zero.muon.muon_optimizer")  # the second takes seconds, at each start


class RunFailedError(RuntimeError):
    pass


@dataclasses.dataclass
class Run:
    codes: list[int | None]
    results: list[Any]
    logs: list[str]

    def checked(self) -> Run:
        if any(code != 0 for code in self.codes):
            logs = "\n".join(f"--- rank {rank}\n{log[-5000:]}" for rank, log in enumerate(self.logs))
            raise RunFailedError(f"exit codes {self.codes} (None: killed after waiting)\n{logs}")
        return self


def _one_gpu() -> dict[str, str]:
    """A single process that saw several would train with DataParallel, on a batch for each."""
    return {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]}


class Launcher:
    def __init__(self, gpus: bool = False, env: Mapping[str, str] | None = None, preload: Sequence[str] = ()) -> None:
        self.gpus, self.env, self.preload = gpus, dict(env or {}), preload
        self._servers: dict[bool, subprocess.Popen] = {}

    def call(
        self, function: str, folder: Path, setup: Setup | None = None, timeout: float = 120, **arguments: Any
    ) -> Run:
        """Calls `module:function` on each of the setup's ranks, with `folder` as the working directory."""
        job = {
            "function": function,
            "setup": setup and dataclasses.asdict(setup),
            "arguments": arguments,
            "gpus": self.gpus,
            "path": sys.path,
        }
        return self._run("rank.py", job, folder, setup.ranks if setup else 1, bool(setup and setup.on_xla), timeout)

    def reload(self, folder: Path, **job: Any) -> dict[str, Any]:
        return self._run("reload.py", job, folder, 1, False, 120).checked().results[0]

    def _run(self, script: str, job: dict, folder: Path, ranks: int, xla: bool, timeout: float) -> Run:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            logs = [Path(scratch, f"{rank}.log") for rank in range(ranks)]
            results = [Path(scratch, f"{rank}.json") for rank in range(ranks)]
            processes = [
                {
                    "argv": [str(_HERE / script), json.dumps(job, default=str), str(results[rank])],
                    "env": {
                        "HFSAVEFIX_RANK": str(rank),
                        **(_one_gpu() if self.gpus and ranks == 1 and not xla else {}),
                    },
                    "cwd": str(folder),
                    "log": str(logs[rank]),
                }
                for rank in range(ranks)
            ]
            server = self._server(xla)
            assert server.stdin and server.stdout
            try:
                print(json.dumps({"processes": processes, "timeout": timeout}), file=server.stdin, flush=True)
                codes = json.loads(server.stdout.readline())
            except BaseException:  # a later job must not read this one's reply
                self.close()
                raise
            return Run(
                codes,
                [json.loads(path.read_text()) if path.exists() else None for path in results],
                [path.read_text(errors="replace") if path.exists() else "" for path in logs],
            )

    def _server(self, xla: bool) -> subprocess.Popen:
        if xla not in self._servers:
            # A launcher's or an accelerate config's settings must not leak into the scenarios.
            leaked: tuple[str, ...] = (
                "ACCELERATE_",
                "FSDP_",
                "TORCHELASTIC_",
                "MASTER_",
                "RANK",
                "LOCAL_RANK",
                "WORLD_SIZE",
                "XLA_",
                "TPU_",
                "CLOUD_TPU_",
            )
            leaked += ("PYTHONDONTWRITEBYTECODE",)  # or every rank would compile what it imports
            env = {name: value for name, value in os.environ.items() if not name.startswith(leaked)}
            env.update(_ALWAYS, USE_TORCH_XLA=str(int(xla)), **self.env)
            env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), env.get("PATH", "")])
            libraries = [sysconfig.get_config_var("LIBDIR"), env.get("LD_LIBRARY_PATH")]  # torch-xla links libpython
            env["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, libraries))
            preload = [*_LIBRARIES, *(() if xla else _DEEPSPEED), *self.preload]
            if self.gpus and not xla:
                preload = []  # CUDA does not survive a fork
            else:
                env.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
            self._servers[xla] = subprocess.Popen(
                [sys.executable, str(_HERE / "forkserver.py"), *preload],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=env,
                text=True,
            )
        return self._servers[xla]

    def close(self) -> None:
        while self._servers:
            with self._servers.popitem()[1] as server:
                server.terminate()
