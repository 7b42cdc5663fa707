"""Which attempts a job makes: from one caller, in shares, or on etcd."""
