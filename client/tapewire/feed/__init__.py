"""Feeds: named, bounded queues on the server."""

from tapewire.feed.queue import Feed

__all__ = ["Feed"]
