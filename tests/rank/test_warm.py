"""Warm ranks beside cold ones, and the cases in which a start has to be cold."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from support import alive, wait_until
from support.pythons import bare_python, other_pythons

from launchlib import EnvSpec, Launcher, Notice, RankExited, Role

PLAIN = Launcher("localhost:2", via="direct", backend=None, warm=True, echo=False)
IS_WARM = "import sys; print('_launchlib.rank.warm' in sys.modules)"
# The interpreter that a rank's keeper was forked from.
ORIGIN = "import os; print(open(f'/proc/{os.getppid()}/stat').read().rpartition(')')[2].split()[1])"
PER_JOB = ("MASTER_PORT", "LAUNCHLIB_JOB_ID", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE")


@pytest.fixture(scope="module")
def cluster():
    with PLAIN.connect() as cluster:
        yield cluster


@pytest.fixture
def folder(tmp_path):
    shutil.copy(Path(__file__).with_name("observed.py"), tmp_path)
    return tmp_path


def compare(cluster, command, folder):
    """Run observed.py cold and warm."""
    seen, endings, draws = {}, {}, []
    for warm in (False, True):
        result = cluster.replace(warm=warm).run(command)
        for rank in range(2):
            first, *endings[warm] = result.stdout(rank).splitlines()
            report = seen[warm, rank] = json.loads(first.replace("C's buffer", ""))
            assert report.pop("is_warm") is warm
            assert (folder / f"unclosed-{warm}-{rank}").read_text() == "flushed"
            draws += report.pop("draws")
            env = report.pop("env")
            env.pop("TORCHINDUCTOR_CACHE_DIR", None)  # torch._dynamo sets it, whenever that is imported.
            report.update({f"${name}": name in PER_JOB or value for name, value in env.items()})
    for rank in range(2):
        assert seen[True, rank] == seen[False, rank]
    assert endings[True] == endings[False]
    assert [word for word in ("thread", "exit hook", "finaliser") if word not in str(endings[True])] == []
    assert len(set(draws)) == len(draws)


def notices(cluster, command):
    with cluster.start(command) as job:
        output = job.wait().stdout(0)
        return output, "".join(event.text for event in job.events() if isinstance(event, Notice))


@pytest.mark.parametrize(
    "words",
    [
        ["observed.py", "spawn", "", "a b", "-x", "é\udcff"],
        ["-m", "observed", "spawn"],
        ["-O", "-W", "ignore", "-c", "exec(open('observed.py').read())", "x"],
    ],
    ids=["script", "module", "code"],
)
def test_a_warm_rank_sees_what_a_cold_one_does(cluster, folder, words):
    env = EnvSpec({"TZ": "Asia/Tokyo", "PYTHONPATH": "/a:/b", "PYTHONUNBUFFERED": ""}, cwd=folder)
    compare(cluster.replace(env=env), ["python", *words], folder)


def test_so_it_does_on_the_oldest_and_the_newest_python(cluster, folder):
    pythons = list(other_pythons().values())
    for python in {pythons[0], pythons[-1]}:
        compare(cluster.replace(env=EnvSpec(python=python, cwd=folder)), "python observed.py", folder)


def test_so_it_does_with_torch_under_torchrun(cluster, folder):
    env = EnvSpec({"OMP_NUM_THREADS": "2"}, cwd=folder)
    cluster = cluster.replace(via="torchrun", backend="gloo", env=env)
    compare(cluster, "python observed.py torch", folder)
    origin = cluster.run(["python", "-c", ORIGIN]).stdout(0)
    find_origin = ORIGIN.removeprefix("import os; print")
    assert cluster.replace(via="direct").call(lambda: eval(find_origin, {"os": os})) == [origin.strip()] * 2


@pytest.mark.parametrize(
    "code",
    [
        "import sys; sys.exit(259)",
        "raise SystemExit('in words')",
        "1 / 0",
        "def (",
        "raise KeyboardInterrupt",
        "import os; os.kill(os.getpid(), 15)",
        "import atexit, os; atexit.register(os._exit, 5)",
        "import atexit; atexit.register(lambda: 1 / 0)",
        "import sys; sys.excepthook = lambda *_: sys.exit(6); 1 / 0",
        "import sys; sys.excepthook = lambda *_: [][0]; 1 / 0",
        "import sys; sys.stdout.close()",
        "import sys; sys.stdout = open('/dev/full', 'w'); print(1)",
    ],
)
def test_a_warm_rank_ends_as_a_cold_one_does(cluster, code):
    def ending(warm):
        with cluster.replace(hosts="localhost:1", warm=warm).start(["python", "-c", code]) as job:
            result = job.wait(check=False)
            (end,) = (event for event in job.events() if isinstance(event, RankExited))
        return end.exit_code, end.signal, result.stdout(0), result.stderr(0).splitlines()[-1:]

    assert ending(True) == ending(False)


def test_torch_imports_nothing_while_a_warm_rank_ends(cluster):
    """Each rank would pay for it, and an extension among the modules forces Python's slow teardown."""
    listen = "sys.addaudithook(lambda event, given: event == 'import' and print(given[0]))"
    code = f"import sys, torch._dynamo; print('_launchlib.rank.warm' in sys.modules); {listen}"
    assert cluster.replace(backend="gloo").run(["python", "-c", code]).stdout(0) == "True\n"


def test_later_jobs_reuse_the_interpreter_and_see_fresh_code(cluster, project):
    project.write("main.py", f"import helper; helper.runs += 1; print(helper.runs)\n{ORIGIN}")
    cluster = cluster.replace(env=EnvSpec({"PYTHONDONTWRITEBYTECODE": "1"}, cwd=project.folder))
    outputs = []
    for start in (0, 0, 5):
        project.write("helper.py", f"runs = {start}")
        outputs.append(cluster.run("python main.py").stdout(0).split())
    assert [runs for runs, _ in outputs] == ["1", "1", "6"]
    assert len({origin for _, origin in outputs}) == 1
    os.kill(int(outputs[0][1]), signal.SIGKILL)
    wait_until(lambda: not alive(int(outputs[0][1])))
    assert cluster.run(["python", "-c", IS_WARM]).stdout(0) == "True\n"


def test_an_installed_package_retires_the_interpreter(cluster, tmp_path):
    env = EnvSpec(python=bare_python(tmp_path))
    packages = next(tmp_path.glob("lib/*/site-packages"))
    for version in ("1", "22"):
        (packages / "new").write_text(f"VERSION = {version}")
        (packages / "new").rename(packages / "library.py")
        result = cluster.replace(env=env, warm=["library"]).run(
            "python -c 'import library as l; print(l.VERSION)'"
        )
        assert result.stdout(0) == f"{version}\n"


def test_a_listed_module_is_imported_once_and_its_files_are_flushed(cluster, project):
    log = project.folder / "log"
    project.write("ahead.py", f"log = open({str(log)!r}, 'a'); log.write('import ')")
    cluster = cluster.replace(env={"PYTHONPATH": str(project.folder)}, warm=["ahead"])
    cluster.run(["python", "-c", "import ahead; ahead.log.write('rank ')"])
    assert log.read_text() == "import rank rank "


SPOILERS = {
    "started the thread": "threading.Thread(target=threading.Event().wait, daemon=True).start()",
    "started native threads": "c = CDLL(None); c.pthread_create(pointer(c_long()), None, c.pause, None)",
    "importing failed: RuntimeError: no": "raise RuntimeError('no')",
    "read LOCAL_RANK": "IS_FIRST = os.getenv('LOCAL_RANK', '0') == '0'",
    "initialised MPI": "sys.modules['mpi4py.MPI'] = sys",
    "initialised CUDA": "sys.modules['torch.cuda'] = types.SimpleNamespace(is_initialized=lambda: True)",
}


@pytest.mark.parametrize("why", SPOILERS)
def test_an_import_that_spoils_a_fork_means_a_cold_start(cluster, project, why):
    project.write("ahead.py", f"import os, sys, threading, types; from ctypes import *\n{SPOILERS[why]}")
    cluster = cluster.replace(env={"PYTHONPATH": str(project.folder)}, warm=["ahead"])
    output, said = notices(cluster, ["python", "-c", IS_WARM])
    assert output == "False\n"
    assert why in said


@pytest.mark.parametrize("name", ["decimel", "torch.nnn"])
def test_a_misspelt_module_is_a_warning(cluster, name):
    with pytest.warns(RuntimeWarning, match="No module named .*; check the names in warm"):
        cluster.replace(warm=[name]).run(["python", "-c", ""])


def test_what_cannot_be_forked_starts_cold_and_says_why(cluster, project):
    assert "not a plain Python call" in notices(cluster, "echo 1")[1]
    roles = [Role(name, ["python", "-c", ""]) for name in ("a", "b")]
    with cluster.start(roles) as job:
        assert any("several roles" in event.text for event in job.events() if isinstance(event, Notice))
    project.write("socket.py", "MINE = 1")
    result = cluster.replace(env=EnvSpec(cwd=project.folder)).run("python -c 'from socket import MINE'")
    assert "starting cold: socket.py has the name of a module" in result.stderr(0)


def test_a_rank_with_its_own_thread_count_starts_cold(cluster):
    def rank_env(place):
        return {"OMP_NUM_THREADS": "3"} if place.rank else {}

    result = cluster.run([Role("worker", ["python", "-c", IS_WARM], rank_env=rank_env)])
    assert [result.stdout(rank) for rank in range(2)] == ["True\n", "False\n"]
    assert "its own OMP_NUM_THREADS" in result.stderr(1)


def test_commands_are_cold_unless_asked(cluster):
    assert cluster.replace(warm=None).run([sys.executable, "-c", IS_WARM]).stdout(0) == "False\n"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("touch", "is_warm"),
    [
        ("torch.ones(1).cuda()", False),
        ("torch._C._cuda_getDeviceCount()", False),
        ("torch.cuda.is_available()", True),
    ],
)
def test_ranks_can_use_cuda_whatever_an_import_did_to_it(project, touch, is_warm):
    project.write("ahead.py", f"import torch; {touch}")
    launcher = Launcher(
        "localhost:1", env={"PYTHONPATH": str(project.folder)}, backend="nccl", warm=["ahead"]
    )
    output, said = notices(launcher, ["python", "-c", f"import torch; torch.ones(1).cuda(); {IS_WARM}"])
    assert (output, "initialised CUDA" in said) == (f"{is_warm}\n", not is_warm)
