"""Launch distributed training from Python."""
