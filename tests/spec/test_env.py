import pickle
from pathlib import Path

import pytest

from launchlib.errors import SpecError
from launchlib.spec.env import IDENTITY, EnvSpec, matches


def test_fields_are_converted_and_frozen():
    env = EnvSpec({"A": 1, "B": 0.5, "C": Path("/x")}, forward="W_*", prepend={"PATH": [Path("/a"), "/b"]})
    assert env == EnvSpec({"C": "/x", "B": "0.5", "A": "1"}, forward=["W_*"], prepend={"PATH": "/a:/b"})
    assert {env: 1}[pickle.loads(pickle.dumps(env))] == 1
    assert EnvSpec._of(env) is env
    assert EnvSpec._of(None) == EnvSpec()
    with pytest.raises(TypeError):
        env.vars["A"] = "2"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"vars": {"A": None}}, "unset"),
        ({"vars": {"A": True}}, "bool"),
        ({"vars": {"A": "hunter2\0"}}, "NUL"),
        ({"vars": {"A": ["hunter2"]}}, "not list"),
        ({"vars": {"A=hunter2": ""}}, "not a variable name"),
        ({"vars": ["A=hunter2"]}, "mapping"),
        ({"secrets": {"A": "hunter2"}}, "names or patterns"),
        ({"secrets": "A=hunter2"}, "put values in vars"),
        ({"forward": "A,B"}, "give a list"),
        ({"prepend": {"PATH": ["/a", ""]}}, "empty entry"),
        ({"prepend": {"PATH": "$HOME/bin"}}, "with ~"),
        ({"prepend": {"PATH": "/a:$PATH"}}, "only the new folders"),
        ({"cwd": ""}, "cwd is empty"),
        ({"python": 3}, "python must be"),
    ],
)
def test_bad_fields_are_explained_without_values(fields, message):
    with pytest.raises(SpecError, match=message) as caught:
        EnvSpec(**fields)
    assert "hunter2" not in str(caught.value)


def test_the_right_side_wins_a_merge():
    left = EnvSpec({"A": 1, "B": 1, "C": 1}, unset="D", prepend={"PATH": "/a:/b"}, cwd="/l", python="py")
    right = EnvSpec({"B": 2}, forward="D", unset="C", prepend={"PATH": "/b:/c"}, cwd="/r")
    assert left | right == EnvSpec(
        {"A": 1, "B": 2}, forward="D", unset="C", prepend={"PATH": "/b:/c:/a"}, cwd="/r", python="py"
    )
    assert (left | {"A": 3}).vars["A"] == "3"
    assert ({"A": 3} | left).vars["A"] == "1"


def test_secrets_are_masked():
    hidden = ["HF_TOKEN", "WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "db_pass", "MINE_1"]
    shown = ["TOKENIZERS_PARALLELISM", "MAX_TOKENS", "KEYBOARD", "PATH"]
    env = EnvSpec(dict.fromkeys(hidden, "hunter2") | dict.fromkeys(shown, "plain"), secrets="MINE_*")
    assert [name for name in env.vars if env.is_secret(name)] == hidden
    assert "hunter2" not in repr(env)
    assert repr(env).count("plain") == len(shown)


def test_resolve():
    env = EnvSpec({"W_A": "mine"}, forward="W_*", secrets="S", unset="W_C")
    caller = {"W_A": "a", "W_B": "64(x2) '$HOME'\n", "W_C": "c", "W_f%%": "() {", "S": "s", "OTHER": "o"}
    assert env._resolve(caller) == {"W_A": "mine", "W_B": caller["W_B"], "S": "s"}


def test_identity_is_never_forwarded_but_tuning_is():
    identity = ["RANK", "GROUP_RANK", "PET_NNODES", "PMI_FD", "PMIX_RANK", "SLURM_PROCID", "SLURM_STEP_ID"]
    identity += ["OMPI_COMM_WORLD_RANK", "OMPI_MCA_ess", "OMPI_MCA_orte_hnp_uri", "OMPI_MCA_pmix"]
    innocent = ["ROLE_ARN", "GROUP_ID", "SLURM_JOB_ID", "RANKING"]
    tuning = ["OMPI_MCA_btl", "OMPI_MCA_btl_tcp_if_include", "OMPI_MCA_pml", "HYDRA_FULL_ERROR"]
    caller = dict.fromkeys(identity + innocent + tuning, "1")
    assert list(EnvSpec(forward="*")._resolve(caller)) == innocent + tuning
    assert not [name for name in innocent if matches(name, IDENTITY)]
    assert EnvSpec({"OMPI_MCA_orte_x": 1})._resolve({}) == {"OMPI_MCA_orte_x": "1"}


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_dotenv(tmp_path, encoding, newline):
    text = "export A=1 # note\n\n# B=0\nB = '$HOME #x'\nC=\"one\ntwo\\n${A}\"\nD=\nE=a#b=é\nF=file"
    (tmp_path / ".env").write_bytes(text.replace("\n", newline).encode(encoding))
    env = EnvSpec.from_file(tmp_path / ".env", vars={"F": "argument"}, cwd="/x")
    expected = {"A": "1", "B": "$HOME #x", "C": "one\ntwo\n${A}", "D": "", "E": "a#b=é", "F": "argument"}
    assert env == EnvSpec(expected, cwd="/x")


@pytest.mark.parametrize("line", ["hunter2", "B='hunter2", "hunter2+/==", "B hunter2", 'B="x" hunter2'])
def test_dotenv_errors_give_the_line_but_not_its_text(tmp_path, line):
    (tmp_path / ".env").write_text(f"A=1\n\n\n{line}\n")
    with pytest.raises(SpecError, match=r"\.env, line 4") as caught:
        EnvSpec.from_file(tmp_path / ".env")
    assert "hunter2" not in str(caught.value).replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        *(("PATH=/x:$PATH", "prepend"), ('export L="/x:${L}"', "prepend"), ("export A=1 B=2", "each line")),
        *(
            (f"export C={value}", "source FILE")
            for value in ('"$HOME/c"', "${A}/c", "~/c", "$(pwd)", "`pwd`")
        ),
    ],
)
def test_dotenv_refuses_what_only_a_shell_would_get_right(tmp_path, line, message):
    path = tmp_path / ".env"
    path.write_text("A='$A'\nB=$BB\nexport C='x D=1'\nE=-a F=1\n")
    assert EnvSpec.from_file(path).vars == {"A": "$A", "B": "$BB", "C": "x D=1", "E": "-a F=1"}
    path.write_text(line)
    with pytest.raises(SpecError, match=f"line 1: .*{message}"):
        EnvSpec.from_file(path)


def test_dotenv_says_that_home_is_not_expanded(tmp_path):
    (tmp_path / ".env").write_text("export A='$HOME/a'\nexport B=\"~/5$\"\nC=$HOME/c\n")
    with pytest.warns(RuntimeWarning, match=r"line 3: nothing expands \$HOME in C") as caught:
        env = EnvSpec.from_file(tmp_path / ".env")
    assert (env.vars, len(caught)) == ({"A": "$HOME/a", "B": "~/5$", "C": "$HOME/c"}, 1)
