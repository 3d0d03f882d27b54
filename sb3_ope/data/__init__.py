"""The Dataset: its validation, provenance, pooling and time limit."""
