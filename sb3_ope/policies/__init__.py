"""Policies, seen as functions from observations to distributions over actions."""
