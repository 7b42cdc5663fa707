"""Who takes part in each attempt of a job: pure rules, and their use by nodes that meet in etcd."""
