"""Behavior policies that minimize the Cramer-Rao bounds of several targets."""
