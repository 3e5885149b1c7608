import contextlib
import os

import pytest
from stacks import STACKS

from hfsavefix.selftest.launcher import NO_CLOUD

os.environ.update(NO_CLOUD)  # transformers imports torch-xla into this process too
pytest.register_assert_rewrite("support")

from support import BUG, Lab, LabWithoutShim, LauncherWithoutBugs, diffs, markers, python_path, stores  # noqa: E402


def pytest_addoption(parser):
    parser.addoption(
        "--mode",
        choices=("shim", "diffs"),
        default="shim",
        help="what the ranks run on. With the diffs, only tests that are marked `fails_with_diffs` may fail",
    )
    parser.addoption("--stack", choices=list(STACKS), help="run only the tests that nox runs on this stack")


def pytest_ignore_collect(collection_path, config):
    stack = config.getoption("stack")
    if stack in (None, markers.FULLY_TESTED) or not collection_path.match("test_*.py"):
        return None
    return None if markers.names_stack(collection_path, markers.marker_name(stack)) else True


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(collector):
    made = yield
    if isinstance(made, list):
        markers.check(made, collector.config.getoption("stack"))
    return made


def pytest_collection_modifyitems(config, items):
    if stack := config.getoption("stack"):
        config.hook.pytest_deselected(items=[item for item in items if not markers.runs_on(item, stack)])
        items[:] = [item for item in items if markers.runs_on(item, stack)]
    for item in items:
        if mode_of(item) == "diffs":
            for marker in markers.markers_of(item, "fails_with_diffs"):
                failure = pytest.RaisesExc(Exception, match=marker.kwargs["match"])
                item.add_marker(pytest.mark.xfail(reason=marker.args[0], raises=failure, strict=True))


def mode_of(item):
    """Returns what the test's `lab` runs on: its parameter from `support.IN_BOTH_MODES`, or else `--mode`."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters.get("lab", item.config.getoption("mode"))


@pytest.fixture(scope="session")
def launcher():
    env, preload = {"PYTHONPATH": python_path()}, ["pytest", "peft.tuners.lora.bnb", "warm_up"]
    with contextlib.closing(LauncherWithoutBugs(env=env, preload=preload)) as shared:
        yield shared


@pytest.fixture(autouse=True)
def no_bug_is_survived(monkeypatch):
    """hfsavefix goes on after a bug of its own, with a warning. That must not hide the bug from a test."""
    from hfsavefix import bugs

    monkeypatch.setattr(bugs, "_reported", set())
    yield
    assert not bugs._reported, f"{BUG} at these lines"


@pytest.fixture(scope="session")
def workspace(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="session")
def patched():
    """Ranks that import the libraries with every diff."""
    with diffs.launcher_on("patched", lambda patch: True) as launcher:
        yield launcher


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with contextlib.closing(stores.Minio(tmp_path_factory.mktemp("minio"))) as server:
        yield server


@pytest.fixture(params=["folder", pytest.param("minio", marks=pytest.mark.slow)])
def store(request, tmp_path):
    return stores.Folder(tmp_path) if request.param == "folder" else stores.Bucket(request.getfixturevalue("minio"))


@pytest.fixture
def diff_lab(request, workspace, tmp_path):
    if "ddp-unwrap" not in diffs.FIXES:
        pytest.skip("no transformers series for this stack")
    return LabWithoutShim(request.getfixturevalue("patched"), workspace, tmp_path)


@pytest.fixture
def lab(request, launcher, workspace, tmp_path):
    if mode_of(request.node) == "diffs":
        return request.getfixturevalue("diff_lab")
    return Lab(launcher, workspace, tmp_path)
