"""Statistical tests of the assumptions on which estimates and verdicts rest. See docs/methods/assumptions.md."""

from sb3_ope.assumptions.checks import find_violations
from sb3_ope.assumptions.violation import Violation, ViolationKind

__all__ = ["Violation", "ViolationKind", "find_violations"]
