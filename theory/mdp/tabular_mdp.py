"""An MDP with finitely many states and actions."""

import math
from typing import Any, Self

import numpy as np

from sb3_ope.common.errors import InputError
from sb3_ope.data.dataset import Dataset
from sb3_ope.data.validation import check_horizon
from sb3_ope.estimators.weighted import check_gamma
from sb3_ope.theory.mdp import validation
from sb3_ope.theory.mdp.arithmetic import Arithmetic
from sb3_ope.theory.mdp.infinite_horizon import count_effective_steps
from sb3_ope.theory.mdp.kernel import Outcomes, TransitionKernel
from sb3_ope.theory.mdp.process import DecisionProcess
from sb3_ope.theory.mdp.sources import Discretizer, EmpiricalSample, MDPSpec, count_outcomes, read_dataset, read_env


class TabularMDP(DecisionProcess):
    """S states, A actions and at most ``horizon`` steps. Only the non-zero transitions are stored.

    :param transition: [S, A, S], or a SciPy sparse [S * A, S] array with row s * A + a for state s and action a.
    :param reward: the mean reward: [S, A], or laid out like ``transition`` if it depends on the next state.
    :param start: [S], the distribution of the first state.
    :param horizon: the time limit, or ``math.inf`` with a ``gamma`` below 1.
    :param reward_var: the reward's variance given (s, a, s'): one number, or a table like ``reward``.
    :param terminal: the states that end an episode when entered, as indices or a mask. Their own rows are ignored.
    """

    terminal: np.ndarray  # [S]
    unobserved: np.ndarray  # [S, A], the pairs of a fitted MDP that its dataset lacks
    raw_outcomes: Outcomes  # for sampling; unlike in ``kernel``, one next state can have several rewards
    sample: EmpiricalSample | None  # the dataset of a fitted MDP

    def __init__(
        self,
        transition: Any,
        reward: Any,
        start: Any,
        horizon: float,
        gamma: float = 1.0,
        reward_var: Any = None,
        terminal: Any = None,
    ) -> None:
        outcomes, shape = validation.read_arrays(transition, reward, reward_var)
        terminal = validation.to_terminal_mask(terminal, shape[0])
        outcomes = outcomes._replace(terminated=terminal[outcomes.next_state])
        self._initialize(MDPSpec(outcomes, start, terminal, np.zeros(shape, bool), horizon), gamma)

    @classmethod
    def from_env(cls, env: Any, *, horizon: float | None = None, gamma: float = 1.0) -> Self:
        """The exact MDP of a Gymnasium toy-text env, or of its id. The horizon defaults to the env's time limit."""
        return cls.__new__(cls)._initialize(read_env(env, horizon), gamma)

    @classmethod
    def from_dataset(
        cls,
        data: Dataset,
        *,
        discretizer: Discretizer | None = None,
        horizon: float | None = None,
        gamma: float = 1.0,
        signal: str = "reward",
    ) -> Self:
        """The maximum-likelihood MDP of a dataset. A pair that the dataset lacks terminates with no reward.

        :param discretizer: maps n observations to n state indices, or to n rows of integers that each name a cell.
        :param signal: the reward, or one of the dataset's signals to use as the reward, such as ``"cost"``.
        """
        return cls.__new__(cls)._initialize(read_dataset(data, discretizer, horizon, signal), gamma)

    def __repr__(self) -> str:
        return (
            f"TabularMDP({self.n_states:,} states, {self.n_actions:,} actions, horizon {self.horizon:,}, "
            f"gamma {self.gamma:g}{', fitted' if self.sample else ''})"
        )

    @property
    def n_states(self) -> int:
        return self.kernel.shape[0]

    @property
    def n_actions(self) -> int:
        return self.kernel.shape[1]

    @property
    def horizon(self) -> float:
        return math.inf if self.is_infinite else self.step_count

    def refit(self, segment_weights: np.ndarray, prior: Outcomes | None = None) -> Self:
        """The MDP of the same dataset, with positive ``segment_weights`` and pseudo-counts as in ``count_outcomes``."""
        assert self.sample is not None
        sample = self.sample._replace(segment_weights=segment_weights)
        spec = count_outcomes(sample, self.terminal, self.kernel.shape, self.horizon, prior)
        return self.__new__(type(self))._initialize(spec, self.gamma)

    def _initialize(self, spec: MDPSpec, gamma: float) -> Self:
        state_count = len(spec.terminal)
        self.gamma, self.is_infinite = check_gamma(gamma), spec.horizon == math.inf
        step_count = count_effective_steps(self.gamma, state_count) if self.is_infinite else check_horizon(spec.horizon)
        if step_count is None:
            raise InputError("The horizon is unknown, and the variances depend on it. Pass horizon= (--horizon).")
        validation.check_cell_count(
            step_count * state_count, f"The values of {state_count:,} states at {step_count:,} steps"
        )
        self.step_count, self.start = step_count, validation.check_start_distribution(spec.start, state_count)
        self.terminal, self.unobserved, self.sample = spec.terminal, spec.unobserved, spec.sample

        is_empty = self.unobserved | self.terminal[:, None]
        outcomes = spec.outcomes.select_rows((spec.outcomes.probability != 0) & ~self.terminal[spec.outcomes.state])
        outcomes = _add_terminations(validation.normalize_outcomes(outcomes, is_empty), is_empty)
        keys = (outcomes.get_pair_indices(state_count) * state_count + outcomes.next_state) * 2 + outcomes.terminated
        order = np.argsort(keys, kind="stable")
        self.raw_outcomes = outcomes.select_rows(order)
        self.kernel = TransitionKernel(_merge_outcomes(self.raw_outcomes, keys[order]), is_empty.shape, Arithmetic())
        return self


def _add_terminations(outcomes: Outcomes, is_empty: np.ndarray) -> Outcomes:
    """Give each empty pair one outcome, which terminates with a reward of 0."""
    state, action = (index.astype(outcomes.state.dtype) for index in np.nonzero(is_empty))
    ones = np.ones(len(state))
    return outcomes.append_rows(Outcomes(state, action, state, ones > 0, ones, ones * 0, ones * 0))


def _merge_outcomes(outcomes: Outcomes, keys: np.ndarray) -> Outcomes:
    """One outcome for each sorted key, with the mean and variance of the merged rewards."""
    is_first = np.append(True, keys[1:] != keys[:-1])
    if is_first.all():
        return outcomes
    merged, group = outcomes.select_rows(is_first), np.cumsum(is_first) - 1
    probability = np.bincount(group, outcomes.probability)
    share = outcomes.probability / probability[group]
    offsets = outcomes.reward - merged.reward[group]  # so that equal rewards have a variance of exactly 0
    mean = np.bincount(group, share * offsets)
    variance = np.bincount(group, share * ((offsets - mean[group]) ** 2 + outcomes.reward_var))
    return merged._replace(probability=probability, reward=merged.reward + mean, reward_var=variance)
