"""`push_to_hub`, against a stand-in for the Hub on loopback."""

import base64
import contextlib
import http.server
import json
import threading

import pytest
from support import CHECKPOINTS, SHARDED, Lab, trained

import hfsavefix
from hfsavefix.selftest import training
from hfsavefix.selftest.launcher import Launcher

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
        self.answer(200, reply)

    def do_GET(self):
        self.answer(404, {"error": "not found"})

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
    server.commits = []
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
    (tmp_path / "downloaded").mkdir()
    for name, content in server.commits[-1].items():
        (tmp_path / "downloaded" / name).write_bytes(content)
    lab.assert_right(setup, "downloaded")
