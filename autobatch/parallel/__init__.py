"""DDP, FSDP and the ranks they run on."""
