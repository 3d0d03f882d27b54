"""The interface through which a ``StepBuffer`` obtains executed actions and behavior probabilities."""

from typing import Any

import numpy as np

from sb3_ope.data.behavior import Behavior

SDE_CAUSE = "gSDE reuses its noise, so the steps' densities do not multiply to an episode's"


class UnknownBehaviorError(Exception):
    """No exact probabilities exist. The message gives the cause."""


class ActionCapture:
    """Converts the per-step captures of a whole shard to actions and probabilities. This base class has none.

    Every array is [step_count * env_count, ...], ordered by step and then by env.
    """

    def compute_executed_actions(self, buffered_actions: np.ndarray) -> np.ndarray:
        """The actions that the env received."""
        return buffered_actions

    def build_behavior(self, captures: list[Any], buffered_actions: np.ndarray, actions: np.ndarray) -> Behavior | None:
        return None


class StepwiseCapture(ActionCapture):
    """Each step's capture is already a ``Behavior``."""

    def build_behavior(self, captures: list[Behavior], buffered_actions: np.ndarray, actions: np.ndarray) -> Behavior:
        steps = [capture.get_columns() for capture in captures]
        shared_names = [name for name in steps[0] if all(name in step for step in steps)]
        columns = {name: np.concatenate([step[name] for step in steps]) for name in shared_names}
        return Behavior(source=captures[0].source, **columns)
