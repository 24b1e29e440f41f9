"""What lets other processes use a buffer that one process holds."""
