import contextlib

import pytest

pytest.register_assert_rewrite("support")

from support import Lab  # noqa: E402

from hfsavefix.selftest.launcher import Launcher  # noqa: E402


@pytest.fixture(scope="session")
def launcher():
    with contextlib.closing(Launcher(preload=["pytest"])) as shared:
        yield shared


@pytest.fixture(scope="session")
def workspace(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture
def lab(launcher, workspace, tmp_path):
    return Lab(launcher, workspace, tmp_path)
