"""The validation of a Dataset's arguments."""

from collections.abc import Collection
from numbers import Real

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from sb3_ope.common.errors import InputError
from sb3_ope.common.spaces import get_category_counts
from sb3_ope.data.behavior import Behavior

MAX_HORIZON = 1_000_000
EMPTY_DATASET_MESSAGE = (
    "The dataset is empty. Record or collect at least one episode, or load the dataset that has them."
)
# About 8 float32 epsilons: a float32 softmax can round a probability of 1 up by that much.
_MAX_LOG_PROB = 1e-6


def describe_step(flags: np.ndarray, lengths: np.ndarray) -> str:
    """The episode and step index of the first true flag, for a message."""
    step = int(np.argmax(flags))
    episode = int(np.searchsorted(np.cumsum(lengths), step, side="right"))
    return f"episode {episode}, step {step - lengths[:episode].sum()}"


def check_layout(observations: np.ndarray, actions: np.ndarray, rewards: np.ndarray, segments: np.ndarray) -> None:
    if len(segments) == 0:
        raise InputError(EMPTY_DATASET_MESSAGE)
    lengths = segments["length"]
    if lengths.min() < 1:
        raise InputError(f"Episode {lengths.argmin()} is empty: it has no steps. Remove it from the dataset.")
    if not len(actions) == len(rewards) == len(observations) - len(segments) == lengths.sum():
        raise InputError(
            f"The dataset has {len(observations)} observations, {len(actions)} actions and {len(rewards)} rewards for "
            f"{lengths.sum()} steps in {len(segments)} episodes. Give each episode one action and one reward per step, "
            "and one more observation."
        )


def check_column_names(signals: Collection[str], context: Collection[str]) -> None:
    if "reward" in signals:
        raise InputError("A signal is named 'reward', which is the name of the rewards. Rename that signal.")
    for name in (*signals, *context):
        if not isinstance(name, str) or not name:
            raise InputError(f"A signal or context column is named {name!r}. Use a non-empty string.")


def check_signal(name: str, values: ArrayLike, lengths: np.ndarray) -> np.ndarray:
    """The rewards or another signal, as [N] finite float64 values."""
    label = "reward" if name == "reward" else f"signal {name!r}"
    values = _convert_to_numbers(values, label).astype(np.float64, copy=False)
    if values.size != lengths.sum() or values.shape[:1] != (values.size,):
        raise InputError(
            f"The {label} has shape {values.shape} for {lengths.sum()} steps. Give one number for each step."
        )
    _check_finite(values.ravel(), label, lengths)
    return values.ravel()


def check_context(name: str, values: ArrayLike, lengths: np.ndarray) -> np.ndarray:
    label, row_count = f"context {name!r}", (lengths + 1).sum()
    values = _convert_to_numbers(values, label)
    if values.shape[:1] != (row_count,) or not values.size:
        raise InputError(f"The {label} has shape {values.shape} for {row_count} observations. Give one row for each.")
    _check_finite(values, label, lengths + 1)
    return values


def _convert_to_numbers(values: ArrayLike, label: str) -> np.ndarray:
    try:
        array = np.asarray(values)
        return array if array.dtype.kind in "biuf" else array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"The {label} is not numeric ({error}). Encode it as numbers.") from error


def _check_finite(values: np.ndarray, label: str, row_counts: np.ndarray) -> None:
    if not (is_finite := np.isfinite(values)).all():
        location = describe_step(~is_finite.reshape(len(values), -1).all(axis=1), row_counts)
        raise InputError(
            f"The {label} at {location} is {'NaN' if np.isnan(values[~is_finite][0]) else 'infinite'}. "
            "It must be finite: fix its source, or remove that episode."
        )


def check_masks(masks: np.ndarray, action_space: spaces.Space, row_count: int) -> np.ndarray:
    if isinstance(action_space, spaces.Box) or np.shape(masks) != (row_count, get_category_counts(action_space).sum()):
        raise InputError(
            f"The action masks have shape {np.shape(masks)}, which does not fit {row_count} observations and "
            f"{action_space}. Give each observation one flag for each discrete choice."
        )
    return np.asarray(masks, dtype=bool)


def check_horizon(horizon: object) -> int | None:
    if horizon is None:
        return None
    if not isinstance(horizon, Real) or not 1 <= float(horizon) <= MAX_HORIZON or float(horizon) % 1:
        raise InputError(
            f"The horizon is {horizon!r}. Pass the env's time limit, a whole number of steps from 1 to {MAX_HORIZON:,}."
        )
    return int(float(horizon))


def check_behavior(behavior: Behavior, action_space: spaces.Space, lengths: np.ndarray) -> None:
    for name, column in behavior.get_columns().items():
        if len(column) != lengths.sum():
            raise InputError(
                f"The dataset has {len(column)} rows of {name} for {lengths.sum()} steps. Give one per step."
            )
    log_probs = behavior.log_probs
    if (is_infinite := np.isinf(log_probs)).any():
        raise InputError(
            f"The action at {describe_step(is_infinite, lengths)} has behavior probability 0 or infinity, yet it was "
            "taken. Probabilities lie in (0, 1]: use those of the policy that acted, including its exploration."
        )
    if not isinstance(action_space, spaces.Box) and (exceeds_one := log_probs > _MAX_LOG_PROB).any():
        log_prob = log_probs[exceeds_one][0]
        raise InputError(
            f"The action at {describe_step(exceeds_one, lengths)} has log-probability {log_prob:+.3g}, which is "
            f"a probability of {np.exp(log_prob):.3g}. A discrete action's probability lies in (0, 1]: "
            "pass probabilities as 'probs' and their logarithms as 'log_probs'."
        )
