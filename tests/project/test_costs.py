"""What each process loads before any work is done. Speed is measured in benchmarks/; this counts."""

import collections
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from launchlib import Launcher
from launchlib.client import connection
from launchlib.controller.agents import bootstrap


def loaded_by(code):
    """The names of the modules that this adds to a new interpreter."""
    code = f"import sys; before = set(sys.modules)\n{code}\nprint(*set(sys.modules) - before)"
    return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


def parts(modules):
    return {name.split(".")[1] for name in modules if name.startswith("launchlib.")}


def packages(modules):
    tops = {name.partition(".")[0] for name in modules}
    return {top for top in tops if not top.startswith("_")} - sys.stdlib_module_names - {"launchlib"}


def test_a_rank_that_logs_metrics_loads_nothing_else():
    loaded = loaded_by("from launchlib import log_metrics, should_stop")
    assert parts(loaded) <= {"old_pickles", "rank", "runtime"} and not packages(loaded)


def test_a_launcher_is_described_without_what_plans_and_runs_it():
    loaded = loaded_by("from launchlib import Launcher; Launcher('gpu[1-2]:8')")
    assert not parts(loaded) & {"client", "controller", "failure", "jobstore", "planning", "transport"}
    assert packages(loaded) == {"attr", "attrs"}


def test_the_caller_loads_nothing_heavy_even_for_a_launch():
    loaded = loaded_by(
        "import launchlib; launchlib.Launcher('localhost', backend=None, via='direct').run('true')"
    )
    assert packages(loaded) == {"attr", "attrs"}
    assert not loaded & {
        "asyncio",
        "launchlib.client.session",
        "launchlib.client.pool",
        "launchlib.controller",
    }


def test_the_controller_starts_without_the_callers_code_and_without_ssh():
    loaded = loaded_by("import launchlib.controller.main")
    assert not parts(loaded) & {"client", "launcher"}
    assert packages(loaded) == {"attr", "attrs"}


def test_logins_at_the_same_time_pack_the_agent_once():
    def log_in(_):
        start = bootstrap.Bootstrap()
        stream = mock.Mock(**{"read.side_effect": [f"launchlib-{start._token}".encode(), b""]})
        stream.errors.return_value = ""
        with pytest.raises(bootstrap.BootFailed, match="did not start"):
            start.run(stream, bootstrap.Interpreters(sys.executable), {"journal": False, "folder": ""})

    bootstrap._agent_files.cache_clear()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(log_in, range(8)))
    assert bootstrap._agent_files.cache_info().misses == 1


def test_a_host_loads_starts_and_writes_little_for_a_plain_command(network, monkeypatch):
    """The boot code is given an audit hook, which the guard, the agent and the keeper inherit."""
    spy = (
        "import posix, sys\n"
        "def note(event, details):\n"
        "    is_new = event == 'open' and details[2] & posix.O_TRUNC\n"
        "    if is_new or event in ('import', 'os.fork', 'subprocess.Popen'):\n"
        "        log = posix.open('/tmp/noted', posix.O_WRONLY | posix.O_APPEND | posix.O_CREAT)\n"
        "        posix.write(log, f'{event} {details and details[0]}\\n'.encode())\n"
        "        posix.close(log)\n"
        "sys.addaudithook(note)\n"
    )
    patch = (
        "from launchlib.controller.agents import bootstrap; source = bootstrap._boot()[0].decode(); "
        f"source = source.replace('import _socket', {spy!r} + 'import _socket', 1); "
        "bootstrap._boot = lambda: (source, None, None); "
    )
    monkeypatch.setattr(
        connection, "_ENTRY", connection._ENTRY.replace("from launchlib", patch + "from launchlib")
    )
    hosts = network.hosts[0], network.hosts[2], network.hosts[3]
    Launcher([host.name for host in hosts], ssh=network.ssh, via="direct", backend=None).run(["true"])
    noted = collections.defaultdict(list)
    for line in hosts[1].disk("/tmp/noted").read_text().splitlines():
        noted[line.split()[0]].append(line.split()[1])
    for host in hosts:
        host.disk("/tmp/noted").unlink()
    assert (len(noted["os.fork"]), noted["subprocess.Popen"]) == (3, [])  # The agent, the keeper, the rank.
    assert 0 < len(noted["open"]) <= 60
    slow = {"encodings.idna", "pathlib", "shutil", "signal", "socket", "subprocess", "threading", "typing"}
    assert "ctypes" in noted["import"] and not slow & set(noted["import"])
