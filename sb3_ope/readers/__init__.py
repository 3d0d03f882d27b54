"""Readers that build a Dataset from each kind of source."""
