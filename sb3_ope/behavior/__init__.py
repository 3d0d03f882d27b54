"""Behavior probabilities for a dataset that was recorded without them."""
