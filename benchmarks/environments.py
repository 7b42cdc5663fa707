"""What a uv environment that is already built adds to a launch, and what entering a container does."""

import tempfile
from pathlib import Path

from measure import in_turn, show, timed
from support import images
from support.hosts import Network
from support.uv_projects import Index, install_uv

from launchlib import EnvSpec, Launcher

COMMAND = ["python", "-c", "pass"]


def environments(repeats):
    with (
        Network(4) as network,
        tempfile.TemporaryDirectory() as folder,
        Index(Path(folder, "index"), network.controller_address) as index,
    ):
        modules = {f"src/study/part{number}.py": f"N = {number}" for number in range(500)}
        shipped = EnvSpec(sync=index.project(Path(folder, "project"), files=modules))
        image = images.build_image(Path(folder, "image"))
        for host in network.hosts:
            install_uv(host)
            images.provide(host, image)
        plain = Launcher(network.hostset(1), ssh=network.ssh, via="direct", backend=None, echo=False)
        envs = {
            "sync": shipped,
            "sync and uv": shipped | EnvSpec(uv=True),
            "sync and apptainer": shipped | EnvSpec(container=images.apptainer("--bind $HOME")),
        }
        launches = {
            label: timed(lambda env=env: plain.replace(env=env).run(COMMAND)) for label, env in envs.items()
        }
        show("The first launch, on 4 hosts with 500 files", in_turn(launches, 1))
        show("A later launch", in_turn(launches, repeats))
