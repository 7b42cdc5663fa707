"""A caller and a controller that lack what a Mac lacks. support/mac.py says what that is."""

import os
import shutil
import signal
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import support
from support import alive, faults, wait_until

from launchlib.spec import signals

PRELUDE = """
import os, signal, sys, time
from pathlib import Path
from launchlib import *
config, folder = sys.argv[1], Path(sys.argv[2])
launcher = Launcher(
    "node0:1,node1:1", ssh=SSH(config_file=config), via="direct", backend=None, echo=False,
    log_dir=folder / ("too long for a socket " * 5), policy=Policy(grace=0.5, lease=3600),
)
def printed(job, text):
    next(event for event in job.events() if isinstance(event, Output) and text in event.text)
"""
AT_WORK = """
from signal import SIGUSR1
try:
    launcher.replace(hosts="localhost").run("true")
    sys.exit("ranks ran here")
except HostError as error:
    assert "ranks run only on Linux" in str(error), error

os.chdir("/usr")  # The hosts have this folder too, and this Python.
assert [(p.cwd, p.argv[0]) for p in launcher.plan("python a.py").processes] == [("~", "python3")] * 2
with launcher.connect() as cluster:
    seen = cluster.call(lambda: (os.getcwd(), sys.prefix, int(SIGUSR1)))
    assert seen == [("/home/root", "/opt/env", 10), ("/home/guest", "/srv/envs/train", 10)], seen
    assert cluster.call(bytes.upper, b"large" * 500_000) == [b"LARGE" * 500_000] * 2

    project = folder / "project"
    project.mkdir()
    (project / "e\\u0301.txt").write_text("accent")
    (project / ".DS_Store").touch()
    text = "ls -A; mkdir out; echo upper >out/A; echo lower >out/a"
    result = cluster.replace(env=EnvSpec(sync=project)).run(["sh", "-c", text])
    assert result.stdout(1) == "\\xe9.txt\\n", ascii(result.stdout(1))
    fetched = {path.name.lower(): path.read_text() for path in result.download("out/*", folder / "fetched")}
    assert sorted(fetched.values()) == ["lower\\n", "upper\\n"], fetched

    for name, code, known in [("BUS", 135, signal.SIGBUS), ("PWR", 158, None)]:
        result = cluster.replace(hosts="node0:1").run(["bash", "-c", f"kill -{name} $$"], check=False)
        assert (result.failures[0].signal, result.returncode) == (known, code), result.failures

listener = "import signal, time; signal.signal(10, lambda *_: print('got 10')); print('go'); time.sleep(600)"
job = launcher.replace(hosts="node0:1").start(["python", "-uc", listener], detach=True)
printed(job, "go")
with Job.attach(job.log_dir) as visitor:
    assert visitor.signal(signal.SIGUSR1) == []
printed(job, "got 10")
print(job.log_dir)
"""
AT_HOME = """
with Job.attach(sys.argv[3]) as job:
    assert job.state == "running"
    assert job.stop().state == "stopped"
printed(launcher.start(["sh", "-c", "echo ready; sleep 600"]), "ready")
print("running", flush=True)
sys.stdin.read()
"""


@pytest.fixture
def mac(network, shared, tmp_path):
    """Gives the argv and options that run a script on a Mac of that name."""
    venv.create(shared / "mac", symlinks=True)
    [packages] = (shared / "mac").glob("lib/*/site-packages")
    shutil.copy(Path(support.__file__).with_name("mac.py"), packages)
    ours = "".join(f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages())
    (packages / "mac.pth").write_text(f"import mac\n{ours}")
    hide = (
        'mount -t tmpfs none /proc && mount -t tmpfs -o ro none /dev/shm && hostname "$0" && ulimit -Sn 256'
    )

    def start(name, script, *arguments):
        python = [shared / "mac/bin/python", "-c", PRELUDE + script, network.ssh.config_file, tmp_path]
        argv = ["unshare", "--mount", "--uts", "sh", "-c", f'{hide} && exec "$@"', name, *python, *arguments]
        env = {**os.environ, "MAC_PROCESSES": tmp_path / "processes"}
        return subprocess.Popen(argv, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    return start


def test_a_day_on_a_mac(network, mac, tmp_path):
    with mac("office-17", AT_WORK) as caller:
        folder = caller.stdout.read().removesuffix("\n")
    assert caller.returncode == 0
    controller = faults.controller_pid()
    assert "10240" in next(
        line for line in Path(f"/proc/{controller}/limits").read_text().splitlines() if "open files" in line
    )
    faults.kill(controller)
    wait_until(lambda: not alive(controller))

    with mac("laptop.home", AT_HOME, folder) as caller:
        assert caller.stdout.readline() == "running\n"
        faults.kill(faults.controller_pid(), caller.pid)
    faults.wait_until_clean(network.hosts, 60)  # By the will, since the lease is an hour.
    disguised = (tmp_path / "processes").read_text()
    assert "controller.main import" in disguised and "carry_out_will" in disguised


def test_the_table_of_signals_is_this_linux_s():
    assert {one.name: one.value for one in signal.Signals}.items() <= signals.ON_LINUX.items()
    assert signals.to_linux("SIGPOLL") == signals.to_linux(signal.SIGIO) == 29


def test_a_host_that_is_a_mac_says_so():
    code = (
        "import os, types; from launchlib.agent.boot import boot\n"
        "os.uname = lambda: types.SimpleNamespace(sysname='Darwin'); boot({}, '', {}, {})"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stderr == "ranks run only on Linux, and this is Darwin\n"
