"""Bounds that hold for any number of episodes: betting, Hoeffding and empirical Bernstein."""
