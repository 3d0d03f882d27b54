"""Importance-weighted scores, with outcomes G scaled to [0, 1].

With w a policy's weight, E[w G] <= value and E[w (1 - G)] <= 1 - value, with or without support.
Their sum over two policies bounds a difference: E[w G + w' (1 - G)] <= 1 + value - value'.
"""

from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

import numpy as np

from sb3_ope.estimators.bounds.betting import BUDGETS, BettingMartingale
from sb3_ope.estimators.bounds.control_variates import compute_capped_controls
from sb3_ope.safety.finite_sample.sample import EpisodeSample
from sb3_ope.safety.finite_sample.statistics import OneSampleStatistic

_CHUNK_EPISODES = 2048  # enough to vectorize the loop over steps, without copying a large dataset


@dataclass(frozen=True, eq=False)
class ControlVariate:
    """One policy's terms of the control variate.

    :param previous_weights: [N], w_{t-1}.
    :param ratios: [N, A], rho_t(a).
    :param predictions: [N, A], F_t(a), the expected G after each action; NaN if there is no Q-hat yet.
    """

    previous_weights: np.ndarray
    ratios: np.ndarray
    predictions: np.ndarray

    def compute_gains(self, steps: slice) -> np.ndarray:
        """[steps, A], w_{t-1} rho_t(a) F_t(a); 0 where there is no prediction."""
        gains = self.previous_weights[steps, None] * self.ratios[steps]
        gains *= self.predictions[steps]
        return np.fmax(gains, 0, out=gains)


@dataclass(frozen=True, eq=False)
class WeightedReturns:
    """One policy's term of the scores.

    :param weights: [n], w; 0 for an incomplete episode.
    :param outcomes: [n], G.
    """

    weights: np.ndarray
    outcomes: np.ndarray
    control: ControlVariate | None = None

    def build_complement(self) -> Self:
        """The term for 1 - G."""
        control = self.control and replace(self.control, predictions=1 - self.control.predictions)
        return replace(self, outcomes=1 - self.outcomes, control=control)


@dataclass(frozen=True, eq=False)
class WeightedStatistic(OneSampleStatistic):
    """The sum of one or two policies' terms on the same episodes."""

    sample: EpisodeSample
    terms: tuple[WeightedReturns, ...]

    @property
    def maximum(self) -> int:
        return len(self.terms)

    @property
    def scores(self) -> np.ndarray:
        return np.sum([term.weights * term.outcomes for term in self.terms], axis=0)

    def build_complement(self) -> Self:
        return replace(self, terms=tuple(term.build_complement() for term in self.terms))

    def build_betting_martingale(self) -> BettingMartingale:
        controls = [term.control for term in self.terms if term.control]
        capped_controls = self._compute_capped_controls(controls) if controls else None
        martingale = BettingMartingale.from_scores(self.scores, capped_controls, self.sample.exponents)
        return martingale.merge_clusters(self.sample.cluster_ids)

    def _compute_capped_controls(self, controls: list[ControlVariate]) -> np.ndarray:
        """[budgets, n], the control variate of all terms together."""
        data, chunks = self.sample.data, []
        for first in range(0, len(data.lengths), _CHUNK_EPISODES):
            lengths, start = data.lengths[first : first + _CHUNK_EPISODES], data.first_steps[first]
            steps = slice(start, start + lengths.sum())
            gains = reduce(np.add, (control.compute_gains(steps) for control in controls))
            probs = self.sample.get_behavior_probs(steps)
            chunks.append(compute_capped_controls(gains, probs, data.actions[steps], lengths, BUDGETS))
        return np.hstack(chunks)
