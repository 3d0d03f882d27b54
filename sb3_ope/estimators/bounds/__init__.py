"""Finite-sample lower confidence bounds on a mean."""
