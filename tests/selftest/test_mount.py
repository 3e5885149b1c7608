"""`selftest --dir` says what a mount cannot do."""

import json

import pytest
from support.unusual_cases import limited

from hfsavefix import cli
from hfsavefix.selftest import mount, report, scenarios


@pytest.mark.parametrize(
    ("limit", "words"),
    [("rename ENOSYS", "rename files"), ("link", "make hard links"), ("flock does nothing", "lock files")],
)
def test_a_limit_is_named(tmp_path, limit, words):
    assert mount.limits_of(tmp_path) == []
    with limited(limit):
        assert [line.partition(",")[0] for line in mount.limits_of(tmp_path)] == [words]
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_scenarios_save_on_the_mount(tmp_path, monkeypatch, capsys):
    folders = []

    def play(*arguments):
        outcome = scenarios.play(*arguments)
        folders.extend(outcome.folder.glob("saved"))
        return outcome

    monkeypatch.setattr(report, "SCENARIOS", [each for each in scenarios.SCENARIOS if each.fix == "safe-write"])
    monkeypatch.setattr(report, "play", play)
    assert cli.main(["selftest", "--json", "--dir", str(tmp_path)]) == 0
    assert json.loads(capsys.readouterr().out)["mount_cannot"] == []
    assert [folder.is_relative_to(tmp_path) for folder in folders] == [True, True]
    assert not list(tmp_path.iterdir())


def test_a_folder_that_cannot_be_written(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert cli.main(["selftest", "--dir", str(tmp_path / "file/folder")]) == 2
    assert "cannot write in" in capsys.readouterr().err
