"""A rank that keeps appending to one file. Files beside that one tell it to finish, or to resist SIGTERM."""

import json
import os
import signal
import sys
import time

ledger, env = sys.argv[1], os.environ
signal.signal(signal.SIGTERM, lambda *_: os.path.exists(f"{ledger}.{os.uname().nodename}") or sys.exit())
entry = {
    "attempt": int(env["LAUNCHLIB_ATTEMPT"]),
    "rank": int(env["RANK"]),
    "world": int(env["WORLD_SIZE"]),
    "host": os.uname().nodename,
    "master": f"{env['MASTER_ADDR']}:{env['MASTER_PORT']}",
    "pid": os.getpid(),
}
print(f"attempt {entry['attempt']} on {entry['host']}", flush=True)
with open(ledger, "ab", buffering=0) as file:
    while True:
        file.write(json.dumps(entry).encode() + b"\n")
        if os.path.exists(f"{ledger}.finish"):
            break
        time.sleep(0.05)
