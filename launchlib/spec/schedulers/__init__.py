"""One reader for each scheduler. A reader gives None outside its scheduler, and else all of the job."""
