"""Summaries of an episode's history, and their selection by held-out likelihood. Nothing here loads torch."""
