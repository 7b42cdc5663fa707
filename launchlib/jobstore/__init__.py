"""What is stored of a job: its record, its logs and its events."""
