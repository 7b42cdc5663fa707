"""What lives in the caller's process: the handles of jobs, clusters and sessions."""
