"""What travels between client and server. Nothing here does I/O."""
