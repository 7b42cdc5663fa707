"""The hook behind wrappers, and what it makes of an exception that is still being handled."""

import sys

import pytest

from launchlib import Launcher
from launchlib.rank.handlers import reaches_the_top
from launchlib.rank.hook import is_wrapper

NEEDS_TABLES = pytest.mark.skipif(sys.version_info < (3, 11), reason="needs exception tables")
FINALLY = "def train():\n try: 1 / 0\n finally: look()\n"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("/usr/bin/poetry run train", True),
        ("/opt/conda/bin/conda run -n env --no-capture-output train", True),
        ("wrap.py --fast /env/bin/python3.12 -m train", True),
        ("-m run python train.py", True),
        ("train.py run", False),
        ("train.py --language python --data code", False),
        ("/usr/bin/poetry install", False),
    ],
)
def test_what_is_taken_for_a_wrapper(line, expected):
    assert is_wrapper(line.split()) is expected


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("how", ["os.execvp(words[0], words)", "sys.exit(subprocess.call(words))"])
def test_a_wrapper_in_python_leaves_the_hook_to_the_rank(tmp_path, how, warm):
    (tmp_path / "wrap.py").write_text(f"import os, subprocess, sys\nwords = sys.argv[1:]\n{how}\n")
    (tmp_path / "train.py").write_text("import os\nassert 'LAUNCHLIB_HOOK' not in os.environ\n{}['label']\n")
    launcher = Launcher("localhost:1", via="direct", backend=None, echo=False, warm=warm)
    result = launcher.run(["python", f"{tmp_path}/wrap.py", "python", f"{tmp_path}/train.py"], check=False)
    assert str(result.error().cause) == "rank 0 on localhost raised KeyError: 'label'"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("try: 1 / 0\nfinally: look()", True),
        ("try: 1 / 0\nfinally:\n if look(): pass\n for _ in 'ab': pass", True),
        ("try: 1 / 0\nexcept Exception:\n look()\n raise", True),
        ("try: 1 / 0\nexcept Exception as error:\n look()\n raise KeyError from error", True),
        ("try: 1 / 0\nexcept Exception: look()", False),
        ("try: 1 / 0\nexcept Exception:\n if look(): raise", False),
        ("try: 1 / 0\nexcept Exception:\n look()\n raise SystemExit(0)", False),
        ("for _ in 'a':\n try: 1 / 0\n except Exception:\n  look()\n  continue", False),
        (f"{FINALLY}with memoryview(b''): train()", True),
        (f"{FINALLY}try: train()\nfinally: pass", True),
        (f"{FINALLY}try: train()\nexcept Exception: raise", True),
        pytest.param(f"{FINALLY}try: train()\nexcept Exception: pass", False, marks=NEEDS_TABLES),
        pytest.param(
            f"{FINALLY}try:\n with memoryview(b''): train()\nexcept: pass", False, marks=NEEDS_TABLES
        ),
        pytest.param(
            "try:\n try: 1 / 0\n finally: look()\nexcept Exception: pass", False, marks=NEEDS_TABLES
        ),
    ],
)
def test_whether_an_exception_will_reach_the_top(source, expected):
    seen = []
    names = {"look": lambda: seen.append(reaches_the_top(sys._getframe(1)))}
    # As in a rank, where launchlib's own frames are the top.
    runner = compile("try: exec(source, names)\nexcept BaseException: pass", "/_launchlib/rank/x.py", "exec")
    exec(runner, {"source": source, "names": names})
    assert seen == [expected]
