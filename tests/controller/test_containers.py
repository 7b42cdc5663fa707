"""Ranks in the real apptainer, on hosts whose only torch is in the image."""

import sys
from pathlib import Path

import pytest
from support import alive, faults, images, outages, wait_until
from support.file_hosts import write
from support.images import apptainer
from support.launching import engine
from support.uv_projects import Index, install_uv

from launchlib import EnvSpec, HostError, Job, JobFailed, Launcher, Policy, SpecError

# Each entry gets a /tmp, a home, a process table and variables of its own.
CONTAINED = "--containall --scratch $HOME"
WITH_HOME = "--containall --bind $HOME"
WAITS = """\
import os, subprocess, time
def wait_for_the_test():
    while not os.path.exists("/srv/signs/go"):
        time.sleep(0.02)
subprocess.Popen(["sleep", "600"], start_new_session=True)
print("waiting", flush=True)
wait_for_the_test()
print("done")
"""


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    return images.build_image(tmp_path_factory.mktemp("image"))


@pytest.fixture
def hosts(network, image, tmp_path):
    """One of them is root, and the other is not."""
    (tmp_path / "signs").mkdir()
    for host in network.hosts[:2]:
        images.provide(host, image)
        host.mount(tmp_path / "signs", "/srv/signs")
    return network.hosts[:2]


def inside(network, options="", count=2, **fields):
    env = EnvSpec(container=apptainer(f"--bind /srv/signs {options}"), **fields)
    hosts = network.hostset(1, count=count)
    return Launcher(
        hosts, ssh=network.ssh, env=env, via="direct", backend=None, echo=False, policy=Policy(lease=120)
    )


def wait_for_ranks(job):
    waiting = set()
    for event in job.events(follow=True):
        waiting |= {event.rank} if "waiting" in getattr(event, "text", "") else set()
        if len(waiting) == 2:
            return
    raise AssertionError(job.wait())


def test_words_are_quoted_and_text_is_the_shell_s():
    assert EnvSpec(container=["run", Path("my $image.sif")]).container == "run 'my $image.sif'"
    env = EnvSpec(container=" run -v $HOME:$HOME image\n") | {"A": "1"}
    assert env.container == "run -v $HOME:$HOME image"
    text = str(Launcher("gpu01:2", env=env).plan("python train.py"))
    assert "run -v $HOME:$HOME image bash" in text and sys.executable not in text


@pytest.mark.parametrize("text", ["", [], 1, "x.sif", "pytorch:2", "run 'x", "run x;", "run x # why", "a\0"])
def test_what_a_container_cannot_be(text):
    with pytest.raises(SpecError, match="container"):
        EnvSpec(container=text)


def test_functions_start_warm_with_a_torch_that_only_the_image_has(network, hosts):
    def total():
        import os
        import sys

        import torch
        import torch.distributed as dist

        value = torch.ones(1)
        dist.all_reduce(value)
        return value.item(), sys.executable, os.environ["FROM_THE_IMAGE"], id(torch)

    launcher = inside(network, CONTAINED).replace(backend="gloo", via="torchrun")
    with pytest.raises(HostError, match="has no torch"):
        launcher.replace(env=None).call(total)
    with launcher.connect() as cluster:
        first = cluster.call(total)
        assert [value[:3] for value in first] == [(2, f"{images.PYTHON}3", "yes")] * 2
        assert cluster.call(total) == first  # Forks of one interpreter have its addresses.
        with pytest.raises(JobFailed, match="ZeroDivisionError"):
            cluster.call(lambda: 1 / 0)
        with pytest.raises(SpecError, match="container that it was connected with"):
            cluster.replace(env=None)


@pytest.mark.parametrize("options", ["", CONTAINED])
def test_stacks_and_a_stop_after_the_connection_was_reset(network, hosts, options):
    with inside(network, options).start(["python", "-c", WAITS]) as job:
        wait_for_ranks(job)
        for host in hosts:
            outages.reset(host, "controller")
        wait_until(lambda: [s.rank for s in job.stacks() if "wait_for_the_test" in str(s)] == [0, 1], 60)
        job.stop()
        assert job.state == "stopped"
    faults.wait_until_clean(hosts)


def test_a_detached_job_ends_alone_and_is_attached_later(network, hosts, tmp_path):
    with pytest.raises(HostError, match="a detached job needs one for its result"):
        inside(network, CONTAINED).start("true", detach=True)
    project = write(tmp_path / "project", {"fit.py": WAITS + "open('model', 'w').write('weights')"})
    with inside(network, WITH_HOME, sync=project).start("python fit.py", detach=True) as job:
        wait_for_ranks(job)
    faults.kill(controller := faults.controller_pid())
    wait_until(lambda: not alive(controller))
    (tmp_path / "signs/go").touch()
    wait_until(lambda: not any(host.pids() for host in hosts), 60, "the containers to end")
    with Job.attach(job.id) as job:
        result = job.wait()
    assert result.stdout(1) == "waiting\ndone\n"
    assert [path.read_text() for path in result.download("model", tmp_path / "out")] == ["weights"]
    wait_until(lambda: not any([*host.disk(host.home).glob("launchlib-*")] for host in hosts))


def test_mpirun_and_a_warning_that_the_copy_ends_with_the_container(network, hosts, tmp_path):
    code = "from mpi4py import MPI; print(MPI.COMM_WORLD.allreduce(1))"
    launcher = inside(network, CONTAINED, sync=write(tmp_path / "project", {"fit.py": code}))
    with pytest.warns(RuntimeWarning, match=r"on node\[0-1\] the job's copy lies in the container"):
        assert launcher.replace(via=engine("mpich5")).run("python fit.py").stdout(1) == "2\n"


def test_uv_builds_inside_once(network, hosts, tmp_path):
    def look():
        import os

        import study
        import tool

        return study.WORD, tool.VERSION, os.environ["FROM_THE_IMAGE"]

    install_uv(hosts[0])
    with Index(tmp_path / "index", network.controller_address) as index:
        project = index.project(tmp_path / "project")
        launcher = inside(network, "--bind /srv/tools", count=1, sync=project, uv=True)
        assert launcher.call(look) == [("first", "1.0", "yes")]
    assert launcher.run("tell").stdout(0) == "first\n"


@pytest.mark.parametrize(
    ("container", "why"),
    [
        ("nothing exec image.sif", "in the container.*nothing: command not found"),
        (apptainer().replace(images.IMAGE, "/srv/other.sif"), "(?s)in the container.*/srv/other.sif"),
        (f"exec </dev/null; {apptainer()}", "carries no input"),
        (apptainer().replace("apptainer exec", "apptainer shell"), "opened a shell.*use exec"),
        (apptainer(f"{CONTAINED} --net --network none"), "network of its own.*--network=host"),
    ],
    ids=["no runtime", "no image", "no input", "a shell", "no way back"],
)
def test_a_container_that_will_not_do(network, hosts, container, why):
    with pytest.raises(HostError, match=why):
        Launcher("node0", ssh=network.ssh, env=EnvSpec(container=container)).run("true")
