"""Tapewire and its peers, side by side. `make bench` runs them."""
