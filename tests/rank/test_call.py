"""``call`` without torch: what travels in each direction, and what happens when something cannot."""

import dataclasses
import enum
import functools
import os
import signal
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import pytest
from support import alive, wait_until
from support.launching import MPIS, engine
from support.pythons import bare_python, other_pythons

from launchlib import EnvSpec, HostError, JobFailed, Launcher, LaunchError, SpecError
from launchlib.backends import Gloo

PLAIN = Launcher("localhost:2", via="direct", backend=None, echo=False)


@pytest.fixture(scope="module")
def cluster():
    with PLAIN.connect() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    return EnvSpec(python=bare_python(tmp_path_factory.mktemp("bare") / "env"), cwd="/", unset=["PYTHONPATH"])


@pytest.mark.parametrize("via", ["direct", "warm", *MPIS])
def test_values_come_back_by_rank(via):
    launcher = PLAIN.replace(warm=True) if via == "warm" else PLAIN.replace(via=engine(via))
    offset = 10
    values = launcher.call(lambda a, *, fn: (a * int(os.environ["RANK"]) + offset, fn), 3, fn="mine")
    assert values == [(10, "mine"), (13, "mine")]


def test_values_around_the_size_of_a_parcel_arrive_whole(cluster):
    data = os.urandom(1 << 21)
    sizes = range((1 << 20) - 24, (1 << 20) + 1)
    with cluster.session() as session:
        session.push(data=data)
        assert all(session.execute(f"data[:{size}]") == [data[:size]] * 2 for size in sizes)
    assert cluster.call(bytes, data) == [data, data]


def test_classes_and_closures_travel_both_ways(cluster):
    class Phase(enum.Enum):
        TRAIN = 1

    @dataclasses.dataclass
    class Config:
        phase: Phase
        rank: int = -1

        def doubled(self):
            return 2 * self.rank

    def work(config):
        rank = int(os.environ["RANK"])

        class BornThere:
            def tell(self):
                return rank

        return dataclasses.replace(config, rank=rank), BornThere(), lambda x: x + rank

    method = Config.doubled
    config, foreign, closure = cluster.call(work, Config(Phase.TRAIN))[1]
    assert type(config) is Config
    assert config.phase is Phase.TRAIN
    assert Config.doubled is method
    assert (config.doubled(), foreign.tell(), closure(1)) == (2, 1, 2)


def test_cached_functions_and_properties_travel_both_ways(cluster):
    @functools.lru_cache(maxsize=7)
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    class Series:
        @functools.cached_property
        def tenth(self):
            return fibonacci(10)

    tenth, series, returned = cluster.call(lambda: (Series().tenth, Series(), fibonacci))[0]
    assert (tenth, series.tenth, returned(10), returned.cache_info().maxsize) == (55, 55, 55, 7)


def test_a_rank_has_its_own_variables_and_random_numbers_however_they_were_imported(cluster):
    from os import environ
    from random import randbytes, random

    from numpy.random import rand

    first, second = cluster.call(lambda: (environ["RANK"], random(), randbytes(8), rand()))
    assert all(ours != theirs for ours, theirs in zip(first, second, strict=True))


def test_a_rank_can_pickle_an_argument_whose_class_is_from_a_cell(cluster, monkeypatch):
    import pickle

    config = type("Config", (), {"__module__": "__main__", "rate": 2})
    monkeypatch.setattr(sys.modules["__main__"], "Config", config, raising=False)
    assert cluster.call(lambda given: pickle.loads(pickle.dumps(given)).rate, config()) == [2, 2]


@pytest.mark.parametrize("line", ["from . import units as u", "from .units import Unit as u"])
def test_a_closure_brings_what_it_imports_from_its_own_package(cluster, project, line):
    project.write("lab/__init__.py", "")
    project.write("lab/units.py", "SCALE = 2\nclass Unit: SCALE = 2")
    maker = project.load("lab.maker", f"def make():\n def work():\n  {line}; return u.SCALE\n return work")
    assert cluster.call(maker.make()) == [2, 2]


def test_a_script_needs_no_guard_and_is_never_forked(project):
    project.write(
        "sweep.py",
        """
        import launchlib
        def square(x):
            return x * x
        print("sweep runs")
        values = launchlib.Launcher("localhost:2", via="direct", backend=None).call(square, 3)
        """,
    )
    script = project.write(
        "main.py",
        """
        import os, launchlib
        os.register_at_fork(before=lambda: print("forked"))
        print("main runs")
        class Box:
            size = 4
        def make():
            return Box()
        boxes = launchlib.Launcher("localhost:2", via="direct", backend=None, warm=True).call(make)
        import sweep
        print([isinstance(box, Box) for box in boxes], sweep.values)
        """,
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=100)
    assert done.stdout == "main runs\nsweep runs\n[True, True] [9, 9]\n"
    assert [line.partition(",")[0] for line in done.stderr.splitlines()] == ["[launchlib] backend none"] * 2


def test_an_exception_comes_back_with_the_lines_of_its_cell(bare):
    from IPython.core.compilerop import CachingCompiler

    cell = textwrap.dedent(
        """
        import os
        class Diverged(Exception):
            def __init__(self, step, loss):
                super().__init__(f"loss {loss} at step {step}")
                self.step = step
        def train():
            if os.environ["RANK"] == "1":
                raise Diverged(7, "nan")  # only in the cell
        """
    )
    namespace = {"__name__": "__main__"}
    exec(compile(cell, CachingCompiler().cache(cell, 1), "exec"), namespace)
    with pytest.raises(JobFailed, match="only in the cell") as caught:
        PLAIN.replace(env=bare).call(namespace["train"])
    cause = caught.value.cause
    assert type(cause.exception) is namespace["Diverged"]
    assert (cause.rank, cause.exception.step, str(cause.exception)) == (1, 7, "loss nan at step 7")
    assert "_launchlib" not in cause.traceback


def test_an_exception_that_cannot_travel_leaves_its_traceback(cluster):
    def work():
        raise ValueError("holding", threading.Lock())

    with pytest.raises(JobFailed, match=r"ValueError: \('holding'") as caught:
        cluster.call(work)
    assert caught.value.cause.exception is None


def test_what_cannot_be_sent_is_named(cluster):
    lock = threading.Lock()
    with pytest.raises(SpecError, match="'lock', which <lambda> uses, cannot be sent"):
        cluster.call(lambda: lock.locked())
    with pytest.raises(SpecError, match="argument 2 cannot be sent"):
        cluster.call(print, 1, (x for x in ()))
    with pytest.raises(SpecError, match="argument 'file' cannot be sent"):
        cluster.call(print, file=lock)
    with pytest.raises(SpecError, match=r"run a command with run\(\)"):
        cluster.call("python train.py")


def test_what_cannot_be_sent_is_found_behind_other_functions(cluster):
    class Trainer:
        def fit(self):
            pass

    def inner():
        return lock, outer, not_yet_assigned

    def outer():
        return inner()

    lock = (trainer := Trainer()).lock = threading.Lock()
    for function in (outer, functools.partial(outer)):
        with pytest.raises(SpecError, match="'lock', which inner uses, cannot be sent"):
            cluster.call(function)
    with pytest.raises(SpecError, match="the Trainer that fit belongs to cannot be sent"):
        cluster.call(trainer.fit)
    not_yet_assigned = None


def test_what_cannot_come_back_is_named(cluster):
    class Brittle:
        def __reduce__(self):
            return int, ("no number",)

    with pytest.raises(JobFailed, match="the returned lock cannot be sent to the caller"):
        cluster.call(lambda: threading.Lock())
    with pytest.raises(LaunchError, match="the value from rank 0 cannot be loaded here"):
        cluster.call(Brittle)


def test_a_rank_that_exits_is_not_waited_for(cluster):
    with pytest.raises(LaunchError, match="rank 0 exited before"):
        cluster.call(sys.exit, 0)
    with pytest.raises(JobFailed, match="exited with code 3"):
        cluster.call(os._exit, 3)


def test_an_interrupt_stops_the_ranks_and_spares_the_cluster(cluster, tmp_path):
    def work():
        (tmp_path / str(os.getpid())).touch()
        threading.Event().wait()

    def interrupt():
        wait_until(lambda: len(list(tmp_path.iterdir())) == 2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        cluster.call(work)
    assert not any(alive(int(path.name)) for path in tmp_path.iterdir())
    assert cluster.call(int) == [0, 0]


def test_another_version_of_python_is_refused(network):
    version, python = next(iter(other_pythons().items()))
    ours = "{}.{}".format(*sys.version_info)
    network.hosts[0].mount(Path(python).parents[1])
    local = PLAIN.replace(env=EnvSpec(python=python))
    for start in (lambda: local.call(int), local.replace(hosts="node0", ssh=network.ssh).session):
        with pytest.raises(HostError, match=f"is Python {version} and the caller is Python {ours}"):
            start()


def test_a_package_that_the_host_lacks_is_named(bare):
    with pytest.raises(JobFailed, match="No module named 'attrs'"):
        PLAIN.replace(env=bare).call(lambda: __import__("attrs"))


@pytest.mark.parametrize("via", ["direct", "openmpi4"])
def test_local_modules_reach_hosts_that_have_nothing(network, project, bare, via):
    project.write("lab/__init__.py", "from .units import SCALE")
    project.write("lab/units.py", "SCALE = 2")
    project.write("lab/late/extra.py", "BONUS = 1  # in a folder with no __init__.py")
    experiment = project.load(
        "experiment",
        """
        import importlib.util, os
        from launchlib import JobFailed, Launcher
        import lab

        class Score(int):
            pass

        def work(misuse: Launcher | None = None):
            from lab.late import extra
            assert not os.path.exists(__file__) and not importlib.util.find_spec("cloudpickle")
            try:
                return Launcher() if misuse else Score(lab.SCALE * int(os.environ["RANK"]) + extra.BONUS)
            except JobFailed:
                pass
        """,
    )
    for host in network.hosts[:2]:
        host.mount(Path(bare.python).parents[1])
    launcher = PLAIN.replace(hosts=network.hostset([1, 2]), ssh=network.ssh, env=bare, via=engine(via))
    with launcher.connect() as cluster:
        scores = cluster.call(experiment.work)
        assert scores == [1, 3, 5]
        assert type(scores[0]) is experiment.Score
        with pytest.raises(JobFailed, match="launchlib is not installed on this host") as caught:
            cluster.call(experiment.work, misuse=True)
    assert "return Launcher() if misuse" in caught.value.cause.traceback


@pytest.mark.parametrize("warm", [False, True, ["settings"]])
def test_an_edit_is_never_missed(project, warm):
    path = project.write("settings.py", "RATE = 1")
    model = project.load("model", "from settings import RATE\ndef rate(): return RATE")
    env = EnvSpec({"PYTHONPATH": str(project.folder)})
    with PLAIN.replace(warm=warm, env=env).connect() as cluster:
        assert cluster.call(model.rate) == [1, 1]
        was = path.stat()
        path.write_text("RATE = 2")
        os.utime(path, ns=(was.st_atime_ns, was.st_mtime_ns))  # Python's own cache is now fooled.
        assert cluster.call(model.rate) == [2, 2]


def test_a_folder_without_code_does_not_hide_the_hosts_package(project, tmp_path):
    (project.folder / "tracker").mkdir()
    (tmp_path / "tracker.py").write_text("NAME = 'installed'")

    def work():
        import tracker

        return tracker.NAME

    assert PLAIN.replace(env={"PYTHONPATH": str(tmp_path)}).call(work) == ["installed"] * 2


def test_a_local_module_may_have_the_name_of_a_standard_one(project, cluster):
    assert cluster.call(project.load("sched", "def mine(): return 1").mine) == [1, 1]


def test_no_rank_leaves_while_a_peer_still_joins_the_group():
    class Straggling(Gloo):
        setup = """
import time, torch.distributed as dist
def join_slowly(*arguments, join=dist.init_process_group, **options):
    join(*arguments, **options)
    if dist.get_rank():
        time.sleep(1)
        dist.distributed_c10d._get_default_store().add("still joining", 1)
dist.init_process_group = join_slowly
"""

    def leave():
        import torch.distributed as dist

        dist.destroy_process_group()

    assert Launcher("localhost:2", via="direct", backend=Straggling()).call(leave) == [None, None]
