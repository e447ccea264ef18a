"""A client and a server in two processes, over loopback TCP."""
