"""The regression estimator for discrete observations: count the transitions, then solve the counted MDP."""

from collections.abc import Sequence

import numpy as np

from sb3_ope.common.ragged import concatenate_ranges
from sb3_ope.models.backtest import assign_stages, compare_stage, list_stage_episodes
from sb3_ope.models.protocols import Objective, Prediction, QFunction
from sb3_ope.models.tabular.counts import CountedMDP
from sb3_ope.models.tabular.solution import PolicySolution
from sb3_ope.policies.custom import wrap_policy
from sb3_ope.policies.protocol import Policy
from sb3_ope.results.model_diagnostics import BacktestStage


class TabularModel(CountedMDP):
    """The model of a counted MDP (the regression estimator of Jiang and Li 2016)."""

    def _solve_policy(self, policy: Policy, objective: Objective) -> PolicySolution:
        policy = wrap_policy(policy)
        policy.reject_required_inputs("history")
        probs = self.compute_action_probs(policy.compute_logged_distribution(self.data, self.rows))
        return PolicySolution(self, probs, objective)

    def compute_value(self, policy: Policy, objective: Objective) -> float:
        """Return the estimate alone, which is much faster than :meth:`predict_values`."""
        return float(self.start @ self._solve_policy(policy, objective).values[0] / self.start.sum())

    def predict_values(self, policies: Sequence[Policy], objective: Objective, seed: int) -> list[Prediction]:
        solutions = (self._solve_policy(policy, objective) for policy in policies)
        return [
            solution.build_prediction(self._get_backtest(objective), np.random.default_rng([seed, 1]))
            for solution in solutions
        ]

    def fit_q_function(self, policy: Policy, objective: Objective, rng: np.random.Generator) -> QFunction:
        return self._solve_policy(policy, objective).compute_q_hat

    def _get_backtest(self, objective: Objective) -> tuple[BacktestStage, ...]:
        backtests = vars(self).setdefault("_backtests", {})
        if objective not in backtests:
            stages = assign_stages(self.data)
            episodes = list_stage_episodes(self.data, stages, np.arange(len(stages)), objective)
            backtests[objective] = tuple(self._backtest_stage(objective, segments) for segments in episodes.values())
        return backtests[objective]

    def _backtest_stage(self, objective: Objective, segments: np.ndarray) -> BacktestStage:
        """The clone takes the stage's action frequencies, and the pooled ones in a state that the stage lacks."""
        data = self.data
        steps = concatenate_ranges(data.first_steps[segments], data.lengths[segments])
        counts = np.bincount(self.pairs[steps], minlength=len(self.counts)).reshape(self.logged_policy.shape)
        totals = counts.sum(axis=1, keepdims=True)
        solution = PolicySolution(self, np.where(totals, counts / np.maximum(totals, 1), self.logged_policy), objective)
        episodes, residuals, _ = solution.compute_episode_residuals(segments)
        value = solution.values[0, self.states[data.first_steps[segments]]].mean()
        return compare_stage(episodes, objective, value, 0.0, residuals)
