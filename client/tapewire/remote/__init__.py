"""Sessions and their streams. This layer knows handles, and not tensors."""
