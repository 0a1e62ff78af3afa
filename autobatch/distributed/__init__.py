"""DDP and FSDP wrappers, and keeping their ranks in step."""
