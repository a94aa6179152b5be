import json

import pytest
from typer.testing import CliRunner

from vllm_hwplugin.cli import app
from vllm_hwplugin.cli.common import QUIET_SETTINGS


@pytest.fixture
def run_command(monkeypatch):
    """Runs `vllm-hwplugin ARGS` in this process. With --json, `.report` is the parsed output."""
    for name, value in QUIET_SETTINGS.items():  # So that they are removed after the test.
        monkeypatch.setenv(name, value)

    def run(*args):
        result = CliRunner().invoke(app, [str(arg) for arg in args], catch_exceptions=False)
        if "--json" in args and result.exit_code != 2:
            result.report = json.loads(result.stdout)
        return result

    return run
