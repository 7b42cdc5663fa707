"""What launchlib's processes tell each other. Parts of it are for the hosts, so this file imports nothing."""
