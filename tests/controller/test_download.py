import asyncio
import os
import random
from pathlib import Path

import pytest
from support.file_hosts import FileHost, contents, write

from launchlib.agent import files_out
from launchlib.controller.files.download import download
from launchlib.errors import HostError, LaunchError, SpecError

BIG = random.Random(0).randbytes(4_500_000)
TREE = ["a.pt", ".hid.pt", "out/b.pt", "out/.meta", "out/deep/c.pt", "out.txt", "run[1]/d.txt"]


@pytest.fixture
def job(tmp_path):
    return write(tmp_path / "job", {})


@pytest.fixture
def to(tmp_path):
    return tmp_path / "local" / "to"


def fetch(job, pattern, to, host=None):
    return asyncio.run(download({"h": host or FileHost()}, {"h": str(job)}, pattern, str(to)))


def fetch_from(tmp_path, trees, to):
    hosts = {name: FileHost() for name in trees}
    folders = {name: str(write(tmp_path / str(n), tree)) for n, (name, tree) in enumerate(trees.items())}
    asyncio.run(download(hosts, folders, "*", str(to)))
    return sum(host.moved for host in hosts.values())


def on_reads(action):
    return FileHost(lambda order: order.op == "ReadFiles" and action(order.ranges[0][1]))


@pytest.mark.parametrize("page", [0, 500_000])
@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.pt", ["a.pt"]),
        (".*", [".hid.pt"]),
        ("**/*.pt", ["a.pt", "out/b.pt", "out/deep/c.pt"]),
        ("./out/", ["out/b.pt", "out/.meta", "out/deep/c.pt"]),
        ("out/**/deep", ["out/deep/c.pt"]),
        ("*/[bc].p?", ["out/b.pt"]),
        ("run[1]", ["run[1]/d.txt"]),
        (".", TREE),
        ("**", TREE),
    ],
)
def test_patterns(job, to, monkeypatch, page, pattern, expected):
    monkeypatch.setattr(files_out, "LIST_CHARACTERS", page)
    write(job, {name: name for name in TREE})
    assert fetch(job, pattern, to) == sorted(to / name for name in expected)
    assert contents(to) == {name: name.encode() for name in expected}


def test_folder_comes_whole_with_modes_in_few_requests(job, to):
    small = {f"out/{number}": str(number) for number in range(300)}
    write(job, {**small, "out/big": BIG, "out/empty": "", "out/a\n" + os.fsdecode(b"\xff"): "odd"})
    (job / "out/hollow").mkdir()
    (job / "out/big").chmod(0o440)
    (job / "out/1").chmod(0o4755)
    host = FileHost()
    fetch(job, "out", to, host)
    assert contents(to) == contents(job)
    assert (to / "out/hollow").is_dir()
    assert [(to / name).stat().st_mode & 0o7777 for name in ("out/big", "out/1")] == [0o440, 0o755]
    assert len(host.ops) < 10


def test_links_arrive_as_files_and_linked_folders_only_by_name(job, to, tmp_path):
    write(job, {"step9.pt": "9"})
    scratch = write(tmp_path / "scratch", {"x": "x"})
    for name, target in {"last.pt": "step9.pt", "broken": "no", "up": ".", "scratch": scratch}.items():
        (job / name).symlink_to(target)
    os.mkfifo(job / "pipe")
    assert fetch(job, "**", to) == [to / "last.pt", to / "step9.pt"]
    assert not (to / "last.pt").is_symlink()
    assert fetch(job, "scratch", to) == [to / "scratch/x"]
    assert fetch(job, "**/up", to) == [to / "up/last.pt", to / "up/step9.pt"]


def test_equal_files_travel_once_and_differing_ones_are_all_kept(tmp_path, to):
    trees = {
        "a": {"model": BIG, "log.txt": "A"},
        "b": {"model": BIG, "log.txt": "B", "only": "b"},
        "c": {"model": BIG, "log.txt": "B"},
    }
    assert fetch_from(tmp_path, trees, to) == len(BIG) + 3
    assert contents(to) == {"model": BIG, "log.txt": b"A", "log@b.txt": b"B", "only": b"b"}


def test_new_names_collide_with_nothing(tmp_path, to):
    trees = {"a": {"x": "1", "out": "2"}, "b/": {"x": "3", "x@b_": "4", "out/y": "5"}}
    fetch_from(tmp_path, trees, to)
    assert contents(to) == {"x": b"1", "out@a": b"2", "x@@b_": b"3", "x@b_": b"4", "out/y": b"5"}


def test_no_match_and_no_folder(job, to):
    with pytest.raises(SpecError, match=r"Nothing matches '\*.pt' in h:"):
        fetch(job, "*.pt", to)
    with pytest.raises(HostError, match="no longer there"):
        fetch(job / "cleaned", "*.pt", to)
    assert not to.exists()


def test_a_pattern_may_be_a_path_but_no_list(job, to):
    write(job, {"model.pt": "weights"})
    fetch(job, Path("model.pt"), to)
    assert contents(to) == {"model.pt": b"weights"}
    with pytest.raises(SpecError, match="one pattern"):
        fetch(job, ["model.pt"], to)


@pytest.mark.parametrize("pattern", ["", "/out", "../job", "a/../..", "~/out"])
def test_pattern_must_stay_in_the_jobs_folder(job, to, pattern):
    with pytest.raises(SpecError, match="inside the job's folder"):
        fetch(job, pattern, to)


@pytest.mark.parametrize("path", ["../x", "a/../../x", "{tmp}/local/x", "", ".", "a\0"])
def test_reply_cannot_name_a_path_outside(job, to, tmp_path, path):
    async def host(order):
        return {"entries": [[path.format(tmp=tmp_path), 0o644, [0]]], "after": None}

    with pytest.raises(HostError, match="not inside"):
        fetch(job, "*", to, host)
    assert not to.parent.exists()


def test_local_links_are_never_followed(job, to, tmp_path):
    outside = write(tmp_path / "outside", {"file": "mine"})
    write(job, {"file": "theirs", "dir/file": "theirs"})
    to.mkdir(parents=True)
    (to / "file").symlink_to(outside / "file")
    (to / "dir").symlink_to(outside)
    assert fetch(job, "file", to)[0].read_text() == "theirs"
    for pattern in ("dir", "dir/file"):
        with pytest.raises(LaunchError, match="dir is a symbolic link"):
            fetch(job, pattern, to)
    assert contents(outside) == {"file": b"mine"}


def test_lost_host_leaves_the_old_file_and_no_partial_one(job, to):
    def cut(offset):
        if offset:
            raise HostError({"h": "connection lost"})

    with pytest.raises(HostError, match="connection lost"):
        fetch(write(job, {"model": BIG}), "model", write(to, {"model": "old"}), on_reads(cut))
    assert contents(to) == {"model": b"old"}


@pytest.mark.parametrize("size", [10, len(BIG)])
def test_file_rewritten_on_the_way_is_never_a_mixture(job, to, size):
    write(job, {"model": BIG[:size]})
    versions = [bytes(size + 1)]

    def rewrite(offset):
        if versions and (offset or size == 10):
            write(job, {"model": versions.pop()})

    fetch(job, "model", to, on_reads(rewrite))
    assert contents(to) == {"model": bytes(size + 1)}


def test_file_that_never_rests_is_an_error(job, to):
    versions = (bytes([number]) * (len(BIG) + number) for number in range(1, 99))
    host = on_reads(lambda offset: write(job, {"model": next(versions)}))
    with pytest.raises(LaunchError, match="keeps changing"):
        fetch(write(job, {"model": BIG}), "model", to, host)
    assert contents(to) == {}


@pytest.mark.parametrize("size", [10, len(BIG)])
def test_growing_log_arrives_and_removed_file_is_left_out(job, to, size):
    write(job, {"log": BIG[:size], "old": BIG[:size]})

    def train(offset):
        (job / "old").unlink(missing_ok=True)
        with (job / "log").open("a") as log:
            log.write("step\n")

    assert fetch(job, "*", to, on_reads(train)) == [to / "log"]
    assert os.listdir(to) == ["log"]
    assert (to / "log").stat().st_size >= size
    assert (job / "log").read_bytes().startswith((to / "log").read_bytes())
