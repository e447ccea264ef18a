"""The Tapewire server. Its public surface is the `tapewire` command and the HTTP API."""
