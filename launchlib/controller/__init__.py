"""The controller: a small process beside the caller that holds the connections and runs the jobs.

Being a process, it keeps the hosts' leases while the caller holds the GIL, cleans up after a killed
caller, and can outlive the caller of a detached job.
"""
