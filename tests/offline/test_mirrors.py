"""`check` and `recover` on a URL, on a mirror's folder, and on the disk of one node."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import SINGLE, Lab, assert_same_tensors, read_json, snapshot, stores
from support.preemption import script

import hfsavefix
from hfsavefix import cli
from hfsavefix.mirror import store as store_module
from hfsavefix.selftest.setups import Setup

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("mirrors")]
RECORD, WEIGHTS = "hfsavefix-checkpoint.json", "model.safetensors"
BEST = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss", "greater_is_better": True}


def mirrored(launcher, workspace, folder, setup, **settings):
    Lab(launcher, workspace, folder).run(script, setup, mirror=str(folder / "mirror"), **settings)
    return folder


@pytest.fixture(scope="module")
def plain(launcher, workspace, tmp_path_factory):
    """A finished run in one process, with checkpoints 2, 4 and 6. The first is the best."""
    return mirrored(launcher, workspace, tmp_path_factory.mktemp("plain"), SINGLE, max_steps=6, **BEST)


@pytest.fixture(scope="module")
def sharded(launcher, workspace, tmp_path_factory):
    """A finished run of LoRA under ZeRO-2, on two nodes that each have a disk."""
    setup = Setup("zero2", tuning="lora", ranks_per_node=1)
    return mirrored(launcher, workspace, tmp_path_factory.mktemp("sharded"), setup, max_steps=2, separate_disks=True)


@pytest.fixture
def folder(plain, tmp_path):
    return shutil.copytree(plain / "mirror", tmp_path / "mirror")


@pytest.fixture
def upload(minio, monkeypatch):
    """Returns a function that makes a bucket hold just this folder, and returns its URL."""
    import s3fs

    bucket = stores.Bucket(minio)
    for name, value in bucket.env.items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()  # an instance keeps its credentials
    monkeypatch.setattr(store_module, "PAUSES", ())

    def put(folder):
        for path in bucket.fs.find(bucket.root):
            bucket.fs.rm_file(path)
        bucket.fs.pipe({f"{bucket.root}/{name}": (folder / name).read_bytes() for name in snapshot(folder)})
        return bucket.url

    yield put
    s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture
def fetched(monkeypatch):
    """The bytes that the S3 client is sent, by file. Any request that would change the store fails the test."""
    from aiobotocore.client import AioBaseClient

    sizes, call = {}, AioBaseClient._make_api_call

    async def counted(client, operation, arguments):
        is_ours = client.meta.config.max_pool_connections > 10  # the tests' own client has the default
        assert not is_ours or operation.startswith(("Get", "List", "Head")), operation
        response = await call(client, operation, arguments)
        if operation == "GetObject":
            name = arguments["Key"].partition("/")[2]
            sizes[name] = sizes.get(name, 0) + response["ContentLength"]
        return response

    monkeypatch.setattr(AioBaseClient, "_make_api_call", counted)
    return sizes


def without_the_final_model(folder):
    for name in (WEIGHTS, "hfsavefix.json", "adapter_model.safetensors"):
        (folder / name).unlink(missing_ok=True)


def tear(checkpoint):
    """Leaves what an upload does that is killed just before its record."""
    (checkpoint / RECORD).unlink()
    for receipt in checkpoint.glob("_uploaded-*"):
        receipt.write_text(json.dumps({"files": read_json(receipt)["files"]}))


def zero_the_end(file):
    file.write_bytes(file.read_bytes()[:-64] + bytes(64))


def states(report):
    return {row.name: row.state for row in report.checkpoints}


def large(fetched):
    return {name for name in fetched if name.endswith((".safetensors", ".pt", ".pth", ".bin"))}


def test_a_run_has_one_table_on_its_disk_in_a_mirror_and_at_a_url(plain, folder, upload, fetched, capsys):
    url = upload(folder)
    report = hfsavefix.check(url)
    assert report.ok and report.resumable and f"step 6, in {url}/checkpoint-6" in report.resume
    facts = [(row.step, row.state, row.backend, row.ranks, row.best, row.resumes) for row in report.checkpoints]
    assert facts == [(step, "complete", "single", 1, step == 2, step == 6) for step in (6, 4, 2)]
    assert report.checkpoints == hfsavefix.check(folder).checkpoints == hfsavefix.check(plain / "run").checkpoints
    assert all(name.endswith(".json") for name in fetched)
    assert 0 < sum(fetched.values()) < (folder / WEIGHTS).stat().st_size / 2
    assert "as far as could be checked" in str(report) and "have the sizes that were saved" in str(report)
    assert [line.split()[-2] for line in str(report).splitlines() if "single" in line] == ["resume", "1", "best"]
    capsys.readouterr()
    assert cli.main(["check", url, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["checkpoints"][0]["size"] == report.checkpoints[0].size
    assert cli.main(["check", url, "--deep"]) == 2 and "does not download" in capsys.readouterr().err
    assert states(hfsavefix.check(f"{url}/checkpoint-4/")) == {"checkpoint-4": "complete"}


def test_a_mirrors_folder_gets_the_verdicts_and_gives_the_model_of_its_url(plain, folder, upload, tmp_path):
    without_the_final_model(folder)
    shutil.copytree(folder / "checkpoint-4", folder / "checkpoint-4.again-0a")
    tear(folder / "checkpoint-4")
    tear(folder / "checkpoint-6")
    (folder / "checkpoint-2/optimizer.pt").unlink()
    shutil.copytree(plain / "mirror", folder / "dpo")
    (folder / "_output-dirs-hfsavefix.json").write_text(json.dumps({"/work/dpo": "dpo/"}))
    before = snapshot(folder)
    for number, source in enumerate([upload(folder), str(folder)]):
        report = hfsavefix.check(source)
        assert states(report) == {
            "checkpoint-6": "was not finished",
            "checkpoint-4.again-0a": "complete",
            "checkpoint-4": "was not finished",
            "checkpoint-2": "is missing optimizer.pt",
        }
        assert [row.name for row in report.checkpoints if row.resumes] == ["checkpoint-4.again-0a"]
        assert [problem.code for problem in report.problems] == ["no-weights"] and source in report.command
        assert f"Later phases are in {source}/dpo." in str(report)
        assert hfsavefix.check(f"{source}/checkpoint-6").resumable is False
        assert str(hfsavefix.recover(source, tmp_path / str(number))) == f"{source}/checkpoint-4.again-0a/{WEIGHTS}"
        assert_same_tensors(tmp_path / str(number), plain / "run/checkpoint-4")
    with pytest.raises(hfsavefix.SaveError, match="is the source"):
        hfsavefix.recover(folder, folder, overwrite=True)
    assert snapshot(folder) == before


def test_a_mirrors_folder_is_checked_without_torch_or_fsspec(folder):
    tear(folder / "checkpoint-6")
    code = "import sys; sys.modules.update(torch=None, transformers=None, fsspec=None); import hfsavefix; "
    code += "print(hfsavefix.check(sys.argv[1]))"
    done = subprocess.run([sys.executable, "-c", code, folder], stdout=subprocess.PIPE, text=True, timeout=60)
    assert "can resume from step 4" in done.stdout


def test_a_truncated_final_model_shows_in_its_size(folder, upload):
    os.truncate(folder / WEIGHTS, 1000)
    report = hfsavefix.check(upload(folder))
    assert [problem.code for problem in report.problems] == ["damaged-file"] and "/checkpoint-6 " in report.command


@pytest.mark.parametrize("fault", ["no prefix", "no bucket", "no driver", "wrong credentials"])
def test_a_place_that_cannot_be_read_is_not_taken_for_an_empty_run(folder, upload, fault, monkeypatch, capsys):
    url, cause = upload(folder), "does not exist"
    if fault == "no prefix":
        url += "-misspelt"
    elif fault == "no bucket":
        url = "s3://absent/run"
    elif fault == "no driver":
        url, cause = "nodriver://me:hunter2/x@127.0.0.1/run", "Protocol not known"
    else:
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
        cause = "signature"
    for command in (["check", url], ["check", url, "--json"], ["recover", url, str(folder.parent / "out")]):
        assert cli.main(command) == 1
        printed = "".join(capsys.readouterr())
        assert cause in printed and "hunter2" not in printed
    assert os.listdir(folder.parent) == ["mirror"]


@pytest.mark.parametrize(
    ("name", "best", "taken"),
    [("", False, ""), ("", True, "checkpoint-2/"), ("/checkpoint-4", False, "checkpoint-4/")],
    ids=["the final model", "the best", "one checkpoint"],
)
def test_recover_fetches_one_set_of_weights(
    plain, folder, upload, fetched, tmp_path, capsys, caplog, name, best, taken
):
    caplog.set_level("INFO", "hfsavefix")
    shutil.copytree(plain / "run/checkpoint-2", folder / "another-save")
    (folder / "predictions.csv").write_text("not the model's")
    url = upload(folder)
    assert hfsavefix.recover(url + name, tmp_path / "out", best=best) == f"{url}/{taken}{WEIGHTS}"
    printed = capsys.readouterr().err + caplog.text
    assert f"recovering from {url}/{taken}{WEIGHTS}" in printed
    assert f"Fetching {url}" in printed and "100%" in printed and ".hfsavefix-download" not in printed
    assert large(fetched) == {taken + WEIGHTS} and "predictions.csv" not in fetched
    assert sorted(os.listdir(tmp_path)) == ["mirror", "out"]
    hfsavefix.recover(f"{plain}/run{name}", tmp_path / "local", best=best)
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "local")
    fetched.clear()
    with pytest.raises(hfsavefix.SaveError, match="already holds weights"):
        hfsavefix.recover(url + name, tmp_path / "out", best=best)
    assert not large(fetched)


def test_recover_goes_back_only_past_truncated_weights(plain, folder, upload, fetched, tmp_path):
    without_the_final_model(folder)
    os.truncate(folder / "checkpoint-6" / WEIGHTS, 1000)
    hfsavefix.recover(upload(folder), tmp_path / "out")
    assert large(fetched) == {f"checkpoint-{step}/{WEIGHTS}" for step in (6, 4)}
    assert_same_tensors(tmp_path / "out", plain / "run/checkpoint-4")


@pytest.mark.parametrize(("name", "cause"), [("", "differs from what was saved"), ("/checkpoint-6", "wrong checksum")])
def test_recover_refuses_a_zeroed_block_and_leaves_nothing(folder, upload, tmp_path, name, cause):
    for checkpoint in () if name else folder.glob("checkpoint-*"):
        shutil.rmtree(checkpoint)
    zero_the_end(Path(f"{folder}{name}", WEIGHTS))
    url = upload(folder)
    with pytest.raises(hfsavefix.SaveError, match=f"{url}{name}.* {cause}"):
        hfsavefix.recover(url + name, tmp_path / "out")
    assert os.listdir(tmp_path) == ["mirror"]


def test_zeros_files_are_fetched_only_if_the_weights_live_in_them(sharded, upload, fetched, tmp_path):
    folder = shutil.copytree(sharded / "mirror", tmp_path / "mirror")
    without_the_final_model(folder)
    url = upload(folder)
    hfsavefix.recover(url, tmp_path / "merged", merge_lora=True)
    assert large(fetched) == {"checkpoint-2/adapter_model.safetensors"}
    hfsavefix.recover(sharded / "node-0/run", tmp_path / "local", merge_lora=True)
    assert_same_tensors(tmp_path / "merged", tmp_path / "local")
    (folder / "checkpoint-2/adapter_model.safetensors").unlink()
    assert hfsavefix.recover(upload(folder), tmp_path / "out") == f"{url}/checkpoint-2/global_step2"
    assert_same_tensors(tmp_path / "out", sharded / "node-0/run")


def test_a_disk_with_one_nodes_part_cannot_resume_alone(sharded):
    for node in (0, 1):
        report = hfsavefix.check(sharded / f"node-{node}/run")
        [row] = report.checkpoints
        assert "only this node's part" in row.state and not (row.complete or row.resumes)
        assert report.resumable is False and "cannot resume from here" in report.resume
    [row] = hfsavefix.check(sharded / "mirror").checkpoints
    assert (row.state, row.ranks, row.resumes) == ("complete", 2, True)
