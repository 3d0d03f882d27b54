"""Check a dataset's spaces against those of an SB3 network."""

import numpy as np
from gymnasium import spaces

from sb3_ope.common.errors import InputError
from sb3_ope.common.spaces import (
    conform_to_space,
    get_category_counts,
    get_subspaces,
    join_fields,
    split_fields,
    squeeze_shape,
)
from sb3_ope.data.dataset import Dataset

# Some versions of an env declare an open bound as the largest float32, and others as infinity.
_OPEN_BOUND = 1e30
_REMEDY = "Use a policy and a dataset from the same env, with the same wrappers."


def arrange_observations(observations: np.ndarray, space: spaces.Space) -> np.ndarray:
    """A batch in the shapes of the network's ``space``. SB3 transposes images to channel-first, and envs do not."""
    if observations.shape[1:] == space.shape and not observations.dtype.names:
        return observations
    fields, subspaces = split_fields(observations), get_subspaces(space)
    if fields.keys() != subspaces.keys():
        raise InputError(f"The observations have the keys {list(fields)}, unlike the policy's {space}. {_REMEDY}")
    for key, field in fields.items():
        expected_shape = subspaces[key].shape or ()
        if _is_channel_last(field.shape[1:], expected_shape):
            fields[key] = np.moveaxis(field, -1, 1)
        elif squeeze_shape(field.shape[1:]) == squeeze_shape(expected_shape) and field.ndim:
            fields[key] = field.reshape(len(field), *expected_shape)
        else:
            raise InputError(
                f"The observations have shape {field.shape}, but the policy takes a batch from {space}. {_REMEDY}"
            )
    return join_fields(fields)


def check_spaces(observation_space: spaces.Space, action_space: spaces.Space, data: Dataset) -> list[str]:
    """Raise ``InputError`` if the dataset cannot be from the policy's env. Return notes on lesser differences."""
    if data.spaces_inferred:
        observations = data.observations[:1] if data.is_streamed else data.observations
        observations = arrange_observations(observations, observation_space)
        conform_to_space(observations, observation_space, "dataset's observations")
        conform_to_space(data.actions, action_space, "dataset's actions")
        return []
    expected, logged = get_subspaces(observation_space), get_subspaces(data.observation_space)
    if expected.keys() != logged.keys() or not all(_have_same_shape(expected[key], logged[key]) for key in expected):
        raise _build_mismatch_error("observation", observation_space, data.observation_space)
    if not _have_same_shape(action_space, data.action_space) or not _have_same_bounds(action_space, data.action_space):
        raise _build_mismatch_error("action", action_space, data.action_space)
    if all(
        space.dtype != logged[key].dtype or _have_same_bounds(space, logged[key]) for key, space in expected.items()
    ):
        return []
    return [
        "The policy's observation space has other bounds than the dataset's. Check that both are from the same env."
    ]


def _build_mismatch_error(kind: str, expected: spaces.Space, logged: spaces.Space) -> InputError:
    return InputError(f"The policy's {kind} space is {expected}, but the dataset's is {logged}. {_REMEDY}")


def _is_channel_last(shape: tuple[int, ...], expected_shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape != expected_shape and (shape[2], *shape[:2]) == expected_shape


def _have_same_shape(expected: spaces.Space, logged: spaces.Space) -> bool:
    if isinstance(expected, spaces.Box) and isinstance(logged, spaces.Box):
        return expected.shape == logged.shape or _is_channel_last(logged.shape, expected.shape)
    # Either may be an instance of a subclass.
    return any(
        isinstance(expected, kind) and isinstance(logged, kind)
        for kind in (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
    ) and np.array_equal(get_category_counts(expected), get_category_counts(logged))


def _have_same_bounds(expected: spaces.Space, logged: spaces.Space) -> bool:
    if not isinstance(expected, spaces.Box) or not isinstance(logged, spaces.Box) or expected.shape != logged.shape:
        return True
    bounds = np.array([[expected.low, expected.high], [logged.low, logged.high]], dtype=np.float64)
    return np.allclose(*np.clip(bounds, -_OPEN_BOUND, _OPEN_BOUND))
