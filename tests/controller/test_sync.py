import asyncio
import os
import random
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import require
from support.file_hosts import FileHost, contents, write

from launchlib.agent import files_in
from launchlib.controller.files.snapshot import ProjectSnapshot, scan
from launchlib.controller.files.sync import discard, ship
from launchlib.errors import HostError, LaunchError, SpecError
from launchlib.protocol.files import FindCopy


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "launchlib"


@pytest.fixture
def project(tmp_path):
    return write(tmp_path / "project", {"train.py": "lr = 1"})


def shipped(project, job="job", host=None, progress=lambda sent, total: None):
    with closing(scan(str(project))) as snapshot:
        return Path(asyncio.run(ship(snapshot, host or FileHost(), job, progress)))


def names(folder):
    return {step["path"] for step in scan(str(folder)).steps if step["kind"] != "folder"}


def git(folder, *args):
    require(shutil.which("git"), "git is not installed")
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), "GIT_CONFIG_NOSYSTEM": "1"}
    return subprocess.run(["git", *args], cwd=folder, env=env, check=True, capture_output=True).stdout


def test_copy_keeps_contents_modes_empty_folders_and_odd_names(project, cache):
    odd = ["a b/$(x);'\"", "-rf", "line\nbreak", "données", os.fsdecode(b"\xff"), "back\\slash"]
    write(project, {**dict.fromkeys(odd, "odd"), "empty": "", "big": random.Random(0).randbytes(2_500_000)})
    (project / "hollow").mkdir(0o750)
    (project / "train.py").chmod(0o751)
    (project / "big").chmod(0o444)
    os.mkfifo(project / "pipe")
    folder = shipped(project)
    assert contents(folder) == contents(project)
    for name in ("train.py", "big", "hollow"):
        assert (folder / name).stat().st_mode == (project / name).stat().st_mode
    assert not (folder / "pipe").exists()
    assert cache in folder.parents
    assert {path.stat().st_mode & 0o777 for path in cache.iterdir()} == {0o700}


def test_links_into_the_project_lead_into_the_copy(project, tmp_path):
    links = {
        "relative": ("train.py", "train.py"),
        "absolute": (project / "train.py", "train.py"),
        "out_and_in": ("../project/train.py", "train.py"),
        "circle": ("circle", "circle"),
        "data": ("/mnt/data", "/mnt/data"),
        "sibling": ("../data", str(tmp_path / "data")),
    }
    for name, (target, _) in links.items():
        (project / name).symlink_to(target)
    folder = shipped(project)
    assert {name: os.readlink(folder / name) for name in links} == {k: v for k, (_, v) in links.items()}


def test_git_bytecode_environments_and_the_cache_never_travel(project, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(project / "cache"))
    junk = [".git/HEAD", "a/__pycache__/x.pyc", "any/pyvenv.cfg", "c/conda-meta/x", "cache/launchlib/x"]
    write(project, {**dict.fromkeys(junk, ""), "env/real.py": ""})
    assert names(project) == {"train.py", "env/real.py"}


def test_ignore_rules_agree_with_git(tmp_path):
    tree = [f"{a}{b}{c}" for a in ("", "a/", "b/") for b in ("", "a/", "c/") for c in ("x.py", "y.log", "d")]
    repo = write(tmp_path / "repo", dict.fromkeys([*tree, "d ", "#x", "new\nline/y.log"], ""))
    git(repo, "init", "-q")
    segment = st.sampled_from(["a", "b", "c", "d", "*", "**", "*.log", "x.*", "?", "[a-c]"])
    line = st.tuples(
        st.sampled_from(["", "", "!", "/", "!/"]),
        st.lists(segment, min_size=1, max_size=3).map("/".join),
        st.sampled_from(["", "", "/", " "]),
    ).map("".join)
    text = st.lists(line, max_size=3).map("\n".join)

    @settings(derandomize=True, deadline=None, max_examples=60, database=None)
    @given(text, text, text)
    @example("*\n!*/\n!*.py", "", "")
    @example("*.log", "!a\n!c/", "")
    @example("a/**\n!a/x.py", "", "")
    @example("d\\ \n\\#x\n# x.py\ny.log\\\n!\n/\n[z-a]\n[", "", "")
    def agrees(top, nested, exclude):
        write(repo, {".gitignore": top, "a/.gitignore": nested, ".git/info/exclude": exclude})
        listed = git(repo, "ls-files", "-z", "--others", "--exclude-standard")
        assert names(repo) == set(os.fsdecode(listed).split("\0")[:-1])

    agrees()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_ignore_file_saved_on_windows(project, encoding):
    write(
        project, {".gitignore": "*.log\r\n\r\ndonnées/\t\r\n".encode(encoding), "a.log": "", "données/x": ""}
    )
    assert names(project) == {".gitignore", "train.py"}


def test_subfolder_follows_its_repository_unless_it_is_ignored_itself(project):
    write(project, {".git/info/exclude": "*.tmp", ".gitignore": "*.log\n/src/gen\nbuild"})
    for folder in ("src", "build"):
        write(project / folder, dict.fromkeys(["a.py", "a.log", "a.tmp", "gen"], ""))
    assert names(project / "src") == {"a.py"}
    assert names(project / "build") == {"a.py", "a.log", "a.tmp", "gen"}


def test_linked_working_tree_uses_the_shared_exclude_file(project, tmp_path):
    git(project, "init", "-q")
    git(project, "-c", "user.name=t", "-c", "user.email=t@t", "commit", "--allow-empty", "-m", "start")
    git(project, "worktree", "add", "../linked")
    write(project, {".git/info/exclude": "*.tmp"})
    assert names(write(tmp_path / "linked", {"a.py": "", "a.tmp": ""})) == {"a.py"}


def test_huge_folder_is_refused_unread_with_its_largest_files(project):
    for name, size in {"small.bin": 10**9, "huge.bin": 10**11}.items():
        write(project, {name: ""})
        os.truncate(project / name, size)
    with pytest.raises(SpecError, match=r"(?s)limit of 500 MB.*huge.bin.*small.bin.*LAUNCHLIB_SYNC_MAX_MB"):
        scan(str(project))


@pytest.mark.parametrize("variable", ["LAUNCHLIB_SYNC_MAX_MB", "LAUNCHLIB_SYNC_MAX_FILES"])
def test_limits_can_be_changed(project, monkeypatch, variable):
    write(project, {f"data/{number}": bytes(10**6) for number in range(4)})
    for value, message in [("3", f"(?s)data.*set {variable}"), ("2GB", "whole number")]:
        monkeypatch.setenv(variable, value)
        with pytest.raises(SpecError, match=message):
            scan(str(project))
    monkeypatch.setenv(variable, "6")
    assert len(names(project)) == 5


def test_sync_needs_a_folder(project):
    with pytest.raises(SpecError, match="no folder"):
        scan(str(project / "train.py"))


def test_only_changes_travel_even_with_equal_size_and_time(project):
    write(project, {"big": random.Random(0).randbytes(9_000_000)})
    reports = []
    first = shipped(project, "first", progress=lambda *report: reports.append(report))
    assert reports == [(sent, 9_000_006) for sent in (0, 4_000_000, 8_000_000, 9_000_006)]
    before = (project / "train.py").stat()
    write(project, {"train.py": "lr = 2"})
    os.utime(project / "train.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    host = FileHost()
    assert contents(shipped(project, "second", host)) == contents(project)
    assert host.moved == 6
    assert (first / "train.py").read_text() == "lr = 1"


def test_small_files_travel_in_batches(project):
    write(project, {str(number): str(number) for number in range(300)})
    host = FileHost()
    assert contents(shipped(project, host=host)) == contents(project)
    assert len(host.ops) < 20


def test_edit_during_shipping_does_not_reach_the_job(project):
    host = FileHost(lambda order: write(project, {"train.py": "lr = 2"}))
    assert contents(shipped(project, host=host)) == {"train.py": b"lr = 1"}


def test_file_that_changes_while_it_is_read(project, monkeypatch):
    edits, keep = ["lr = 22"], ProjectSnapshot.keep

    def keep_and_edit(self, chunk):
        if edits:
            write(project, {"train.py": edits.pop()})
        return keep(self, chunk)

    monkeypatch.setattr(ProjectSnapshot, "keep", keep_and_edit)
    assert contents(shipped(project)) == {"train.py": b"lr = 22"}
    edits += ["a", "bb", "ccc"]
    with pytest.raises(SpecError, match=r"train\.py: it keeps changing"):
        scan(str(project))


def test_a_restart_keeps_the_jobs_writes_and_the_next_job_sees_none(project):
    folder = write(shipped(project), {"train.py": "lr = 9", "out.pt": "weights"})
    assert shipped(project) == folder
    assert contents(folder) == {"train.py": b"lr = 9", "out.pt": b"weights"}
    assert contents(shipped(project, "next")) == {"train.py": b"lr = 1"}


def test_damaged_store_heals_or_says_so(project, cache):
    def damage(*_):
        for chunk in cache.glob("chunks/*/*"):
            chunk.write_text("lr = 0")

    shipped(project)
    damage()
    assert contents(shipped(project, "second")) == contents(project)
    with pytest.raises(LaunchError, match=r"damaging train\.py"):
        shipped(project, "third", FileHost(damage))


def test_interrupted_ship_leaves_nothing_that_could_run(project, monkeypatch):
    monkeypatch.setattr(files_in, "REQUEST_SECONDS", 0)
    write(project, {"a": "1", "b/c": "2"})

    def cut(order):
        if order.op == "BuildCopy" and not order.first:
            raise ConnectionError

    with pytest.raises(ConnectionError):
        shipped(project, host=FileHost(cut))
    assert contents(shipped(project)) == contents(project)


@pytest.mark.parametrize("count", [0, 20])
def test_hosts_and_jobs_share_one_home(tmp_path, count):
    project = write(tmp_path / "project", {f"d/{number}": str(number) for number in range(count)})
    snapshot = scan(str(project))

    async def all_at_once():
        return await asyncio.gather(*(ship(snapshot, FileHost(), job, lambda *_: None) for job in "aaabbb"))

    folders = set(map(Path, asyncio.run(all_at_once())))
    assert len(folders) == 2
    for folder in folders:
        assert contents(folder) == contents(project)
        assert os.listdir(folder.parent.parent) == ["shipped"]


def test_discard_removes_one_job_and_old_chunks_only(project, cache, monkeypatch):
    monkeypatch.setattr(files_in, "REQUEST_SECONDS", 0)
    old = shipped(write(project, {"gone.py": "old"}), "old")
    (old / "outside").symlink_to(project)
    write(old, {"locked/file": ""})
    (old / "locked").chmod(0o500)
    for chunk in cache.glob("chunks/*/*"):
        os.utime(chunk, (0, 0))
    (project / "gone.py").unlink()
    new = shipped(project, "new")
    for job in ("old", "old", "unknown"):
        asyncio.run(discard(FileHost(), job))
    assert os.listdir(cache / "jobs") == ["new"]
    assert contents(new) == contents(project) == {"train.py": b"lr = 1"}
    assert list(contents(cache / "chunks").values()) == [b"lr = 1"]


@pytest.mark.parametrize("job", ["", "..", "a/../..", "/"])
def test_job_id_cannot_name_another_folder(job):
    with pytest.raises(HostError, match="cannot name"):
        asyncio.run(FileHost()(FindCopy(job=job)))


@pytest.mark.parametrize("path", ["../x", "link/x", "{project}/x"])
def test_build_stays_in_its_folder(project, path):
    snapshot = ProjectSnapshot()
    snapshot.steps += [
        {"kind": "link", "path": "link", "target": str(project)},
        {"kind": "folder", "path": path.format(project=project), "mode": 0o755},
    ]
    with closing(snapshot), pytest.raises(HostError, match="outside"):
        asyncio.run(ship(snapshot, FileHost(), "job", print))


def test_unusable_cache_names_the_remedy(project, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(project / "train.py"))
    with pytest.raises(HostError, match="set XDG_CACHE_HOME"):
        shipped(project)
