"""Which interpreter gets to run the agent."""

import subprocess

import pytest

from launchlib.controller.agents.bootstrap import Interpreters, _shell_line


@pytest.mark.parametrize(
    ("answer", "is_taken"),
    [
        ("echo Python 3.8.0", True),
        ("echo Python 3.10.12", True),
        ("echo a wrapper says hello; echo Python 3.14.0rc1", True),
        ("echo Python 3.7.18", False),
        ("echo Python 3.1.4", False),
        ("echo Python 2.7.18 >&2", False),
        ("exit 127", False),
    ],
)
def test_only_python_3_8_or_newer_is_taken(tmp_path, answer, is_taken):
    python = tmp_path / "the caller's python"
    python.write_text(f'#!/bin/sh\nif [ "$1" = -V ]; then {answer}; else echo taken; fi\n')
    python.chmod(0o700)
    line = _shell_line(Interpreters(str(python)), 0)
    done = subprocess.run(["/bin/sh", "-c", line], env={"PATH": tmp_path}, capture_output=True, text=True)
    assert done.stdout == ("taken\n" if is_taken else "")
    assert ("found no Python 3.8 or newer" in done.stderr) != is_taken
