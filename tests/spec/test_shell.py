"""The tokenizer against bash itself."""

import contextlib
import subprocess

from hypothesis import given, settings
from hypothesis import strategies as st

from launchlib.errors import SpecError
from launchlib.spec.command import Argv, locate_training, parse_command

quick = settings(derandomize=True, max_examples=80, deadline=None, database=None)

# The programs of these texts are functions, so that nothing outside bash runs.
PRELUDE = """
show() { printf '%s\\0' "$V" "$@"; }
python() { printf 'bare '; }
wrapper() { printf 'wrapped '; }
PATH=
"""


def bash(text):
    done = subprocess.run(
        ["bash", "--norc", "-O", "nullglob", "-c", PRELUDE + text],
        env={"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": "/home/nobody"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=30,
    )
    return done.stdout.decode()


def joined(pieces, **sizes):
    return st.lists(pieces, **sizes).map("".join)


inside_quotes = joined(st.sampled_from([*"a $*~#;|&<>(){}\né\\", '\\"', "\\$", "\\\n", "\\`"]), max_size=3)
words = joined(
    st.sampled_from([*"ab=:,~#!$-/%]{}[ \t", "a=", "\\ ", "\\'", "\\\\", "\\$", "\\\n", "''", '"\'"'])
    | inside_quotes.map("'{}'".format)
    | inside_quotes.map('"{}"'.format),
    max_size=6,
)


@quick
@given(words, words)
def test_text_without_a_shell_gives_the_words_that_bash_gives(value, arguments):
    text = f"V={value} show {arguments}"
    command = None
    with contextlib.suppress(SpecError):
        command = parse_command(text)
    if isinstance(command, Argv) and command.words[0] == "show":
        assert bash(text).split("\0")[:-1] == [command.env["V"], *command.words[1:]]


decoys = st.sampled_from(
    [
        ": python x.py",
        ": 'a; python x.py'",
        ': "$(python x.py; : ")")"',
        ": `python x.py`",
        ": ${U:-a; python x.py}",
        ": $'\\'; python x.py'",
        ": \\; python x.py",
        "A=(python x.py)",
        "A=$(case a in a) python x.py;; esac)",
        "{ : # ; python x.py\n}",
        "{ : <<-E\n\tpython x.py '\n\tE\n}",
        "[[ python < x.py ]]",
        "(( 1 << 2 ))",
        "for python in x.py; do :; done",
    ]
)
steps = joined(st.builds(str.__add__, decoys, st.sampled_from(["; ", " && ", "\n", " &&\n"])), max_size=3)
blocks = st.sampled_from(["%s", "(%s)", "{ %s; }", "if :; then %s; fi", "case a in b) ;; a) %s;; esac"])
prefixes = st.sampled_from(["", "A='b c' ", "2>&1 ", "time ", "\\\n", "A=$(: ')') </dev/null "])
spellings = st.sampled_from(["python", "'python'", 'py"thon"', "\\python", "pyt\\\nhon"])


@quick
@given(steps, blocks, prefixes, spellings, steps)
def test_replacing_the_located_word_wraps_exactly_the_training_command(before, block, prefix, python, after):
    text = f"{before}{block % f'{prefix}{python} t.py python'}; {after}:"
    training = locate_training(text)
    assert training.words == ("python", "t.py", "python")
    assert bash(f"{text[: training.start]}wrapper{text[training.end :]}") == "wrapped "


fragments = [*" \n;&|()<>{}'\"`$\\#=", "$(", "${", "<<", "[[", "cd", "for", "case", "function", "python", "a"]


@quick
@given(joined(st.sampled_from(fragments), max_size=12))
def test_any_text_gives_a_command_or_a_spec_error(text):
    with contextlib.suppress(SpecError):
        command = parse_command(text)
        assert isinstance(command, Argv) or (command.training is None) != (command.problem is None)
