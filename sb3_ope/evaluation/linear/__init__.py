"""Estimators on a Q-function that is linear in fixed features: ``mrdr``, ``kernel_dr`` and ``dice``."""
