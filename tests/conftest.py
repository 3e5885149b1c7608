import contextlib
import inspect
import os

import pytest

from hfsavefix.selftest.launcher import NO_CLOUD

os.environ.update(NO_CLOUD)  # transformers imports torch-xla into this process too
pytest.register_assert_rewrite("support")

from support import BUG, Lab, LabWithoutShim, LauncherWithoutBugs, diffs, snapshot, stores  # noqa: E402


def pytest_addoption(parser):
    parser.addoption(
        "--mode",
        choices=("shim", "diffs"),
        default="shim",
        help="what the ranks run on. With the diffs, a test may fail only as it does on stock",
    )


@pytest.fixture(scope="session")
def launcher():
    with contextlib.closing(LauncherWithoutBugs(preload=["pytest", "peft.tuners.lora.bnb"])) as shared:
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
    """`support.IN_BOTH_MODES` gives this its parameter."""
    if getattr(request, "param", request.config.getoption("mode")) == "diffs":
        return request.getfixturevalue("diff_lab")
    return Lab(launcher, workspace, tmp_path)


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """The diffs mend less than the shim. Where a test of the shim fails with them, stock must do no better."""
    lab = pyfuncitem.funcargs.get("lab")
    try:
        return (yield)
    except Exception:
        if not isinstance(lab, LabWithoutShim):
            raise
        folder = lab.folder.with_name(f"{lab.folder.name}-stock")
        folder.mkdir()
        stock = LabWithoutShim(pyfuncitem.funcargs["launcher"], lab.workspace, folder)
        arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
        with pytest.raises(Exception):  # noqa: B017
            pyfuncitem.obj(**{**arguments, "lab": stock})
        assert lab.returned >= stock.returned, "the ranks return on stock"
        assert not stock.returned or snapshot(lab.folder).keys() >= snapshot(stock.folder).keys()
    pytest.xfail("as on stock")
