"""Estimators as pure functions of arrays. They know nothing of SB3, torch or action spaces."""

from sb3_ope.estimators.distribution import ReturnDistribution
from sb3_ope.estimators.intervals import confidence_interval
from sb3_ope.estimators.magic_blend import magic
from sb3_ope.estimators.weighted import (
    Scores,
    dr,
    dr_baseline,
    step_baseline,
    step_is,
    step_wis,
    trajectory_is,
    wdr,
    wis,
)
from sb3_ope.estimators.weights import WeightDiagnostics, log_weights, weight_diagnostics

__all__ = [
    "ReturnDistribution",
    "Scores",
    "WeightDiagnostics",
    "confidence_interval",
    "dr",
    "dr_baseline",
    "log_weights",
    "magic",
    "step_baseline",
    "step_is",
    "step_wis",
    "trajectory_is",
    "wdr",
    "weight_diagnostics",
    "wis",
]
