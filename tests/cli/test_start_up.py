"""Which libraries a command imports, since those determine its start-up time."""

import os
import re
from importlib.metadata import version

import pytest

PROFILE = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}


def list_imports(result):
    return set(re.findall(r"\| +(\w+)$", result.stderr, re.MULTILINE))


def test_version_prints_the_installed_version(cli):
    assert cli("--version").stdout == f"drpipe {version('drpipe')}\n"


@pytest.mark.parametrize(
    ("command", "code"),
    [
        ("--help", 0),
        ("models list", 0),
        ("train . --recipie fast", 2),
        ("train missing", 2),
        ("calibrate missing --model dr --name clinic", 2),
        ("predict missing --model dr --out grades.csv", 2),
    ],
)
def test_help_and_typing_errors_need_no_numerical_library(cli, tmp_path, command, code):
    imports = list_imports(cli(*command.split(), code=code, env=PROFILE, cwd=tmp_path))
    assert "typer" in imports
    assert "numpy" not in imports
    assert not list(tmp_path.iterdir())
