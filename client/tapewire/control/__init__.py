"""Control flow: functions that are traced into nested graphs, and run on the server."""

from tapewire.control.branches import cond
from tapewire.control.loops import scan, while_loop

__all__ = ["cond", "scan", "while_loop"]
