"""Opens one byte stream to a host."""
