import re

import pytest
from click.testing import CliRunner

from headrace.cli import app


@pytest.mark.parametrize("command", [*app.commands, "perf report", "perf compare"])
def test_no_flag_states_two_defaults(command):
    text = CliRunner().invoke(app, f"{command} --help").stdout
    flags = re.split(r"\n  (?=-)", text)[1:]
    assert flags
    assert [flag for flag in flags if len(re.findall(r"[Dd]efault:", flag)) > 1] == []
