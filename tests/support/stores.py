"""Mirrors for tests: a plain folder, and a bucket of a real MinIO on loopback."""

import asyncio
import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest

KEY, SECRET = "testkey", "testsecret"


class Minio:
    def __init__(self, root):
        pytest.importorskip("s3fs")
        self.root, self.process = root, None
        self.program = shutil.which("minio") or self._fetched()
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.address = f"127.0.0.1:{free.getsockname()[1]}"
        self.start()

    def _fetched(self):
        async def install():
            import rattler

            await rattler.install(
                await rattler.solve(["conda-forge"], ["minio-server"]), self.root / "env", show_progress=False
            )

        try:
            asyncio.run(install())
        except Exception as error:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"could not fetch MinIO: {error!r}")
        return self.root / "env/bin/minio"

    def start(self):
        env = {
            "MINIO_ROOT_USER": KEY,
            "MINIO_ROOT_PASSWORD": SECRET,
            "HOME": str(self.root),
            "PATH": os.environ["PATH"],
        }
        env.update(dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off"))
        command = [self.program, "server", self.root / "data", "--address", self.address, "--quiet"]
        self.process = subprocess.Popen(
            [*command, "--certs-dir", self.root / "certs"], env=env, stdout=subprocess.DEVNULL
        )
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for _ in range(300):
            with contextlib.suppress(OSError), direct.open(f"http://{self.address}/minio/health/cluster", timeout=5):
                return
            time.sleep(0.1)
        raise AssertionError("MinIO has not started")

    def close(self):
        self.process.kill()
        self.process.wait()


class _Store:
    env: dict

    def names(self, pattern="*"):
        return sorted(path.rpartition("/")[2] for path in self.fs.glob(f"{self.root}/{pattern}"))

    def download(self, target):
        shutil.rmtree(target, ignore_errors=True)
        for path in self.fs.find(self.root):
            file = Path(target, path[len(self.root) + 1 :])
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(self.fs.cat_file(path))
        return Path(target)

    def write(self, name, content):
        self.fs.pipe_file(f"{self.root}/{name}", content)

    def read(self, name):
        return self.fs.cat_file(f"{self.root}/{name}")

    def contents(self):
        return {path[len(self.root) + 1 :]: self.fs.cat_file(path) for path in self.fs.find(self.root)}

    def zero_a_block(self, name):
        content = self.read(name)
        self.write(name, content[:-2000] + bytes(1000) + content[-1000:])

    def remove(self, name):
        self.fs.rm_file(f"{self.root}/{name}")

    @property
    def options(self):
        """For `preemption.script`."""
        return {"mirror": self.url, "env": self.env}


class Folder(_Store):
    def __init__(self, parent):
        import fsspec

        self.url = self.root = str(parent / "mirror")
        self.fs, self.env = fsspec.filesystem("file", auto_mkdir=True), {}

    def go_away(self):
        """As a mount does that is lost: nothing can be made under it."""
        os.rename(self.root, f"{self.root}-away")
        Path(self.root).touch()

    def come_back(self):
        os.unlink(self.root)
        os.rename(f"{self.root}-away", self.root)


class Bucket(_Store):
    def __init__(self, server):
        import s3fs

        self.server, endpoint = server, f"http://{server.address}"
        self.root = f"b{secrets.token_hex(6)}/my-run"
        self.url = f"s3://{self.root}"
        self.fs = s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=endpoint, use_listings_cache=False)
        self.fs.mkdir(self.root.partition("/")[0])
        self.env = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_ENDPOINT_URL": endpoint}
        self.env.update(AWS_EC2_METADATA_DISABLED="true", AWS_MAX_ATTEMPTS="1", NO_PROXY="127.0.0.1")
        self.go_away, self.come_back = server.close, server.start
