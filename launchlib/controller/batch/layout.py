"""What a submitted job's folder holds on the cluster, besides what every job's does."""

from __future__ import annotations

OUTPUT = "slurm.out"  # The batch script's, in which Slurm notes why it ends a job.
RUN_BEGINS = "launchlib: Slurm has started the job"  # A line of it.
STOP, REQUEST_STOP = "stop.asked", "request_stop.asked"  # Left by callers, and good for any later run.

KIT = "batch"  # Removed when the job ends, since the order may hold secrets.
START, RUNTIME = f"{KIT}/start", f"{KIT}/runtime.zip"
ORDER, PAYLOAD, PROGRESS = f"{KIT}/order", f"{KIT}/payload", f"{KIT}/progress"
