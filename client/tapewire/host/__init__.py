"""Python's own state during a trace: what a function reads, changes and creates."""
