"""Sharing one ``ssh -G`` between hosts must never change what a host gets."""

import shutil
import subprocess

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import require

from launchlib.spec.ssh import SSH
from launchlib.transport.ssh_attempt import Attempt
from launchlib.transport.ssh_config import Config

NAMES = ["a1", "a2", "b1", "A1"]
LINES = [
    *(
        "Host a1",
        "Host a? !a2",
        "host=*",
        "Host b1 a2\r",
        'Host "a2"',
        "Host a1 # a2",
        "Host A*",
        "Host a1,a2",
    ),
    *("HostName %h.test", "hostname = 10.0.0.1", "HostName 10.1", "HostName B.test # note"),
    *("\tPort 2200", "User me", "IdentityFile /keys/%h", "UserKnownHostsFile /known/%h", "ControlPath /c/%C"),
    *("Include {included}", "Match host a1.test", "", "# note"),
]


@pytest.fixture(autouse=True)
def _needs_ssh():
    require(shutil.which("ssh"), "needs the ssh program")


@settings(derandomize=True, max_examples=25, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.sampled_from(LINES), min_size=3, max_size=8))
def test_every_host_gets_what_ssh_itself_says(tmp_path, lines):
    (tmp_path / "included").write_text("Port 23\nHost *1\nUser other\nHostName inner-%h\n")
    (tmp_path / "config").write_text("\n".join(lines).format(included=tmp_path / "includ*"))
    config = Config(SSH(config_file=tmp_path / "config"))
    for name in NAMES:
        target = config.resolve(name, None, None, Attempt(60))
        options = {**target.options, "host": [name], "hostname": [target.hostname]}
        truth = subprocess.check_output(["ssh", "-GT", "-F", tmp_path / "config", name], text=True)
        ours = {f"{keyword} {value}" for keyword, values in options.items() for value in values}
        assert ours - {f"host {name}"} == {
            line for line in truth.splitlines() if not line.startswith("host ")
        }


def test_hosts_that_differ_only_in_address_share_one_answer(tmp_path):
    (tmp_path / "config").write_text(
        "Host a\nHostName 10.0.0.1\nHost b\nHostName 10.0.0.2\nHost *\nUser me\n"
    )
    config = Config(SSH(config_file=tmp_path / "config"))
    a, b = (config.resolve(name, None, None, Attempt(60)) for name in "ab")
    assert (a.hostname, b.hostname) == ("10.0.0.1", "10.0.0.2")
    assert a.options is b.options
