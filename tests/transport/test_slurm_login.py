"""Slurm(...) on a real cluster, from a caller that has no Slurm and can reach only the login host."""

import shutil
import subprocess


def test_the_lab_gives_a_caller_only_the_login_host(lab):
    def ssh(host, command):
        argv = ["ssh", "-F", lab.ssh.config_file, host, command]
        return subprocess.run(argv, capture_output=True, text=True, stdin=subprocess.DEVNULL)

    assert shutil.which("sbatch") is None
    assert "Connection refused" in ssh("n1", "true").stderr
    (lab.share_home() / "note").write_text("shared\n")
    assert ssh("login", "srun -N2 sh -c 'cat note; whoami'").stdout.split().count("shared") == 2
