"""Usage: stream.py SSH_CONFIG HOST COMMAND. Shows the output, then the caller's and controller's peak MB."""

import resource
import sys

from launchlib import SSH, Launcher

config, host, command = sys.argv[1:]
Launcher(f"{host}:1", ssh=SSH(config_file=config), via="direct", backend=None).run(["sh", "-c", command])
with open("/proc/self/status") as status:  # getrusage would count the parent's memory from before the exec.
    own = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
print(own / 1024, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024, file=sys.stderr)
