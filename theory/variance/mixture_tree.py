"""The tree bound when the behavior policy changes between episodes. It needs a sum over all histories."""

from collections.abc import Sequence

import numpy as np

from sb3_ope.common.errors import InputError
from sb3_ope.common.ragged import concatenate_ranges
from sb3_ope.theory.mdp.policy_tables import BehaviorMixture
from sb3_ope.theory.mdp.tabular_mdp import TabularMDP
from sb3_ope.theory.variance.recursions import StepMoments, get_bilinear_terms

MAX_HISTORY_CELLS = 5_000_000  # histories x behavior policies, over all steps: about a second of CPU time


class MixtureTreeBound:
    """sum_t gamma^2t sum_h P_e(h)^2 / mean_j P_{b_j}(h) * Var(r + gamma V_{t+1}(s') | s_t, a_t).

    The inner sum is over the histories h = (s_0, a_0, ..., s_t, a_t). Fisher information adds over episodes, so the
    denominator is the mean probability of a history, which no Markov policy has.
    """

    def __init__(self, mdp: TabularMDP, behavior: BehaviorMixture, targets: Sequence[np.ndarray]) -> None:
        self._mdp, self._terms = mdp, get_bilinear_terms(targets)
        self._targets, self._behaviors = (list(map(mdp.broadcast_steps, x)) for x in (targets, behavior.tables))
        self._states = np.flatnonzero(mdp.start)
        # For each bilinear term, gamma^2t P_i(h) P_j(h) / mean P_b(h).
        self._masses = np.tile(mdp.start[self._states], (len(self._terms), 1))
        self._posterior = np.tile(behavior.shares, (len(self._states), 1))  # of the behavior policy's index, given h
        self._cell_count = 0
        self.total = 0.0
        self.violation: str | None = None

    def add_step(self, step: StepMoments) -> None:
        if self.violation or not len(self._states):
            return
        kernel = self._mdp.kernel
        self._count_histories(len(self._states) * self._mdp.n_actions)
        probs = [target[step.t][self._states] for target in self._targets]
        masses = np.stack([probs[i] * probs[j] for _, i, j in self._terms]) * self._masses[:, :, None]
        history, action = np.nonzero(masses.any(axis=0))
        state = self._states[history]
        joint = self._posterior[history] * np.stack([table[step.t][state, action] for table in self._behaviors], axis=1)
        marginal = joint.sum(axis=1)
        if not marginal.all():
            index = marginal.argmin()
            self.violation = (
                f"The target can take action {action[index]} in state {state[index]} at step {step.t}, after a history "
                "in which no behavior policy takes it"
            )
            return
        masses = masses[:, history, action] / marginal
        for (coefficient, *_), mass, covariance in zip(self._terms, masses, step.covariances, strict=True):
            covariance = (covariance + kernel.mean_reward_var)[state, action]
            self.total += coefficient * kernel.arithmetic.sum_products(mass, covariance)
        if step.t + 1 == self._mdp.step_count:
            return

        pairs = action * self._mdp.n_states + state
        counts = kernel.outcome_counts[pairs]
        self._count_histories(int(counts.sum()))
        rows, parents = concatenate_ranges(kernel.row_starts[pairs], counts), np.arange(len(pairs)).repeat(counts)
        continues = ~kernel.outcomes.terminated[rows]
        rows, parents = rows[continues], parents[continues]
        self._states = kernel.outcomes.next_state[rows]
        self._masses = masses[:, parents] * kernel.outcomes.probability[rows] * self._mdp.gamma**2
        self._posterior = (joint / marginal[:, None])[parents]

    def _count_histories(self, history_count: int) -> None:
        self._cell_count += history_count * len(self._behaviors)
        if self._cell_count > MAX_HISTORY_CELLS or self._mdp.is_infinite:
            raise InputError(
                "Under a ChangingBehavior the tree bound sums over every history, and histories times policies "
                f"exceed the limit of {MAX_HISTORY_CELLS:,}. Use structure='dag' or 'stationary', or "
                "dr_variance(...).intrinsic, which is a floor for DR though not a bound on every estimator."
            )
