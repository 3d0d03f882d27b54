"""Checks of the formulas that a user can run: symbolic identities and Monte Carlo simulation."""
