"""The data directory: SQLite for what there is, and safetensors files for its tensors."""
