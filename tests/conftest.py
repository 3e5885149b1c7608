import contextlib

import pytest
from support import Lab

from hfsavefix.selftest.launcher import Launcher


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
