"""Distributions over actions, one for each of N observations, behind one interface for all action spaces."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike
from scipy.special import log_ndtr, ndtr

from sb3_ope.common.errors import InputError
from sb3_ope.common.spaces import encode_one_hot, get_category_counts

# float32 tanh is exactly 1 beyond this, so a squashed policy does put that tail on the bound.
_TANH_SATURATION = 9.011
_EXPECTATION_SAMPLE_COUNT = 8  # heuristic: removes 7/8 of one sample's variance, at 8 times its cost
_SUM_TOLERANCE = 1e-4  # heuristic: accepts float32 and five decimals, and rejects unnormalized scores

ActionFunction = Callable[[np.ndarray], np.ndarray]


def check_probability_rows(probs: ArrayLike, label: str) -> np.ndarray:
    """``probs`` as float64 rows that sum to 1. Only rounding errors are corrected."""
    probs = np.asarray(probs, dtype=np.float64)
    if probs.ndim != 2 or probs.size == 0:
        raise InputError(f"{label} have shape {probs.shape}. Give one row for each state, one column for each action.")
    totals = probs.sum(axis=1)
    if not (probs.min() >= 0 and np.abs(totals - 1).max() <= _SUM_TOLERANCE):
        row = np.argmin((probs >= 0).all(axis=1) & (np.abs(totals - 1) <= _SUM_TOLERANCE))
        raise InputError(f"{label} are {probs[row]} in row {row}. Make each row non-negative, with a sum of 1.")
    return probs / totals[:, None]


class ActionDistribution(ABC):
    """Actions are those that the env receives, in its units: [N] for a Discrete space, else [N, D]."""

    @property
    def row_count(self) -> int:
        """N, the number of observations."""
        return len(self.sample(np.random.default_rng(0)))

    @abstractmethod
    def sample(self, rng: np.random.Generator) -> np.ndarray:
        """One action for each observation."""

    @abstractmethod
    def log_prob(self, actions: np.ndarray, latents: np.ndarray | None = None) -> np.ndarray:
        """[N], in the convention of :class:`~sb3_ope.data.behavior.Behavior`, which also describes ``latents``."""

    @property
    def has_density(self) -> bool:
        """False if there is a point mass on a single continuous action, which no logged action can match."""
        return True

    def compute_mass_on_bounds(self) -> np.ndarray | float:
        """[N], the probability that an action is clipped onto a bound of its Box."""
        return 0.0

    def compute_mass_outside(self, is_supported: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """[N], the probability of a discrete choice that is not marked in ``is_supported``.

        That has ``counts[d]`` columns for dimension d, side by side. Choices beyond them are unsupported.
        """
        raise InputError(
            "The policy has continuous actions, but the dataset's are discrete. Use both from the same env."
        )

    def compute_expectation(self, function: ActionFunction, rng: np.random.Generator) -> np.ndarray:
        """[N], E[function(action)], or an unbiased estimate of it, which keeps DR unbiased."""
        return np.mean([function(self.sample(rng)) for _ in range(_EXPECTATION_SAMPLE_COUNT)], axis=0)


class Categorical(ActionDistribution):
    """Discrete actions with probabilities ``probs``, [N, A]."""

    def __init__(self, probs: ArrayLike) -> None:
        self.probs = check_probability_rows(probs, "The policy's probabilities")

    @classmethod
    def from_greedy_actions(cls, actions: np.ndarray, action_count: int, epsilon: float) -> Self:
        """These actions or, with probability ``epsilon``, uniform ones. Skips validation, for speed."""
        distribution = cls.__new__(cls)
        distribution.probs = np.full((len(actions), action_count), epsilon / action_count)
        distribution.probs[np.arange(len(actions)), actions] += 1 - epsilon
        return distribution

    @property
    def row_count(self) -> int:
        return len(self.probs)

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        cumulative = self.probs.cumsum(axis=1)
        return (cumulative <= rng.random((len(cumulative), 1)) * cumulative[:, -1:]).sum(axis=1)

    def log_prob(self, actions: np.ndarray, latents: np.ndarray | None = None) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log(self.probs[np.arange(len(actions)), actions])

    def compute_mass_outside(self, is_supported: np.ndarray, counts: np.ndarray) -> np.ndarray:
        is_unsupported = np.ones(self.probs.shape, dtype=bool)
        is_unsupported[:, : is_supported.shape[1]] = ~is_supported
        return (self.probs * is_unsupported).sum(axis=1)

    def compute_expectation(self, function: ActionFunction, rng: np.random.Generator) -> np.ndarray:
        if (self.probs.max(axis=1) == 1).all():
            return function(self.probs.argmax(axis=1))
        terms = (probs * function(np.full(self.row_count, action)) for action, probs in enumerate(self.probs.T))
        return sum(terms, np.zeros(self.row_count))


class MultiCategorical(ActionDistribution):
    """MultiDiscrete or MultiBinary actions: independent choices, with probabilities [N, A_d] for each dimension d."""

    def __init__(self, probs: Iterable[ArrayLike]) -> None:
        self.parts = [Categorical(part) for part in probs]
        if len(row_counts := {part.row_count for part in self.parts}) != 1:
            raise InputError(
                f"The dimensions of a MultiCategorical have {sorted(row_counts)} rows. "
                "Give each dimension one row for each observation."
            )

    @property
    def row_count(self) -> int:
        return self.parts[0].row_count

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        return np.column_stack([part.sample(rng) for part in self.parts])

    def log_prob(self, actions: np.ndarray, latents: np.ndarray | None = None) -> np.ndarray:
        columns = actions.reshape(len(actions), -1).T
        return np.sum([part.log_prob(column) for part, column in zip(self.parts, columns, strict=True)], axis=0)

    def compute_mass_outside(self, is_supported: np.ndarray, counts: np.ndarray) -> np.ndarray:
        pairs = zip(self.parts, split_by_dimension(is_supported, counts), strict=True)
        return 1 - np.prod([1 - part.compute_mass_outside(columns, counts) for part, columns in pairs], axis=0)

    def compute_expectation(self, function: ActionFunction, rng: np.random.Generator) -> np.ndarray:
        is_deterministic = all((part.probs.max(axis=1) == 1).all() for part in self.parts)
        return function(self.sample(rng)) if is_deterministic else super().compute_expectation(function, rng)


def split_by_dimension(columns: np.ndarray, counts: np.ndarray) -> list[np.ndarray]:
    return np.split(columns, np.cumsum(counts)[:-1], axis=1)


def build_discrete_distribution(weights: np.ndarray, space: spaces.Space) -> Categorical | MultiCategorical:
    """From the unnormalized probabilities of each dimension's choices, side by side, in any discrete space."""
    parts = [part / part.sum(axis=1, keepdims=True) for part in split_by_dimension(weights, get_category_counts(space))]
    return Categorical(parts[0]) if isinstance(space, spaces.Discrete) else MultiCategorical(parts)


def get_marginals(distribution: ActionDistribution) -> list[np.ndarray]:
    """[N, A_d] for each dimension of a discrete action. Continuous actions have none."""
    if isinstance(distribution, Mixture):
        pairs = zip(get_marginals(distribution.first), get_marginals(distribution.second), strict=True)
        return [(1 - distribution.weight) * first + distribution.weight * second for first, second in pairs]
    if isinstance(distribution, MultiCategorical):
        return [part.probs for part in distribution.parts]
    return [distribution.probs] if isinstance(distribution, Categorical) else []


class Gaussian(ActionDistribution):
    """Independent normal draws, [N, D], then clipped to [low, high] or, if ``squashed``, mapped there by tanh."""

    def __init__(
        self,
        mean: ArrayLike,
        std: ArrayLike,
        low: ArrayLike = -np.inf,
        high: ArrayLike = np.inf,
        squashed: bool = False,
    ) -> None:
        self.mean = _validate_rows(mean, "A Gaussian's mean")
        std = np.asarray(std, dtype=np.float64)
        try:
            self.std = np.broadcast_to(_to_rows(std) if std.shape == np.shape(mean) else std, self.mean.shape)
        except ValueError as error:
            raise InputError(
                f"A Gaussian's std has shape {std.shape}, and its mean {self.mean.shape}. "
                "Pass one std for each row of the mean, for each dimension, or for all."
            ) from error
        self.low, self.high = np.ravel(low).astype(np.float64), np.ravel(high).astype(np.float64)
        self.squashed = squashed
        if not (self.std > 0).all():
            raise InputError("A Gaussian policy needs std > 0. Return Deterministic(actions) if it has no noise.")

    @property
    def row_count(self) -> int:
        return len(self.mean)

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        return self.to_actions(self.mean + self.std * rng.standard_normal(self.mean.shape))

    def to_actions(self, draws: np.ndarray) -> np.ndarray:
        """The executed actions for these normal draws."""
        if self.squashed:
            return self.low + (self.high - self.low) * (np.tanh(draws) + 1) / 2
        return np.clip(draws, self.low, self.high)

    def to_latents(self, actions: np.ndarray) -> np.ndarray:
        """The draws behind squashed actions. NaN on a bound, where the draw is lost and the tail's mass counts."""
        scaled = 2 * (actions.reshape(len(actions), -1) - self.low) / (self.high - self.low) - 1
        return np.arctanh(np.where(np.abs(scaled) < 1, scaled, np.nan))

    def log_prob(self, actions: np.ndarray, latents: np.ndarray | None = None) -> np.ndarray:
        """The sum over dimensions of the log density inside the bounds, and of the log tail mass on a bound.

        With u the normal draw, a squashed density is N(u; mean, std) / ((high - low) / 2 * (1 - tanh(u)^2)).
        An action beyond the bounds of an unsquashed policy is taken as its draw before clipping.
        """
        actions = _to_rows(actions)
        latents = np.full(actions.shape, np.nan) if latents is None else latents.astype(np.float64)
        is_unknown = np.isnan(latents)
        draws, log_jacobian, low, high = actions, np.zeros(1), self.low, self.high
        if self.squashed:
            half_range = (self.high - self.low) / 2
            max_tanh = np.tanh(_TANH_SATURATION)
            draws = np.where(
                is_unknown, np.arctanh(np.clip((actions - self.low) / half_range - 1, -max_tanh, max_tanh)), latents
            )
            log_jacobian = np.log(half_range) + 2 * (np.log(2) - np.logaddexp(draws, -draws))
            low, high = np.array(-_TANH_SATURATION), np.array(_TANH_SATURATION)
        terms = -0.5 * ((draws - self.mean) / self.std) ** 2 - np.log(self.std * np.sqrt(2 * np.pi)) - log_jacobian
        if self.squashed:
            terms[(actions < self.low) | (actions > self.high)] = -np.inf
        for bound, distance in ((self.low, low - self.mean), (self.high, self.mean - high)):
            is_clipped = is_unknown & (actions.astype(np.float32) == bound.astype(np.float32))
            terms[is_clipped] = log_ndtr((distance / self.std)[is_clipped])
        return terms.sum(axis=1)

    def compute_mass_on_bounds(self) -> np.ndarray | float:
        if self.squashed:
            return 0.0
        return 1 - (ndtr((self.high - self.mean) / self.std) - ndtr((self.low - self.mean) / self.std)).prod(axis=1)


class Deterministic(ActionDistribution):
    """One continuous action for each observation, [N, D]. For discrete actions use a one-hot Categorical."""

    def __init__(self, actions: ArrayLike) -> None:
        self.actions = _validate_rows(actions, "A Deterministic's actions")

    @property
    def row_count(self) -> int:
        return len(self.actions)

    @property
    def has_density(self) -> bool:
        return False

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        return self.actions

    def log_prob(self, actions: np.ndarray, latents: np.ndarray | None = None) -> np.ndarray:
        raise InputError(
            "A deterministic policy with continuous actions has no density, so it has no importance weights. "
            "Use estimator='model', or take the policy's stochastic form with deterministic=False."
        )

    def compute_expectation(self, function: ActionFunction, rng: np.random.Generator) -> np.ndarray:
        return function(self.actions)


@dataclass(frozen=True, eq=False)
class Mixture(ActionDistribution):
    """``second`` with probability ``weight``, otherwise ``first``. Neither is a ``Categorical``."""

    first: ActionDistribution
    second: ActionDistribution
    weight: float

    @property
    def has_density(self) -> bool:
        return self.first.has_density and self.second.has_density

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        first, second = self.first.sample(rng), self.second.sample(rng)
        return np.where(rng.random((len(first), 1)) < self.weight, second, first)

    def log_prob(self, actions: np.ndarray, latents: np.ndarray | None = None) -> np.ndarray:
        return np.logaddexp(
            np.log1p(-self.weight) + self.first.log_prob(actions, latents),
            np.log(self.weight) + self.second.log_prob(actions, latents),
        )

    def compute_mass_on_bounds(self) -> np.ndarray | float:
        return (
            1 - self.weight
        ) * self.first.compute_mass_on_bounds() + self.weight * self.second.compute_mass_on_bounds()

    def compute_mass_outside(self, is_supported: np.ndarray, counts: np.ndarray) -> np.ndarray:
        first, second = (part.compute_mass_outside(is_supported, counts) for part in (self.first, self.second))
        return (1 - self.weight) * first + self.weight * second

    def compute_expectation(self, function: ActionFunction, rng: np.random.Generator) -> np.ndarray:
        first, second = self.first.compute_expectation(function, rng), self.second.compute_expectation(function, rng)
        return (1 - self.weight) * first + self.weight * second


def build_deterministic_distribution(actions: np.ndarray, space: spaces.Space) -> ActionDistribution:
    """The distribution that always takes ``actions``. Continuous ones are clipped to the bounds, as SB3 does."""
    actions = actions.reshape(len(actions), -1)
    if isinstance(space, spaces.Box):
        return Deterministic(actions.clip(space.low.ravel(), space.high.ravel()))
    if isinstance(space, spaces.Discrete):
        return Categorical.from_greedy_actions(actions[:, 0].astype(np.int64), int(space.n), 0.0)
    levels = [np.arange(count) for count in get_category_counts(space)]
    return build_discrete_distribution(encode_one_hot(actions, levels), space)


def concatenate_distributions(parts: list[Any], rows: np.ndarray | None = None) -> ActionDistribution:
    """Join distributions that one policy returned, and select ``rows`` of the result."""
    first = parts[0]
    if len(parts) == 1 and rows is None:
        return first

    def concatenate(arrays: Iterable[np.ndarray]) -> np.ndarray:
        return np.concatenate(list(arrays))[slice(None) if rows is None else rows]

    match first:
        case Categorical():
            return Categorical(concatenate(part.probs for part in parts))
        case MultiCategorical():
            return MultiCategorical(map(concatenate, zip(*map(get_marginals, parts), strict=True)))
        case Gaussian():
            mean, std = concatenate(part.mean for part in parts), concatenate(part.std for part in parts)
            return Gaussian(mean, std, first.low, first.high, first.squashed)
        case Deterministic():
            return Deterministic(concatenate(part.actions for part in parts))
    return Mixture(
        concatenate_distributions([part.first for part in parts], rows),
        concatenate_distributions([part.second for part in parts], rows),
        first.weight,
    )


def _to_rows(values: ArrayLike) -> np.ndarray:
    values = np.atleast_1d(np.asarray(values, dtype=np.float64))
    return values.reshape(len(values), -1)


def _validate_rows(values: ArrayLike, label: str) -> np.ndarray:
    rows = _to_rows(values)
    if np.isnan(rows).any():
        raise InputError(f"{label}: row {np.isnan(rows).any(axis=1).argmax()} is NaN. Return a number for each row.")
    return rows
