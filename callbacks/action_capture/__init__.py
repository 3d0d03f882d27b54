"""Determine the executed actions and the behavior policy's probabilities."""
