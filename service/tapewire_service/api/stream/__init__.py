"""The WebSocket carrier. `tapewire.wire` has its messages."""
