import contextlib
import os

import pytest

from hfsavefix.selftest.launcher import NO_CLOUD, Launcher

os.environ.update(NO_CLOUD)  # transformers imports torch-xla into this process too
pytest.register_assert_rewrite("support")

from support import Lab  # noqa: E402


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
