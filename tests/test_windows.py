"""raypack does not run on Windows, and says so before it does anything else."""

import sys

import pytest

import raypack


@pytest.mark.parametrize("name", ["run", "Loader", "Config"])
def test_the_library_names_wsl(name, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(raypack.RaypackError, match=r"Windows.*WSL"):
        patch.setattr(sys, "platform", "win32")
        getattr(raypack, name)


def test_the_command_names_wsl_without_a_traceback(cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        status, printed, message = cli("run", "absent.yaml")
    assert status and not printed and "WSL" in message and "Traceback" not in message
