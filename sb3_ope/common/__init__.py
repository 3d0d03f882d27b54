"""Errors, validation and array layouts that every other package uses."""
