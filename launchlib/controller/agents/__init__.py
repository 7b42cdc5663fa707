"""The links to the hosts' agents."""
