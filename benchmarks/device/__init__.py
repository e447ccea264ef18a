"""Computation on one device: Tapewire through its server, and the peers in process."""
