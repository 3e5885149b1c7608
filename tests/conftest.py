import contextlib
import os

import pytest

from hfsavefix.selftest.launcher import NO_CLOUD, Launcher

os.environ.update(NO_CLOUD)  # transformers imports torch-xla into this process too
pytest.register_assert_rewrite("support")

from support import Lab, LabWithoutShim, diffs  # noqa: E402


def pytest_addoption(parser):
    parser.addoption(
        "--mode",
        choices=("shim", "stock", "diffs"),
        default="shim",
        help="what the ranks run on. A test that passes on stock must pass with the diffs",
    )


@pytest.fixture(scope="session")
def launcher():
    with contextlib.closing(Launcher(preload=["pytest"])) as shared:
        yield shared


@pytest.fixture(scope="session")
def workspace(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="session")
def patched():
    """Ranks that import the libraries with every diff."""
    with diffs.launcher_on("patched", lambda patch: True) as launcher:
        yield launcher


@pytest.fixture
def diff_lab(request, workspace, tmp_path):
    if "ddp-unwrap" not in diffs.FIXES:
        pytest.skip("no transformers series for this stack")
    return LabWithoutShim(request.getfixturevalue("patched"), workspace, tmp_path)


@pytest.fixture
def lab(request, launcher, workspace, tmp_path):
    """`support.IN_BOTH_MODES` gives this its parameter."""
    mode = getattr(request, "param", request.config.getoption("mode"))
    if mode == "diffs":
        return request.getfixturevalue("diff_lab")
    return (Lab if mode == "shim" else LabWithoutShim)(launcher, workspace, tmp_path)
