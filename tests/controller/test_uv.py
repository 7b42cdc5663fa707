"""A project's locked environment, built by the real uv on hosts that reach only the test's index."""

import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import wait_until
from support.commandline import DIRECT, LAUNCHLIB, launchlib
from support.file_hosts import write
from support.launching import engine
from support.pythons import other_pythons
from support.uv_projects import MINOR, UV, Index, install_uv, source

from launchlib import EnvSpec, HostError, Launcher, Role, SpecError, Unavailable
from launchlib.agent.uv_build import newest_wheel, python_for

ENVS = ".cache/launchlib/envs"


@pytest.fixture(scope="module")
def served(shared_network, tmp_path_factory):
    with Index(tmp_path_factory.mktemp("index"), shared_network.controller_address) as index:
        yield index


@pytest.fixture
def index(served, network):
    served.asked.clear()
    yield served
    served.flows.set()


def on(network, project, count=1, variables=None, **fields):
    for host in network.hosts[:count]:
        install_uv(host)
    env = EnvSpec(variables, **{"sync": project, "uv": True, **fields})
    hosts = network.hostset(1, count=count)
    return Launcher(hosts, ssh=network.ssh, env=env, via="direct", backend=None, echo=False)


def environments(host):
    """The whole ones, and all folders."""
    shelf = host.disk(host.home / ENVS)
    return [path for path in shelf.glob("*") if path.is_symlink()], [*shelf.glob("*.*")]


def has_built(result):
    return any("building" in notice for notice in result.notices)


@pytest.mark.parametrize(
    ("pins", "for_a_command", "for_a_function"),
    [
        ("", "3.11", "3.11"),
        ("\ufeff# ours\r\n\r\n3.12\r\n3.11\r\n", "3.12", "3.11"),
        ("3.11.7\n", "3.11.7", "3.11.7"),
        ("cpython@3.11", "cpython@3.11", "cpython@3.11"),
        ("3.13.11", "3.13.11", "3.11"),
    ],
)
def test_a_pin_holds_unless_a_function_could_not_travel(pins, for_a_command, for_a_function):
    assert python_for(pins, "", "3.11", False) == for_a_command
    assert python_for(pins, "", "3.11", True) == for_a_function


@pytest.mark.parametrize(
    ("allowed", "for_a_command", "for_a_function"),
    [
        (">=3.8", "3.11", "3.11"),
        (">=3.9.2, <4", "3.11", "3.11"),
        (">=3.12", "3.12", "3.11"),
        ("==3.10.*", "3.10", "3.11"),
        (">=3.8, <3.11", "3.10", "3.11"),
        (">=3.8, <3.11.0", "3.10", "3.11"),
        (">=3.12.3", "==3.12.*, >=3.12.3", "3.11"),
        (">=3.8, <3.11.4", *["==3.11.*, >=3.8, <3.11.4"] * 2),
    ],
)
def test_without_a_pin_the_python_is_the_nearest_to_the_caller_s(allowed, for_a_command, for_a_function):
    lock = f'version = 1\r\nrequires-python = "{allowed}"\r\n'
    assert python_for("", lock, "3.11", False) == for_a_command
    assert python_for("", lock, "3.11", True) == for_a_function


def test_the_wheel_is_the_newest_that_stands_and_runs_anywhere():
    def link(version, platform, more=""):
        return f'<a {more}\n href="../uv-{version}-py3-none-{platform}.whl#sha256=1">x</a>'

    page = "".join(
        [
            link("0.9.9", "musllinux_1_1_x86_64"),
            link("0.10.0", "manylinux_2_17_x86_64.manylinux2014_x86_64"),
            link("0.10.0", "musllinux_1_1_x86_64", 'data-requires-python=">=3.8"'),
            link("0.10.1", "musllinux_1_1_x86_64", 'data-yanked=""'),
            link("0.11.0rc1", "musllinux_1_1_x86_64"),
            link("0.12.0", "macosx_10_12_x86_64"),
            link("0.12.0", "manylinux_2_17_aarch64.musllinux_1_1_aarch64"),
        ]
    )
    assert newest_wheel(page, "x86_64") == "../uv-0.10.0-py3-none-musllinux_1_1_x86_64.whl#sha256=1"
    assert "0.12.0" in newest_wheel(page, "aarch64")
    with pytest.raises(ValueError, match="none for riscv64"):
        newest_wheel(page, "riscv64")


@pytest.mark.parametrize("uv", [1, None, "", "/usr/bin/uv", "--extra 'a", "--no-editable", ["--project=a"]])
def test_what_uv_cannot_be(uv):
    with pytest.raises(SpecError, match="uv"):
        EnvSpec(uv=uv)


def test_a_plan_says_what_is_built_and_refuses_what_cannot_be():
    env = EnvSpec(uv="--extra more") | EnvSpec(sync="/code")
    text = str(Launcher("gpu01:2", env=env).plan("python train.py"))
    assert "uv sync --extra more" in text and "/code/.venv/bin/python" in text
    with pytest.raises(SpecError, match="name its folder"):
        Launcher("gpu01:2", env=EnvSpec(uv=True)).plan("python train.py")
    with pytest.raises(SpecError, match="all roles"):
        Role("worker", "true", env=EnvSpec(uv=True))


@pytest.mark.parametrize(
    ("files", "remedy"),
    [
        ({"part/a.py": ""}, "no pyproject.toml either"),
        ({"part/pyproject.toml": ""}, "Run `uv lock` there[.]"),
        ({"part/pyproject.toml": "", "uv.lock": ""}, "part of the workspace"),
    ],
)
def test_a_missing_lock_is_refused_before_any_login(tmp_path, files, remedy):
    with pytest.raises(SpecError, match=remedy):
        Launcher("host.invalid", env=EnvSpec(sync=write(tmp_path, files) / "part", uv=True)).run("true")


def test_a_function_on_a_host_with_no_uv_and_another_python(network, index, tmp_path):
    def look():
        import sys

        import tool

        return sys.version_info[:2], sys.base_prefix, tool.VERSION

    host, (version, other) = network.hosts[0], next(iter(other_pythons().items()))
    prefix = Path(os.path.realpath(other)).parents[1]
    host.mount(prefix)
    host.hide("/opt/env")
    host.run(f"mkdir /opt/env/bin && ln -s {other} /opt/env/bin/python3")
    bare = Launcher("node0", ssh=network.ssh, via="direct", backend=None, echo=False)
    with pytest.raises(HostError, match=f"is Python {version} and the caller is Python {MINOR}"):
        bare.call(look)
    files = {".gitignore": "uv.lock\n.python-version", ".python-version": version}
    env = EnvSpec(
        {"PIP_INDEX_URL": f"{index.url}/simple"}, sync=index.project(tmp_path, files=files), uv=True
    )
    with pytest.raises(HostError, match=r"(?s)uv is not installed.*404.*Put uv on PATH"):
        bare.replace(env=env).call(look)
    index.add_uv()
    pinned = bare.replace(env=env).run(["python", "-c", "import sys, tool; print(sys.version)"])
    assert pinned.stdout(0).startswith(f"{version}.")
    result = bare.replace(env=env | index.add_python()).run(look)
    [(minor, base, tool)] = result.values
    assert ("{}.{}".format(*minor), tool) == (MINOR, "1.0") and ".local/share/uv" in base
    assert [text for text in result.notices if text.startswith("node0: Installed 2 packages")]


def test_each_job_imports_its_own_copy_from_one_build(network, index, tmp_path):
    version = "import importlib.metadata as m; print(m.version('study'))"
    steps = f'set -e; uv sync; tell; uv run tell; python -c "{version}"'
    project = index.project(tmp_path, ["tool==1.0", "installed-torch"], files={"steps.sh": steps})
    launcher = on(network, project, count=2)
    ask = "__import__('study').WORD, __import__('os').getcwd() in __import__('study').__file__"
    with launcher.replace(warm=True).connect() as cluster:
        with cluster.session() as first:
            write(project, {"src/study/__init__.py": source("second")})
            with cluster.session() as second:
                assert second.execute(ask) == [("second", True)] * 2
                assert first.execute(ask) == [("first", True)] * 2
                # Forks of one interpreter have its addresses.
                assert first.execute("id(len)") == second.execute("id(len)")
        result = cluster.run("bash steps.sh")
    assert result.stdout(1) == "second\nsecond\n1.0\n" and not has_built(result)
    assert [len(found) for host in network.hosts[:2] for found in environments(host)] == [1] * 4
    write(project, {"fit.py": "import os, study; print(study.WORD, os.environ['WORLD_SIZE'])"})
    assert (
        launcher.replace(via="torchrun").run("uv run torchrun --nproc-per-node 1 fit.py").stdout(1)
        == "second 2\n"
    )
    assert launcher.replace(via=engine("mpich5")).run("python fit.py").stdout(1) == "second 2\n"


def test_a_new_lock_gets_a_new_environment_and_a_stale_one_an_error(network, index, tmp_path):
    launcher = on(network, index.project(tmp_path))
    command = ["python", "-c", "import tool; print(tool.VERSION)"]
    assert launcher.run(command).stdout(0) == "1.0\n"
    settings = tmp_path / "pyproject.toml"
    settings.write_text(settings.read_text().replace("tool==1.0", "tool==2.0"))
    with pytest.raises(
        HostError, match=r"(?s)uv could not build.*needs to be updated.*take the lock as it is"
    ):
        launcher.run(command)
    report = launcher.check()
    assert not report.ok and "needs to be updated" in str(report)
    assert launcher.replace(env=launcher.env | EnvSpec(uv="--frozen")).run(command).stdout(0) == "1.0\n"
    index.project(tmp_path, ["tool==2.0"])
    [host] = launcher.check().hosts
    assert host.ok and ENVS in host.python
    result = launcher.run(command)
    assert result.stdout(0) == "2.0\n" and not has_built(result)


def test_a_project_that_rules_out_the_caller_s_python_and_a_job_that_moves_its_cache(network, tmp_path):
    host, other = network.hosts[0], Path(os.path.realpath(next(iter(other_pythons().values()))))
    host.mount(other.parents[1])
    version = subprocess.check_output([other, "-V"], text=True).split()[1]
    settings = f"[project]\nname='study'\nversion='1'\nrequires-python='=={version}'\n"
    write(tmp_path, {"pyproject.toml": settings + "[tool.uv]\npython-downloads='never'"})
    subprocess.run([UV, "lock", "-q", "--no-cache", "--python", other], cwd=tmp_path, env={}, check=True)
    activate = f"export XDG_CACHE_HOME=$HOME/scratch PATH=$PATH:{other.parent}"
    with on(network, tmp_path, activate=activate).connect() as cluster:
        assert cluster.run("python -V").stdout(0) == f"Python {version}\n"
        with pytest.raises(HostError, match="A function runs on the caller's Python"):
            cluster.call(int)
        with pytest.raises(Unavailable, match="uv add torch"):
            cluster.replace(via="torchrun").run("python -m train")
    assert host.run("ls scratch").stdout == "uv\n" and len(environments(host)[0]) == 1


def test_a_dependency_that_does_not_travel(network, index, tmp_path):
    wheel = next(index.folder.glob("simple/tool/*.whl"))
    project = index.project(tmp_path, [f"tool @ {wheel.as_uri()}"])
    with pytest.raises(HostError, match="keep it inside the sync folder"):
        on(network, project).run("true")


def test_setuptools_with_a_compiled_part_and_a_copied_library(network, index, tmp_path):
    def compiled(number):
        return {"study/part.c": f"int number(void) {{ return {number}; }}"}

    part = "Extension('study.part', ['study/part.c'])"
    setup = f"from setuptools import *; setup(packages=['study'], ext_modules=[{part}])"
    library = "[project]\nname='library'\nversion='1'\n"
    library += "[build-system]\nrequires=['uv_build']\nbuild-backend='uv_build'"
    files = {"setup.py": setup, "lib/pyproject.toml": library, "lib/src/library/__init__.py": "N = 1"}
    project = index.project(tmp_path, [], "setuptools", {**files, **compiled(1)})
    subprocess.run(
        [UV, "add", "-q", "--no-sync", "--no-workspace", "--no-cache", "./lib"], cwd=project, check=True
    )
    code = (
        "import ctypes, glob, library, study; "
        "print(study.WORD, ctypes.CDLL(*glob.glob(study.__path__[0] + '/part*.so')).number(), library.N)"
    )
    with on(network, project).connect() as cluster:

        def run(changes):
            write(project, changes)
            result = cluster.run(["python", "-I", "-c", code])
            return result.stdout(0).strip(), has_built(result)

        assert run({}) == ("first 1 1", True)
        assert run({"study/__init__.py": source("second")}) == ("second 1 1", False)
        assert run(compiled(2)) == ("second 2 1", True)
        assert run({"lib/src/library/__init__.py": "N = 2"}) == ("second 2 2", True)


def test_hosts_with_one_home_build_once(network, index, shared, tmp_path):
    hosts = [network.hosts[number] for number in (0, 2, 3)]
    for host in hosts:
        host.disk.mount(shared, host.home, writable=True)
        host.mount(UV.parent, "/srv/tools")
    env = EnvSpec(
        {"UV_HTTP_TIMEOUT": 600},
        sync=index.project(tmp_path / "project"),
        uv="--extra more",
        prepend={"PATH": "/srv/tools"},
    )
    launcher = Launcher("node[0,2,3]", ssh=network.ssh, env=env, via="direct", backend=None, echo=False)
    index.asked.clear()
    index.flows.clear()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(launcher.run, ["python", "-c", "import slow, study; study.tell()"])
        try:
            wait_until(lambda: all(builders(host) for host in hosts), 60, "each host to want the build")
        finally:
            index.flows.set()
        result = running.result()
    assert [result.stdout(rank) for rank in range(3)] == ["first\n"] * 3
    assert len([*(shared / ENVS).glob("*.*")]) == 1
    assert len([path for path in index.asked if "/slow-" in path]) == 1


def builders(host):
    found = host.run(["pgrep", "-f", "agent[.]uv_build"], check=False).stdout
    return [host.outer_pid(int(pid)) for pid in found.split()]


@pytest.mark.parametrize("fault", ["Ctrl-C", "the host dies"])
def test_a_build_that_is_cut_short_passes_for_nothing(network, index, tmp_path, fault):
    host, launcher = network.hosts[0], on(network, index.project(tmp_path), uv="--extra more")
    flags = ["-H", "node0", "--ssh-config", network.ssh.config_file, *DIRECT, "--sync", tmp_path]
    words = ["run", *flags, "--uv-options=--extra more", "tell"]
    index.asked.clear()
    index.flows.clear()
    with subprocess.Popen([*LAUNCHLIB, *words], stderr=subprocess.PIPE, text=True) as caller:
        try:
            assert any("building" in line for line in caller.stderr)
            wait_until(lambda: any("/slow-" in path for path in index.asked), 60)
            if fault == "the host dies":
                host.kill()
                host.revive()
            else:
                caller.send_signal(signal.SIGINT)
            caller.communicate(timeout=90)
        finally:
            caller.kill()
    assert caller.returncode
    wait_until(lambda: not host.pids())
    host.disk.empty_temporary_folders()
    assert environments(host)[0] == []
    index.flows.set()
    assert launcher.run(["python", "-c", "import slow"]).ok


def test_a_stopped_build_ends_though_the_cluster_stays(network, index, tmp_path):
    host, launcher = network.hosts[0], on(network, index.project(tmp_path), uv="--extra more")
    index.asked.clear()
    index.flows.clear()

    def interrupt():
        wait_until(lambda: any("/slow-" in path for path in index.asked), 60)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with launcher.connect() as cluster, ThreadPoolExecutor() as pool:
        with pytest.raises(KeyboardInterrupt):
            pool.submit(interrupt)
            cluster.run("tell")
        wait_until(lambda: not builders(host))
        assert environments(host) == ([], [])
        index.flows.set()
        assert cluster.run("tell").stdout(0) == "first\n"


def test_clean_removes_old_environments_that_no_job_needs(network, index, tmp_path):
    host, launcher = network.hosts[0], on(network, index.project(tmp_path))
    old = launcher.run("true")
    [unneeded] = environments(host)[1]
    others = [
        launcher.replace(env=launcher.env | EnvSpec(uv=flag)).run("true") for flag in ("-q", "--no-dev")
    ]
    [recent] = [path for path in environments(host)[1] if (path / "jobs" / others[1].id).exists()]
    for path in {*environments(host)[1]} - {recent}:
        os.utime(path, (0, time.time() - 15 * 86400))
    before = {*environments(host)[1]}
    launchlib("clean", others[1].id, old.id)
    assert {*environments(host)[1]} == before - {unneeded} and len(environments(host)[0]) == 2
