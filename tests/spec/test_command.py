import pickle
from pathlib import Path

import pytest

from launchlib.errors import SpecError
from launchlib.spec.command import Argv, PythonCall, ShellText, locate_training, parse_command, python_call


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (["python", Path("t.py"), "$HOME", ""], Argv(["python", "t.py", "$HOME", ""])),
        (Path("my train.py"), Argv(["my train.py"])),
        ("\npython t.py \\\n  'a b' --x=~ # note\n", Argv(["python", "t.py", "a b", "--x=~"])),
        ("cd ~/x &&\n A=1 B='2 3' ./t C=4", Argv(["./t", "C=4"], "~/x", {"A": "1", "B": "2 3"})),
        ("cd '~' && t", Argv(["t"], "./~")),
        (
            "python t.py '$RANK' --launcher torchrun",
            Argv(["python", "t.py", "$RANK", "--launcher", "torchrun"]),
        ),
        ("conda run -n deepspeed t", Argv(["conda", "run", "-n", "deepspeed", "t"])),
    ],
)
def test_commands_that_need_no_shell(command, expected):
    assert parse_command(command) == expected


@pytest.mark.parametrize(
    "text",
    [
        *("exit 3", "source x", "time t", "A=1", "A+=1 t", "A=~/x t", "A=$B t", "cd - && t", "cd $D && t"),
        *("t *.txt", "t ~/x", "t {a,b}", "t $'a'", "t `a`", "t > log", "t <(a)", "a; b", "a\nb", "cd x"),
    ],
)
def test_commands_that_need_a_shell(text):
    assert isinstance(parse_command(text), ShellText)


@pytest.mark.parametrize(
    "marked",
    [
        "«/opt/python3/bin/python3.12» -u my_python_job.py python",
        "cd python && A=python «python» t.py 2>&1 | tee python.log",
        "echo python x.py; which python && «'/my env/python'» -m pkg",
        "python -m venv v && v/bin/python -m pip install x && «v/bin/python» t.py",
        "python --version && mpirun --version && «./train»",
        "python -c 'import torch' && «python» t.py | python filter.py",
        "«python» -c 'train()' | tee log",
        "N=$(python count.py) «python» t.py `python x.py` <(python y.py)",
        "./prepare && «numactl» -N 0 python t.py",
        "./prepare && «env» A=1 python t.py",
        "./prepare && «$PYTHON» -m pkg",
        "./prepare; «train.py» --x",
        "time -p A=1 >log 2>&1 exec «python» t.py",
        "conda activate x; mkdir -p out && «./train» | ./summary",
        "cat data | «python» t.py",
        "tensorboard --logdir x & «python» t.py",
        "for d in a b; do mkdir $d; done; «python» t.py",
        "if [[ -f x && y > z ]]; then «python» t.py; fi",
        "case $X in python) «./train»;; (a|b) echo;; esac",
        "X=$(case a in a) echo;; esac); (cd x; «python» t.py) || exit 1",
        "A=(python x.py); ((n = 1 << 2)); «./train»",
        "cat > x <<'EOF'\npython it's.py\nEOF\n«python» t.py # python u.py",
        "clean() { rm x; }; «./train»",
        "cd x && «hostname»",
        "python prepare.py && «torchrun» t.py && python plot.py",
        "./prepare && «-m» pkg.train",
        "«exit» 3",
    ],
)
def test_the_training_command_is_found(marked):
    training = locate_training(marked.replace("«", "").replace("»", ""))
    assert (training.start, training.end) == (marked.index("«"), marked.index("»") - 1)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("python a.py --key hunter2 && python -m b", "'python a.py' or 'python -m b'"),
        ("python a.py && $PY b.py", "cannot tell"),
        ("./a; ./b", "'a' or 'b'"),
        ("python -c 'train()' && ./upload", "cannot tell"),
        ("for s in 1 2; do python t.py; done", "loop"),
        ("for ((i=0; i<2; i++)); do (python t.py); done", "loop"),
        ("until python t.py; do sleep 1; done", "loop"),
        ("f() { python t.py; }; f; f", "function"),
        ("python t.py &", "followed by &"),
        ("{ python t.py; echo; } | tee log & wait", "followed by &"),
        ("A=1", "runs no program"),
    ],
)
def test_no_single_training_command(text, problem):
    command = parse_command(text)
    assert command.training is None
    assert problem in command.problem
    assert "hunter2" not in command.problem
    with pytest.raises(SpecError, match=problem):
        locate_training(text)


@pytest.mark.parametrize(
    ("before", "assigned", "after_setup"),
    [
        ("cd x; mkdir y; echo A=1;", (), False),
        ("A=1; export -n B=2 C; D=1 ls; E=1", ("A", "B", "C", "E"), False),
        ("PYTHONPATH=src", ("PYTHONPATH",), True),
        ('export "PATH=/x:$PATH";', ("PATH",), True),
        (". v/bin/activate &&", (), True),
        ("module load cuda;", (), True),
    ],
)
def test_what_comes_before_training(before, assigned, after_setup):
    training = locate_training(f'{before} python t.py >log "a $B"; export Z=1; source z')
    assert training.words == ("python", "t.py", "a $B")
    assert (training.assigned, training.after_setup) == (assigned, after_setup)


@pytest.mark.parametrize(
    ("argument", "per_rank"),
    [
        *(
            (yes, True)
            for yes in ("$RANK", '"${LOCAL_RANK:-0}"', "$((RANK+1))", "$(echo $RANK)", ">$RANK.log")
        ),
        *((no, False) for no in ("'$RANK'", "\\$RANK", "$RANKS", "$NODE_RANK", "# $RANK", "<<'E'\n$RANK\nE")),
        ("<<E\n$RANK\nE", True),
        ("\"'$RANK'\"", True),
    ],
)
def test_per_rank(argument, per_rank):
    assert parse_command(f"true; t {argument}").per_rank is per_rank


@pytest.mark.parametrize(
    "marked",
    [
        "./prepare && «python t.py $LOCAL_RANK »| tee log",
        "./prepare; if true; then «A=$SLURM_LOCALID exec python t.py > $RANK.log»; fi",
        "«python t.py $RANK »&& ./upload",
        "./prepare && «python t.py $RANK» > log 2>&1",
        "«cd x && python t.py $RANK | grep loss || echo failed»",
        "«mkdir out.$RANK && python t.py $RANK»",
        "«./prepare && python t.py $RANK <<E\nx\nE»",
    ],
)
def test_how_much_of_the_text_each_rank_runs(marked):
    command = parse_command(marked.replace("«", "").replace("»", ""))
    span = (0, len(command.text)) if command.per_rank else command.training.per_rank
    assert span == (marked.index("«"), marked.index("»") - 1)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("t.py -u", (None, (), "script", "t.py", ("-u",))),
        ("python3.13t -u -X dev t -m", ("python3.13t", ("-u", "-X", "dev"), "script", "t", ("-m",))),
        ("v/bin/python -Wignore -um p -c", ("v/bin/python", ("-Wignore", "-u"), "module", "p", ("-c",))),
        ("python -Ximporttime -mp", ("python", ("-Ximporttime",), "module", "p", ())),
        ("python -uW error -Bc pass a", ("python", ("-uW", "error", "-B"), "code", "pass", ("a",))),
        ("python -- -t.py", ("python", (), "script", "-t.py", ())),
        *((line, None) for line in ("", "python", "python -", "python -m", "python -V t.py", "pythonic t")),
    ],
)
def test_python_call(line, expected):
    assert python_call(line.split()) == (expected and PythonCall(*expected))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        *((empty, "empty") for empty in ("", " \n", "# note", [], [""])),
        ("t \0", "NUL"),
        (["t", "\0"], "NUL"),
        (["t", 3], "word 2"),
        (print, "call()"),
        *((text, "never closed") for text in ("t 'a", 't "a', "t $(a", "t ${a", "t `a", "(t", "t $'a\\'")),
        ("t )", "closes nothing"),
        ("t >", "needs a target"),
        ("t " + "$(" * 2000, "too deeply"),
    ],
    ids=lambda value: str(value)[:24] if isinstance(value, str) else None,
)
def test_bad_commands_are_explained(command, message):
    with pytest.raises(SpecError, match=message):
        parse_command(command)


def test_commands_are_values():
    commands = {parse_command("KEY=hunter2 t"), parse_command("python t.py | tee log")}
    assert pickle.loads(pickle.dumps(commands)) == commands
    assert "hunter2" not in repr(commands)
