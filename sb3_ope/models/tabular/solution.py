"""One policy's value in a counted MDP, and its errors."""

from collections.abc import Iterator

import numpy as np

from sb3_ope.common.errors import NotApplicableError
from sb3_ope.common.ragged import compute_offsets, concatenate_ranges
from sb3_ope.data.dataset import Dataset
from sb3_ope.estimators.intervals import compute_skew_correction
from sb3_ope.models.backtest import compute_backtest_error
from sb3_ope.models.markov_test import estimate_history_error, sample_test_episodes
from sb3_ope.models.protocols import (
    TRAJECTORY_COUNT,
    Influence,
    Objective,
    Prediction,
    compute_start_influence,
    sum_by_cluster,
)
from sb3_ope.models.tabular.counts import CountedMDP
from sb3_ope.models.tabular.optimism import estimate_optimism
from sb3_ope.policies.distributions import Categorical
from sb3_ope.results.model_diagnostics import BacktestStage

MAX_CELLS = 200_000_000  # steps x states: 1.6 GB of values
_SIMULATED_EPISODES = 2000  # resolves a quantile's level to about 1%
_BOOTSTRAP_COUNT, _BOOTSTRAP_EPISODES = 4, 500  # as many fits as the neural ensemble has


class PolicySolution:
    """Backward induction: Q_t = R + gamma P V_{t+1}, and V_t = sum_a policy Q_t.

    :param probs: [S, A], the policy.
    """

    def __init__(self, mdp: CountedMDP, probs: np.ndarray, objective: Objective) -> None:
        self.mdp, self.data, self.gamma = mdp, mdp.data.select_signal(objective.signal), objective.gamma
        self.step_count = objective.count_modeled_steps(mdp.data)
        if self.step_count * mdp.state_count > MAX_CELLS:
            raise NotApplicableError(
                f"A table of {mdp.state_count:,} states by {self.step_count:,} steps is past the limit of "
                f"{MAX_CELLS:,} cells. Pass a shorter horizon or a gamma below 1."
            )
        self.mean_rewards = mdp.reward if objective.signal == "reward" else mdp.compute_pair_means(self.data.rewards)
        is_logged = mdp.logged_policy > 0
        self.unlogged_probs, self.supported_policy = (probs * ~is_logged).sum(axis=1), probs * is_logged
        self.policy = self.supported_policy + self.unlogged_probs[:, None] * mdp.logged_policy

        self.values = np.zeros((self.step_count + 1, mdp.state_count + 2))
        for step in reversed(range(self.step_count)):
            self.values[step, :-2] = (self.policy * self._compute_q_table(step)).sum(axis=1)
            self.values[step, -2] = mdp.logged_state_shares @ self.values[step, :-2]

    def _compute_q_table(self, step: int) -> np.ndarray:
        q_values = self.mean_rewards + self.gamma * (self.mdp.transition @ self.values[step + 1])
        return q_values.reshape(self.mdp.state_count, -1)

    def compute_q_hat(self, times: np.ndarray, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return self._compute_q_values(times, self.mdp.find_state_indices(times, observations), actions)

    def _compute_q_values(self, times: np.ndarray, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        mdp, times = self.mdp, np.minimum(times, self.step_count)
        pairs = np.minimum(states, mdp.state_count - 1) * mdp.action_count + mdp.find_action_indices(actions)
        q_values = self.values[times, states]
        logged = np.flatnonzero((states < mdp.state_count) & (mdp.counts[pairs] > 0) & (times < self.step_count))
        rows = mdp.transition[pairs[logged]]
        owners = np.repeat(np.arange(len(logged)), np.diff(rows.indptr))
        next_values = np.bincount(owners, rows.data * self.values[times[logged][owners] + 1, rows.indices], len(logged))
        q_values[logged] = self.mean_rewards[pairs[logged]] + self.gamma * next_values
        return q_values

    def compute_episode_residuals(self, segments: np.ndarray) -> tuple[Dataset, np.ndarray, np.ndarray]:
        """Return these segments, cut at the horizon, with the Bellman residual and the Q-value of each step."""
        episodes = self.data.take(segments, self.step_count)
        steps = concatenate_ranges(self.data.first_steps[segments], episodes.lengths)
        q_values = self._compute_q_values(episodes.times, self.mdp.states[steps], episodes.actions)
        targets = episodes.rewards + self.gamma * self.values[episodes.times + 1, self.mdp.next_states[steps]]
        return episodes, targets - q_values, q_values

    def _iterate_occupancies(self, policy: np.ndarray, *, impute: bool) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield each step index with its state and pair probabilities. ``impute`` continues from unlogged states."""
        mdp = self.mdp
        states, forward = mdp.start / mdp.start.sum(), mdp.transition.T.tocsr()
        for step in range(self.step_count):
            pairs = ((states[:-2] + impute * states[-2] * mdp.logged_state_shares)[:, None] * policy).ravel()
            yield step, states, pairs
            states = forward @ pairs
            if states[:-1].sum() < 1e-12:
                return

    def build_prediction(self, backtest: tuple[BacktestStage, ...], rng: np.random.Generator) -> Prediction:
        """The errors come from the delta method, whose variance is the stationary Cramer-Rao bound of the counts.

        A logged step i has influence sum_t gamma^t d_t(s_i, a_i) (r_i + gamma V_{t+1}(s'_i) - Q_t(s_i, a_i)) / count.
        """
        mdp, data, gamma = self.mdp, self.data, self.gamma
        outcomes, step_outcomes = np.unique(mdp.pairs * (mdp.state_count + 2) + mdp.next_states, return_inverse=True)
        outcome_pairs, outcome_states = np.divmod(outcomes, mdp.state_count + 2)
        visits, next_values = np.zeros(len(mdp.counts)), np.zeros(len(outcomes))
        late_return, total_time, longest = 0.0, 0.0, data.lengths.max()
        for step, _, pairs in self._iterate_occupancies(self.policy, impute=True):
            visits += gamma**step * pairs
            next_values += gamma ** (step + 1) * pairs[outcome_pairs] * self.values[step + 1, outcome_states]
            total_time += step * gamma**step * pairs.sum()
            late_return += (step >= longest) * gamma**step * (pairs @ self.mean_rewards)

        counts, step_visits = mdp.counts[mdp.pairs], visits[mdp.pairs]
        totals = step_visits * data.rewards + mdp.missing_transitions.augment_values(next_values[step_outcomes])
        step_terms, weights = (totals - mdp.compute_pair_means(totals)[mdp.pairs]) / counts, step_visits / counts
        transition_terms, mean_step = sum_by_cluster(data, step_terms, by_step=True), int(total_time / visits.sum())
        pooled_variance, pair_variances = self._estimate_variances(mean_step)
        variance = max(transition_terms @ transition_terms, step_terms @ step_terms)
        start_values, q_table = self.values[0, mdp.start_states], self._compute_q_table(mean_step)
        start_terms, start_count = compute_start_influence(data, mdp.start_segments, start_values)
        history_error = estimate_history_error(*self.compute_episode_residuals(sample_test_episodes(data, rng)))
        returns, member_returns, trajectories = self._simulate_returns(rng)
        return Prediction(
            value=float(start_values.mean()),
            starts=start_count,
            start_error=float(np.linalg.norm(start_terms)),
            transition_error=float(np.sqrt(variance + pooled_variance * (weights**2 / counts).sum())),
            skew=compute_skew_correction(step_terms),
            backtest_error=compute_backtest_error(backtest),
            effective_episodes=float(weights.sum() / (weights @ weights)) if self._is_stochastic() else np.inf,
            optimism=estimate_optimism(q_table, pair_variances.reshape(q_table.shape), visits.reshape(q_table.shape)),
            history_error=history_error,
            off_data_share=self._compute_off_data_share(),
            running=float((pairs @ mdp.transition)[:-1].sum()),
            beyond_log=float(late_return),
            memory=() if mdp.context is None else mdp.context.descriptions,
            backtest=backtest,
            returns=returns,
            member_returns=member_returns,
            reward_trajectories=trajectories,
            influence=Influence(start_terms, transition_terms, np.empty(0)),
        )

    def _estimate_variances(self, step: int) -> tuple[float, np.ndarray]:
        """Return the variance of r + gamma V_{t+1}(s'), pooled over pairs, and that of each pair's mean.

        A pair with n steps shows (n - 1) / n of its variance. The pooled variance supplies the rest.
        """
        mdp = self.mdp
        targets = self.data.rewards + self.gamma * self.values[step + 1, mdp.next_states]
        deviations = targets - mdp.compute_pair_means(targets)[mdp.pairs]
        deviations[np.abs(deviations) < 1e-9 * np.abs(targets)] = 0
        degrees_of_freedom = self.data.n_steps - np.count_nonzero(mdp.counts)
        pooled = deviations @ deviations / degrees_of_freedom if degrees_of_freedom else targets.var()
        squares = np.bincount(mdp.pairs, deviations**2, len(mdp.counts))
        return pooled, np.where(mdp.counts > 0, (squares + pooled) / np.maximum(mdp.counts, 1) ** 2, np.inf)

    def _is_stochastic(self) -> bool:
        """Whether some pair has two outcomes, or so few pairs repeat that the dataset cannot tell."""
        mdp, rewards = self.mdp, self.data.rewards
        representatives = np.empty(len(mdp.counts), dtype=np.int64)
        representatives[mdp.pairs] = np.arange(self.data.n_steps)
        others = representatives[mdp.pairs]
        varies = (rewards != rewards[others]).any() or (mdp.next_states != mdp.next_states[others]).any()
        return bool(varies or self.data.n_steps < 2 * np.count_nonzero(mdp.counts))

    def _compute_off_data_share(self) -> float:
        """Return the discounted probability that an episode reaches a state or an action that the dataset lacks."""
        occupancies = self._iterate_occupancies(self.supported_policy, impute=False)
        return float(sum(self.gamma**t * (x[:-2] @ self.unlogged_probs + x[-2]) for t, x, _ in occupancies))

    def _simulate_returns(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, tuple[np.ndarray, ...]]:
        """Simulate by replaying a random logged step of each state and action.

        Return the returns under the counted MDP, those under bootstrap resamples of it, and a few trajectories.
        """
        mdp, rewards = self.mdp, self.data.rewards
        order, offsets = np.argsort(mdp.pairs, kind="stable"), compute_offsets(mdp.counts)
        members = np.repeat(
            np.arange(_BOOTSTRAP_COUNT + 1), [_SIMULATED_EPISODES, *[_BOOTSTRAP_EPISODES] * _BOOTSTRAP_COUNT]
        )
        salt = rng.integers(2**63, dtype=np.uint64)

        def sample_indices(offsets: np.ndarray, counts: np.ndarray, members: np.ndarray) -> np.ndarray:
            """A resample is a fixed random map of each range into itself. A hash computes it without a table."""
            indices = offsets + rng.integers(counts)
            hashes = _hash_integers((indices * (_BOOTSTRAP_COUNT + 1) + members).astype(np.uint64) ^ salt)
            return np.where(members > 0, offsets + (hashes >> np.uint64(1)).astype(np.int64) % counts, indices)

        start_counts = np.full(len(members), len(mdp.start_states))
        states = mdp.start_states[sample_indices(np.zeros_like(members), start_counts, members)]
        returns, episodes = np.zeros(len(states)), np.arange(len(states))
        trajectories: list[list[float]] = [[] for _ in range(TRAJECTORY_COUNT)]
        for step in range(self.step_count):
            states[states == mdp.state_count] = rng.choice(mdp.states, np.count_nonzero(states == mdp.state_count))
            pairs = states * mdp.action_count + Categorical(self.policy[states]).sample(rng)
            steps = order[sample_indices(offsets[pairs], mdp.counts[pairs], members[episodes])]
            returns[episodes] += self.gamma**step * rewards[steps]
            for episode, logged_step in zip(episodes[episodes < TRAJECTORY_COUNT], steps, strict=False):
                trajectories[episode].append(rewards[logged_step])
            is_running = mdp.next_states[steps] <= mdp.state_count
            states, episodes = mdp.next_states[steps][is_running], episodes[is_running]
            if not len(episodes):
                break
        member_returns = returns[_SIMULATED_EPISODES:].reshape(_BOOTSTRAP_COUNT, -1)
        return returns[:_SIMULATED_EPISODES], member_returns, tuple(map(np.array, trajectories))


def _hash_integers(values: np.ndarray) -> np.ndarray:
    """The finalizer of the SplitMix64 generator."""
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(multiplier)
    return values ^ (values >> np.uint64(31))
