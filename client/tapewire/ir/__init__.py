"""The function def: its types, ops, verifier and JSON form. Both sides use the same rules."""
