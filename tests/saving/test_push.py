"""`push_to_hub`, against a stand-in for the Hub on loopback."""

import base64
import contextlib
import http.server
import json
import threading
from pathlib import Path

import pytest
from support import CHECKPOINTS, SHARDED, SINGLE, Lab, trained

import hfsavefix
from hfsavefix.selftest import training
from hfsavefix.selftest.launcher import Launcher
from hfsavefix.selftest.setups import Setup

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("push")]


class Hub(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        address = f"http://127.0.0.1:{self.server.server_port}/user/model"
        reply = {"url": address, "commitUrl": f"{address}/commit/{'0' * 40}", "commitOid": "0" * 40}
        if "/preupload/" in self.path:
            files = json.loads(body)["files"]
            reply = {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]}
        if "/commit/" in self.path:
            entries = [json.loads(line) for line in body.splitlines()]
            files = [entry["value"] for entry in entries if entry["key"] == "file"]
            self.server.commits.append({file["path"]: base64.b64decode(file["content"]) for file in files})
            deleted = {entry["value"]["path"] for entry in entries if entry["key"] == "deletedFile"}
            kept = {name: content for name, content in self.server.files.items() if name not in deleted}
            self.server.files = kept | self.server.commits[-1]
        self.answer(200, reply)

    def do_GET(self):
        if "/tree/" in self.path:
            files = self.server.files.items()
            return self.answer(200, [{"type": "file", "path": n, "size": len(c), "oid": "0" * 40} for n, c in files])
        return self.answer(404, {"error": "not found"})

    def answer(self, status, reply):
        content = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *args):
        pass


@pytest.fixture(scope="module")
def hub():
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.commits, server.files = [], {}
    threading.Thread(target=server.serve_forever, daemon=True).start()
    env = {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_XET": "1",
        "HF_TOKEN": "not-a-real-token",
    }
    with contextlib.closing(Launcher(env=env, preload=["pytest"])) as launcher:
        yield server, launcher
    server.shutdown()


def push(setup, base, how):
    hfsavefix.apply()
    trainer = trained(setup, base, push_to_hub=True, hub_model_id="user/model", **CHECKPOINTS)
    if how == "push_to_hub":
        trainer.push_to_hub()
    else:
        trainer.save_model(None if how == "save_model" else "elsewhere")
    training.record_logits(trainer, setup)


@pytest.mark.parametrize("how", ["push_to_hub", "save_model", "save_model elsewhere"])
@pytest.mark.parametrize("setup", SHARDED)
def test_a_push_uploads_the_whole_model_and_exports_each_folder_once(hub, workspace, tmp_path, setup, how):
    server, launcher = hub
    lab = Lab(launcher, workspace, tmp_path)
    run = lab.run(push, setup, how=how)
    assert run.logs[0].count("saved /") == (2 if how.endswith("elsewhere") else 1)
    download(server.commits[-1], tmp_path / "downloaded")
    lab.assert_right(setup, "downloaded")


def download(files, folder):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


STALE = ("model.safetensors", "model.safetensors.index.json", "model-00009-of-00009.safetensors", "pytorch_model.bin")
OLD_ADAPTER = ("adapter_config.json", "adapter_model.bin")
OTHERS = ("notes.txt", "model.fp16.safetensors", "onnx/model.onnx", "best/model.safetensors")


def push_over_older_weights(setup, base, how):
    if how != "without apply":
        hfsavefix.apply(max_shard_size="15KB")
    settings = {**CHECKPOINTS, "hub_always_push": True} if how == "checkpoints" else {}
    if how == "checkpoints":  # an earlier save's, which Trainer would upload again
        Path("run").mkdir()
        Path("run/model.safetensors.index.json").write_text("old")
    trainer = trained(setup, base, push_to_hub=True, hub_model_id="user/model", **settings)
    if how == "push_to_hub":
        trainer.push_to_hub()
    elif how == "save_model":
        trainer.save_model()
    elif how == "without apply":
        hfsavefix.save(trainer, "run", max_shard_size="15KB")
    trainer._finish_current_push()
    training.record_logits(trainer, setup)


@pytest.mark.parametrize("how", ["push_to_hub", "save_model", "checkpoints", "without apply", "adapter"])
def test_a_push_removes_only_what_would_load_in_its_place(hub, workspace, tmp_path, how):
    server, launcher = hub
    lab, setup = Lab(launcher, workspace, tmp_path), SINGLE
    server.files, stay = dict.fromkeys(STALE + OLD_ADAPTER + OTHERS, b"old"), OTHERS
    if how == "adapter":  # whose base may be there
        setup, how, stay = Setup("single", ranks=1, tuning="lora"), "push_to_hub", OTHERS + STALE + OLD_ADAPTER[1:]
    else:  # the loader would take none of these. A checkpoint is one file, and the other saves have an index
        stay += STALE[1:] if how == "checkpoints" else STALE[2:]
    lab.run(push_over_older_weights, setup, how=how)
    assert {name for name, content in server.files.items() if content == b"old"} == set(stay)
    download({name: content for name, content in server.files.items() if name not in stay}, tmp_path / "downloaded")
    lab.assert_right(setup, "downloaded")
