"""Reads the outcomes of an MDP from a Gymnasium toy-text env, or counts them in a dataset."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_ope.common.errors import InputError
from sb3_ope.data.dataset import Dataset
from sb3_ope.data.horizon import classify_step_endings, resolve_horizon
from sb3_ope.data.time_limit import infer_time_limit
from sb3_ope.theory.mdp.kernel import Outcomes
from sb3_ope.theory.mdp.validation import check_pair_count, to_finite_array

Discretizer = Callable[[np.ndarray], Any]

_TRANSPARENT_WRAPPERS = (
    gym.wrappers.TimeLimit,
    gym.wrappers.OrderEnforcing,
    gym.wrappers.PassiveEnvChecker,
    gym.wrappers.RecordEpisodeStatistics,
)


class EmpiricalSample(NamedTuple):
    """The dataset behind a fitted MDP.

    :param steps: one outcome for each logged step.
    :param segment_weights: [M], how often each segment is counted. All are 1, except in a bootstrap replicate.
    """

    data: Dataset
    steps: Outcomes
    segment_weights: np.ndarray
    is_discretized: bool


class MDPSpec(NamedTuple):
    """The parts of a ``TabularMDP``, before validation."""

    outcomes: Outcomes
    start: Any
    terminal: np.ndarray
    unobserved: np.ndarray
    horizon: float | None
    sample: EmpiricalSample | None = None


def read_env(env: Any, horizon: float | None) -> MDPSpec:
    """Toy-text envs step by ``P[s][a]``, a list of (probability, next state, reward, terminated)."""
    if isinstance(env, str):
        try:
            env = gym.make(env)
        except (gym.error.Error, ImportError) as error:
            raise InputError(f"Cannot make the env {env!r}: {error} Pass a toy-text id like FrozenLake-v1.") from error
    core: Any = getattr(env, "unwrapped", env)
    if not (hasattr(core, "P") and hasattr(core, "initial_state_distrib")):
        raise InputError(
            f"{type(core).__name__} has no table of transitions (`P` and `initial_state_distrib`). Pass one env such "
            "as FrozenLake, Taxi or CliffWalking, or fit an MDP to a dataset with TabularMDP.from_dataset (--data)."
        )
    if getattr(core, "fickle_passenger", False):
        raise InputError("Taxi's table omits the fickle passenger. Make the env with fickle_passenger=False.")
    time_limit = _find_time_limit(env)
    shape = int(core.observation_space.n), int(core.action_space.n)
    rows = to_finite_array([(s, a, *outcome) for s, a in np.ndindex(shape) for outcome in core.P[s][a]], "P")
    state, action, next_state = rows.T[[0, 1, 3]].astype(np.int64)
    probability, reward, terminated = rows.T[[2, 4, 5]]
    outcomes = Outcomes(state, action, next_state, terminated > 0, probability, reward, np.zeros(len(rows)))
    possible, start = outcomes.select_rows(probability > 0), np.asarray(core.initial_state_distrib)
    terminal = _find_terminal_states(possible, possible.next_state[~possible.terminated], shape[0]) & (start == 0)
    return MDPSpec(outcomes, start, terminal, np.zeros(shape, bool), time_limit if horizon is None else horizon)


def _find_time_limit(env: gym.Env) -> int | None:
    """The shortest TimeLimit. Raises if another wrapper may change the transitions."""
    limits = []
    while isinstance(env, gym.Wrapper):
        is_monitor = type(env).__module__ == "stable_baselines3.common.monitor"  # importing it would load torch
        if not (is_monitor or isinstance(env, _TRANSPARENT_WRAPPERS)):
            raise InputError(
                f"The wrapper {type(env).__name__} may change rewards, actions or observations, and the env's table "
                "does not show that. If it changes none, pass env.unwrapped and horizon=."
            )
        if isinstance(env, gym.wrappers.TimeLimit):
            limits.append(env._max_episode_steps)
        env = env.env
    return min(limits, default=None)


def read_dataset(data: Dataset, discretizer: Discretizer | None, horizon: float | None, signal: str) -> MDPSpec:
    if not isinstance(data, Dataset):
        raise InputError(f"A {type(data).__name__} is not a Dataset. Read it with sb3_ope.load first.")
    if not isinstance(data.action_space, spaces.Discrete):
        raise InputError(f"The dataset's actions are {data.action_space}. A tabular MDP needs Discrete actions.")
    if not data.segments["has_start"].any():
        raise InputError("The dataset has no episode's first step, so the start states are unknown. Record more.")
    states, state_count = _discretize_observations(data, discretizer)
    shape = state_count, int(data.action_space.n)
    check_pair_count(*shape)
    state, next_state = states[data.rows], states[data.rows + 1]
    terminated, is_known = classify_step_endings(data)
    if (~data.has_next & ~terminated).any():
        raise InputError(
            "The dataset lacks the final observation of episodes that did not terminate, so their last transitions are "
            "unknown. Add next_obs columns, or record the episodes with RecordCallback."
        )
    terminated = terminated | (~is_known & ~np.isin(next_state, state))
    rewards = to_finite_array(data.get_signal(signal), signal)
    steps = Outcomes(state, data.actions, next_state, terminated, np.ones(len(state)), rewards, np.zeros(len(state)))
    terminal = _find_terminal_states(steps, np.append(state, next_state[~terminated]), state_count)
    limits = (math.inf if horizon == math.inf else resolve_horizon(data, horizon), infer_time_limit(data))
    sample = EmpiricalSample(data, steps, np.ones(len(data.segments)), discretizer is not None)
    return count_outcomes(sample, terminal, shape, min(filter(None, limits), default=None))


def count_outcomes(
    sample: EmpiricalSample,
    terminal: np.ndarray,
    shape: tuple[int, int],
    horizon: float | None,
    prior: Outcomes | None = None,
) -> MDPSpec:
    """The maximum-likelihood MDP: each logged step is an outcome of its pair, in proportion to its weight.

    :param prior: further outcomes, with pseudo-counts as their ``probability``.
    """
    data, steps, has_start = sample.data, sample.steps, sample.data.segments["has_start"]
    outcomes = steps._replace(probability=sample.segment_weights.repeat(data.lengths))
    outcomes = outcomes if prior is None else outcomes.append_rows(prior)
    pairs = outcomes.get_pair_indices(shape[0])
    counts = np.bincount(pairs, outcomes.probability, shape[0] * shape[1])
    starts = np.bincount(steps.state[data.first_steps[has_start]], sample.segment_weights[has_start], shape[0])
    unobserved = (counts.reshape(shape, order="F") == 0) & ~terminal[:, None]
    outcomes = outcomes._replace(probability=outcomes.probability / counts[pairs])
    return MDPSpec(outcomes, starts / starts.sum(), terminal, unobserved, horizon, sample)


def _discretize_observations(data: Dataset, discretizer: Discretizer | None) -> tuple[np.ndarray, int]:
    """The state of every logged observation, and the number of states."""
    if discretizer is None:
        if not isinstance(data.observation_space, spaces.Discrete):
            raise InputError(
                f"The dataset's observations are {data.observation_space}, not Discrete. "
                "Pass discretizer=, a function from a batch of observations to integers."
            )
        return data.observations, int(data.observation_space.n)
    states = np.asarray(discretizer(data.observations))
    is_integral = states.dtype.kind in "iub" or (states.dtype.kind == "f" and bool(np.all(states % 1 == 0)))
    if not is_integral or states.ndim not in (1, 2) or len(states) != len(data.observations):
        raise InputError(
            f"The discretizer returned {states.dtype} of shape {states.shape} for {len(data.observations)} "
            "observations. Return one whole number, or one row of them, for each."
        )
    if states.ndim == 2:
        states = np.unique(states, axis=0, return_inverse=True)[1].ravel()
    elif states.min() < 0:
        raise InputError(f"The discretizer returned state {states.min()}. Number states from 0, or return a column.")
    return states.astype(np.int64), int(states.max()) + 1


def _find_terminal_states(outcomes: Outcomes, nonterminal_states: np.ndarray, state_count: int) -> np.ndarray:
    """[S], the states that a terminating outcome leads to, except ``nonterminal_states``."""
    terminal = np.zeros(state_count, bool)
    terminal[outcomes.next_state[outcomes.terminated]] = True
    terminal[nonterminal_states] = False
    return terminal
