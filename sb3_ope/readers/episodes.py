"""A Dataset from a list of episodes in memory."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_ope.common.errors import InputError
from sb3_ope.common.segments import Ending, encode_cluster_labels, make_segments
from sb3_ope.common.spaces import check_space_supported, conform_to_space, infer_space, to_batch
from sb3_ope.common.validation import check_integer, suggest_name
from sb3_ope.data.behavior import Behavior
from sb3_ope.data.dataset import Dataset
from sb3_ope.data.read_only import mark_read_only
from sb3_ope.data.validation import EMPTY_DATASET_MESSAGE, describe_step
from sb3_ope.policies.distributions import check_probability_rows

_REQUIRED_KEYS = ("observations", "actions", "rewards")
_KEYS = (
    *_REQUIRED_KEYS,
    "terminated",
    "truncated",
    "probs",
    "log_probs",
    "signals",
    "context",
    "cluster",
    "reset_seed",
)


def from_episodes(
    episodes: Iterable[Mapping[str, Any]],
    *,
    horizon: int | None = None,
    observation_space: spaces.Space | None = None,
    action_space: spaces.Space | None = None,
) -> Dataset:
    """Build a Dataset from one dict for each episode.

    An episode of T steps has T + 1 ``observations``, T ``actions`` and T ``rewards``. Integer observations and actions
    imply discrete spaces, unless spaces are given. The optional keys are:

    - ``terminated``, ``truncated``: ``"terminated": False`` or ``"truncated": True`` marks a timeout.
    - ``probs`` or ``log_probs``: the behavior policy's probability of each action taken, [T], or of every discrete
      action, [T, A].
    - ``signals``: a dict of [T] values, such as ``{"cost": costs}``. A single value is assigned to the final step.
      Of ``is_success``, only the final step's value counts, as in SB3.
    - ``context``: a dict of model inputs that the policy does not observe: [T + 1, ...], [T, ...] or a single value.
    - ``cluster``: a label of the user or machine that produced the episode.
    - ``reset_seed``: the seed that was passed to ``env.reset``.
    """
    if isinstance(episodes, Mapping):
        raise InputError("episodes is a single dict. Pass a list with one dict for each episode.")
    for label, space in (("observations", observation_space), ("actions", action_space)):
        if space is not None:
            check_space_supported(space, label)
    episodes = list(episodes)
    if not episodes:
        raise InputError(EMPTY_DATASET_MESSAGE)
    parsed = [_parse_steps(episode, index) for index, episode in enumerate(episodes)]
    lengths = np.array([len(episode["rewards"]) for episode in parsed])
    arrays = _concatenate_episodes(parsed, "{}")
    signals, context = (
        _concatenate_episodes(
            [_parse_columns(episode, group, index, lengths[index]) for index, episode in enumerate(episodes)],
            f"{group}[{{!r}}]",
        )
        for group in ("signals", "context")
    )
    log_probs = arrays.get("log_probs")
    if log_probs is not None and log_probs.shape[1:] == (1,):
        log_probs = log_probs[:, 0]

    spaces_inferred = observation_space is None or action_space is None
    action_space = infer_action_space(arrays["actions"], log_probs) if action_space is None else action_space
    actions = conform_to_space(arrays["actions"], action_space, "actions")
    segments = make_segments(
        lengths,
        [_parse_ending(episode, index) for index, episode in enumerate(episodes)],
        reset_seed=[_parse_seed(episode, index) for index, episode in enumerate(episodes)],
        cluster=encode_cluster_labels(_parse_cluster(episode, index) for index, episode in enumerate(episodes)),
    )
    return Dataset(
        arrays["observations"],
        actions,
        arrays["rewards"],
        segments,
        observation_space=infer_space(arrays["observations"]) if observation_space is None else observation_space,
        action_space=action_space,
        behavior=None if log_probs is None else build_behavior(log_probs, actions, action_space, lengths),
        horizon=horizon,
        spaces_inferred=spaces_inferred,
        signals=signals,
        context=context,
    )


def infer_action_space(actions: np.ndarray, log_probs: np.ndarray | None) -> spaces.Space:
    """The probabilities of every action, [N, A], also reveal the discrete actions that were never taken."""
    space = infer_space(actions)
    if log_probs is not None and log_probs.ndim == 2 and isinstance(space, spaces.Discrete):
        return spaces.Discrete(log_probs.shape[1])
    return space


def _parse_steps(episode: Mapping[str, Any], index: int) -> dict[str, np.ndarray]:
    _check_keys(episode, index)
    try:
        arrays = {key: to_batch(episode[key]) for key in ("observations", "actions")}
        for key in ("rewards", "probs", "log_probs"):
            if episode.get(key) is not None:
                arrays[key] = np.asarray(episode[key], dtype=np.float64)
        step_counts = {len(values) - (key == "observations") for key, values in arrays.items()}
    except InputError as error:
        raise InputError(f"Episode {index}: {error}") from error
    except (TypeError, ValueError, KeyError) as error:
        raise InputError(
            f"Episode {index} is not made of arrays of numbers ({error}). Give one row per step."
        ) from error
    if len(step_counts) > 1:
        row_counts = ", ".join(f"{len(values)} {key}" for key, values in arrays.items())
        raise InputError(
            f"Episode {index} has {row_counts}. Give one row per step, and one more observation: "
            "the one after the last step."
        )
    if step_counts == {0}:
        raise InputError(f"Episode {index} is empty: it has no steps. Remove it from the dataset.")
    if "probs" in arrays:
        probs = arrays.pop("probs")
        if (probs < 0).any():
            raise InputError(
                f"Episode {index} has {probs.min():.3g} among its 'probs'. A probability lies in (0, 1]: "
                "if these are logarithms, pass them as 'log_probs'."
            )
        with np.errstate(divide="ignore"):
            arrays["log_probs"] = np.log(probs)
    return arrays


def _parse_columns(episode: Mapping[str, Any], group: str, index: int, length: int) -> dict[str, np.ndarray]:
    """An episode's ``signals``, [T] each, or its ``context``, [T + 1, ...] each."""
    columns = {} if episode.get(group) is None else episode[group]
    if not isinstance(columns, Mapping):
        raise InputError(f"Episode {index} has {group}={columns!r:.60}. Pass a dict of arrays by name.")
    parsed = {}
    for name, column in columns.items():
        try:
            values = np.asarray(column, np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{group}[{name!r}] of episode {index} is not numeric ({error}). Encode it as numbers."
            ) from error
        if group == "context" and (values.ndim == 0 or len(values) in (length, length + 1)):
            parsed[name] = np.atleast_1d(values).take(np.arange(length + 1), axis=0, mode="clip")
        elif group == "signals" and (values.ndim == 0 or len(values) == values.size == length):
            is_final_only = values.ndim == 0 or name == "is_success"
            parsed[name] = np.append(np.zeros(length - 1), values.flat[-1]) if is_final_only else values.ravel()
        else:
            raise InputError(
                f"{group}[{name!r}] of episode {index} has shape {values.shape} for {length} steps. "
                "Give one value per step, or a single value for the episode."
            )
    return parsed


def _check_keys(episode: Mapping[str, Any], index: int) -> None:
    if not isinstance(episode, Mapping):
        raise InputError(f"Episode {index} is a {type(episode).__name__}. Pass a list with one dict for each episode.")
    for key in episode:
        if key not in _KEYS:
            raise InputError(
                f"Episode {index} has the unknown field {key!r}.{suggest_name(key, _KEYS)} "
                f"Use only: {', '.join(_KEYS)}."
            )
    for key in _REQUIRED_KEYS:
        if episode.get(key) is None:
            raise InputError(f"Episode {index} has no {key!r}. Give every episode {', '.join(_REQUIRED_KEYS)}.")
    if episode.get("probs") is not None and episode.get("log_probs") is not None:
        raise InputError(f"Episode {index} has both 'probs' and 'log_probs'. Keep one of them.")


def _concatenate_episodes(episodes: list[dict[str, np.ndarray]], label_format: str) -> dict[str, np.ndarray]:
    arrays = {}
    for key in dict.fromkeys(key for episode in episodes for key in episode):
        label = label_format.format(key).replace("log_probs", "probabilities")
        for index, episode in enumerate(episodes):
            if key not in episode:
                raise InputError(f"Episode {index} has no {label}, but others do. Give them for all or for none.")
            first, current = episodes[0][key], episode[key]
            if (current.shape[1:], current.dtype.names) != (first.shape[1:], first.dtype.names):
                raise InputError(f"The {label} of episodes 0 and {index} differ in shape. Use one shape for all.")
        arrays[key] = mark_read_only(np.concatenate([episode[key] for episode in episodes]))
    return arrays


def _parse_seed(episode: Mapping[str, Any], index: int) -> int:
    """Seeds are only compared for equality, so one of 64 bits or more is reduced to fit int64."""
    seed = episode.get("reset_seed")
    return -1 if seed is None else check_integer(f"The reset_seed of episode {index}", seed, 0) % 2**63


def _parse_cluster(episode: Mapping[str, Any], index: int) -> object:
    if isinstance(label := episode.get("cluster"), list | np.ndarray | Mapping):
        raise InputError(f"Episode {index} has cluster={label!r:.60}. Give one string or number for the episode.")
    return label


def _parse_ending(episode: Mapping[str, Any], index: int) -> Ending:
    """Each flag is one value, or one per step. Both true counts as terminated, as in SB3."""
    flags = {key: np.ravel(episode[key]) for key in ("terminated", "truncated") if key in episode}
    for key, values in flags.items():
        if not len(values) or not np.isin(values, (0, 1)).all() or values[:-1].any():
            raise InputError(
                f"Episode {index} has {key}={episode[key]!r:.60}. Give True or False, "
                "and split the episode wherever it ended before its last step."
            )
    if "terminated" not in flags:
        return Ending.TRUNCATED if flags.get("truncated", [False])[-1] else Ending.TERMINATED
    if flags["terminated"][-1]:
        return Ending.TERMINATED
    return Ending.TRUNCATED if flags.get("truncated", [True])[-1] else Ending.OPEN


def build_behavior(
    log_probs: np.ndarray, actions: np.ndarray, action_space: spaces.Space, lengths: np.ndarray
) -> Behavior:
    """From the log-probabilities of the actions taken, [N], or of every discrete action, [N, A]."""
    is_missing = np.isnan(log_probs).reshape(len(log_probs), -1).any(axis=1)
    if is_missing.any():
        raise InputError(
            f"The probability at {describe_step(is_missing, lengths)} is NaN. Give a value in (0, 1] for every step, "
            "or omit the probabilities and use a model estimator."
        )
    if log_probs.ndim == 1:
        return Behavior(log_probs)
    if not isinstance(action_space, spaces.Discrete) or log_probs.shape[1:] != (action_space.n,):
        raise InputError(
            f"The probabilities have shape {log_probs.shape[1:]} at each step, which does not fit {action_space}. "
            "Give the probability of the action taken, or one for each discrete action."
        )
    probs = check_probability_rows(np.exp(log_probs), "The behavior's probabilities")
    return Behavior(log_probs[np.arange(len(actions)), actions], probs=probs)
