"""Vectorized sampling of episodes from a tabular MDP."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_ope.common.errors import InputError
from sb3_ope.common.ragged import compute_offsets
from sb3_ope.common.segments import Ending, make_segments
from sb3_ope.data.behavior import Behavior
from sb3_ope.data.dataset import Dataset
from sb3_ope.policies.distributions import Categorical
from sb3_ope.theory.mdp.policy_tables import BehaviorMixture, prepare_behavior
from sb3_ope.theory.mdp.tabular_mdp import TabularMDP
from sb3_ope.theory.mdp.validation import check_count

MAX_SAMPLED_CELLS = 200_000_000  # steps x (actions + _OTHER_COLUMN_COUNT): 1.6 GB
_OTHER_COLUMN_COUNT = 6


def sample(mdp: TabularMDP, behavior: Any, n_episodes: int, *, seed: int | np.random.Generator = 0) -> Dataset:
    """A dataset of independent episodes, with the behavior policy's exact probabilities.

    Reward noise is normal. Under a ``ChangingBehavior`` each episode draws its policy in proportion to ``episodes``.
    Under an infinite horizon, episodes are truncated at ``mdp.step_count``.
    """
    sampler = EpisodeSampler(mdp, prepare_behavior(mdp, behavior))
    return sampler.sample_dataset(n_episodes, np.random.default_rng(seed))


class EpisodeSampler:
    def __init__(self, mdp: TabularMDP, behavior: BehaviorMixture) -> None:
        if mdp.start[mdp.terminal].any():
            raise InputError(
                "`start` gives a terminal state a positive probability, and a dataset cannot hold an empty episode. "
                "Set that probability to 0."
            )
        self._mdp, self._shares = mdp, behavior.shares
        self._tables = np.stack(np.broadcast_arrays(*behavior.tables))
        counts = np.bincount(mdp.raw_outcomes.get_pair_indices(mdp.n_states))
        self._first_rows, self._last_rows = compute_offsets(counts), np.cumsum(counts) - 1
        # Each pair's probabilities sum to 1, so pair i covers the range from i to i + 1 of the cumulative sum.
        self._cumulative = np.append(0, np.cumsum(mdp.raw_outcomes.probability))
        self.max_steps = MAX_SAMPLED_CELLS // (mdp.n_actions + _OTHER_COLUMN_COUNT)

    def sample_dataset(self, episode_count: int, rng: np.random.Generator) -> Dataset:
        mdp, outcomes = self._mdp, self._mdp.raw_outcomes
        episode_count = check_count("n_episodes", episode_count, 1, self.max_steps)
        episodes, times, rows, probs = self._sample_steps(episode_count, rng)
        lengths = np.bincount(episodes)
        order = np.empty_like(episodes)
        order[compute_offsets(lengths)[episodes] + times] = np.arange(len(episodes))
        rows, probs = rows[order], probs[order]
        actions, rewards, final_rows = outcomes.action[rows], outcomes.reward[rows], rows[np.cumsum(lengths) - 1]
        if outcomes.reward_var.any():
            rewards = rng.normal(rewards, np.sqrt(outcomes.reward_var[rows]))
        return Dataset(
            np.insert(outcomes.state[rows], np.cumsum(lengths), outcomes.next_state[final_rows]),
            actions,
            rewards,
            make_segments(lengths, np.where(outcomes.terminated[final_rows], Ending.TERMINATED, Ending.TRUNCATED)),
            observation_space=spaces.Discrete(mdp.n_states),
            action_space=spaces.Discrete(mdp.n_actions),
            behavior=Behavior(np.log(probs[np.arange(len(actions)), actions]), probs=probs),
            horizon=mdp.step_count,
        )

    def _sample_steps(self, episode_count: int, rng: np.random.Generator) -> list[np.ndarray]:
        """For every step, in order of time: its episode, its time, its outcome's row and the action probabilities."""
        mdp, outcomes = self._mdp, self._mdp.raw_outcomes
        running, states = np.arange(episode_count), rng.choice(mdp.n_states, episode_count, p=mdp.start)
        policy_indices = rng.choice(len(self._shares), episode_count, p=self._shares)
        steps, step_count, can_terminate = [], 0, outcomes.terminated.any()
        for t in range(mdp.step_count):
            step_count += len(running)
            if (step_count if can_terminate else episode_count * mdp.step_count) > self.max_steps:
                raise InputError(
                    f"n_episodes={episode_count:,} exceeds the limit of {self.max_steps:,} steps. Sample fewer."
                )
            probs = self._tables[policy_indices[running], t % self._tables.shape[1], states]
            pairs = Categorical(probs).sample(rng) * mdp.n_states + states
            first_rows = self._first_rows[pairs]
            quantiles = self._cumulative[first_rows] + rng.random(len(pairs))
            rows = np.searchsorted(self._cumulative, quantiles, side="right") - 1
            rows = np.clip(rows, first_rows, self._last_rows[pairs])
            steps.append((running, np.full(len(running), t), rows, probs))
            continues = ~outcomes.terminated[rows]
            running, states = running[continues], outcomes.next_state[rows[continues]]
            if not len(running):
                break
        return [np.concatenate(column) for column in zip(*steps, strict=True)]
