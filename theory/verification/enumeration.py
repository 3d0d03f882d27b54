"""Small symbolic MDPs, and expectations by enumeration of their trajectories. Nothing here uses the recursions."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from itertools import count, product
from math import prod
from typing import Any, NamedTuple

import numpy as np
from sympy import Rational

from sb3_ope.theory.verification.polynomials import PolynomialArithmetic

TERMINAL = -1


class Branch(NamedTuple):
    """One of the two outcomes of a state-action pair. The reward is ``reward`` +- ``noise``, with equal probability."""

    next_state: int
    probability: Any
    reward: Any
    noise: Any


class Transition(NamedTuple):
    state: int
    action: int
    branch: int
    noise_sign: int  # 0 if the reward has no noise


Trajectory = tuple[Transition, ...]


@dataclass(frozen=True, eq=False)
class SymbolicMDP:
    """Two states and two actions. A target is ``behavior * ratios``, which keeps every estimate a polynomial.

    ``ratios`` and ``q_hats`` have an entry for the target and, for a difference, a second one for the baseline.
    """

    description: str
    arithmetic: PolynomialArithmetic
    horizon: int
    gamma: Any
    start: np.ndarray
    branches: dict[tuple[int, int], tuple[Branch, Branch]]
    behavior: np.ndarray  # [1 or H, S, A]
    ratios: list[np.ndarray]  # [1 or H, S, A] each
    q_hats: list[np.ndarray]  # [H, S, A] each

    @property
    def targets(self) -> list[np.ndarray]:
        return [self.behavior * ratios for ratios in self.ratios]


def build_fully_symbolic_mdp() -> SymbolicMDP:
    """State 1 has one action and can terminate. The symbols b and u span every pair of policies in state 0."""
    names = [*_create_names("p", 4), *_create_names("r", 8), *_create_names("n", 8), *_create_names("q", 8)]
    arithmetic = PolynomialArithmetic(["gamma", "start", "b", "u", *names])
    x = arithmetic.symbols
    return _build_mdp(
        "2 steps; every probability, reward and Q-hat a symbol",
        arithmetic,
        2,
        start=x["start"],
        probabilities=[x[name] for name in _create_names("p", 4)],
        noises=[x[name] for name in _create_names("n", 8)],
        policies=[(x["b"], x["u"]), (1, 0)],
    )


def build_three_step_mdp() -> SymbolicMDP:
    """Both states have two actions, and the policies depend on the step. To stay small, probabilities are fractions."""
    arithmetic = PolynomialArithmetic(["gamma", "n", *_create_names("r", 8), *_create_names("q", 12)])
    description = "3 steps; policies that change by step; rewards, discount and Q-hat symbols"
    return _build_rational_mdp(description, arithmetic, 3)


def build_difference_mdp() -> SymbolicMDP:
    """A target and a baseline, which the symbol v moves away from the behavior policy."""
    arithmetic = PolynomialArithmetic(["gamma", "n", "v", *_create_names("r", 8), *_create_names("q", 16)])
    description = "2 steps, with a baseline; rewards, discount, baseline and both Q-hats symbols"
    mdp, x = _build_rational_mdp(description, arithmetic, 2), arithmetic.symbols
    ratios = _build_ratios(arithmetic, [(b, x["v"] * (i + 1)) for i, b in enumerate(mdp.behavior[..., 0].flat)])
    q_hat = arithmetic.to_array((x[name] for name in _create_names("q", 16)[8:]), 2, 2, 2)
    return replace(mdp, ratios=[*mdp.ratios, ratios], q_hats=[*mdp.q_hats, q_hat])


def _create_names(letter: str, name_count: int) -> list[str]:
    return [f"{letter}{i}" for i in range(name_count)]


def _build_rational_mdp(description: str, arithmetic: PolynomialArithmetic, horizon: int) -> SymbolicMDP:
    return _build_mdp(
        description,
        arithmetic,
        horizon,
        start=Rational(2, 7),
        probabilities=[Rational(i + 1, i + 4) for i in range(4)],
        noises=[arithmetic.symbols["n"], *[0] * 7],
        policies=[(Rational(i + 2, 11), Rational((-1) ** i, i + 2)) for i in range(2 * horizon)],
    )


def _build_ratios(arithmetic: PolynomialArithmetic, policies: list) -> np.ndarray:
    """For each (b, u), the ratios whose mean under the behavior policy (b, 1 - b) is 1."""
    return arithmetic.to_array((rho for b, u in policies for rho in (1 + (1 - b) * u, 1 - b * u)), -1, 2, 2)


def _build_mdp(
    description: str,
    arithmetic: PolynomialArithmetic,
    horizon: int,
    *,
    start: Any,
    probabilities: list,
    noises: list,
    policies: list,
) -> SymbolicMDP:
    x, indices = arithmetic.symbols, count()

    def create_branch(next_state: int, probability: Any) -> Branch:
        i = next(indices)
        return Branch(next_state, arithmetic.ring(probability), x[f"r{i}"], arithmetic.ring(noises[i]))

    branches = {
        pair: (create_branch(0, probability), create_branch(TERMINAL if pair == (1, 0) else 1, 1 - probability))
        for pair, probability in zip(product((0, 1), (0, 1)), probabilities, strict=True)
    }
    behavior = arithmetic.to_array((p for b, _ in policies for p in (b, 1 - b)), -1, 2, 2)
    q_hat = arithmetic.to_array((x[name] for name in _create_names("q", 4 * horizon)), horizon, 2, 2)
    start, ratios = arithmetic.to_array([start, 1 - start]), _build_ratios(arithmetic, policies)
    return SymbolicMDP(description, arithmetic, horizon, x["gamma"], start, branches, behavior, [ratios], [q_hat])


class Enumeration:
    """Every trajectory that the behavior policy can produce. With a baseline, each quantity is a difference."""

    def __init__(self, mdp: SymbolicMDP) -> None:
        self.mdp, shape = mdp, mdp.q_hats[0].shape
        self._behavior = np.broadcast_to(mdp.behavior, shape)
        self._ratios, self._targets = ([np.broadcast_to(x, shape) for x in xs] for xs in (mdp.ratios, mdp.targets))
        self._paths = [path for state in (0, 1) for path in self._iterate_paths(0, state)]
        self._probabilities = [self._compute_probability(path, self._behavior) for path in self._paths]
        self._weighted_returns = [
            self._compute_return(path) * _subtract_rest([self._compute_probability(path, e) for e in self._targets])
            for path in self._paths
        ]
        self.value = sum(self._weighted_returns)

    def estimate_trajectory_is(self, path: Trajectory) -> Any:
        weights = [prod(rho[t, step.state, step.action] for t, step in enumerate(path)) for rho in self._ratios]
        return self._compute_return(path) * _subtract_rest(weights)

    def estimate_dr(self, path: Trajectory) -> Any:
        """X_0, where X_t = Vhat_t(s) + rho (r + gamma X_{t+1} - Qhat_t(s, a))."""
        estimates = []
        for target, ratios, q_hat in zip(self._targets, self._ratios, self.mdp.q_hats, strict=True):
            x = 0
            for t, step in reversed(list(enumerate(path))):
                q, rho = q_hat[t, step.state], ratios[t, step.state, step.action]
                x = target[t, step.state] @ q + rho * (self._get_reward(step) + self.mdp.gamma * x - q[step.action])
            estimates.append(x)
        return _subtract_rest(estimates)

    def compute_mean(self, estimate: Callable[[Trajectory], Any]) -> Any:
        return sum(p * estimate(path) for p, path in zip(self._probabilities, self._paths, strict=True))

    def compute_fisher_bound(self, get_parameter_key: Callable[[Trajectory], Hashable]) -> Any:
        """g' I^-1 g, for the value's gradient g and the Fisher information I = E_b[score score'].

        The parameters are the log-odds of every Bernoulli variable of the MDP. ``get_parameter_key`` maps a history up
        to an action to a key, and histories with the same key share their parameters. None, if I is not diagonal.
        """
        information: dict[tuple, Any] = defaultdict(int)
        gradient: dict[Hashable, Any] = defaultdict(int)
        for path, probability, weighted in zip(self._paths, self._probabilities, self._weighted_returns, strict=True):
            scores = self._compute_scores(path, get_parameter_key)
            for parameter, score in scores.items():
                gradient[parameter] += weighted * score
                for other, other_score in scores.items():
                    information[parameter, other] += probability * score * other_score
        if any(entry for (parameter, other), entry in information.items() if parameter != other):
            return None
        divide = self.mdp.arithmetic.divide_polynomials
        return sum(slope * divide(slope, information[key, key]) for key, slope in gradient.items())

    def _compute_scores(
        self, path: Trajectory, get_parameter_key: Callable[[Trajectory], Hashable]
    ) -> dict[Hashable, Any]:
        """d log P(path) / d log-odds, which for one Bernoulli variable X is X - E[X]."""
        scores: dict[Hashable, Any] = defaultdict(int)
        scores["start"] = int(path[0].state == 0) - self.mdp.start[0]
        for t, step in enumerate(path):
            key = get_parameter_key((*path[:t], step._replace(branch=0, noise_sign=0)))
            scores[key, "next"] += int(step.branch == 0) - self.mdp.branches[step[:2]][0].probability
            if step.noise_sign:
                scores[key, "reward", step.branch] += self.mdp.arithmetic.ring(Rational(step.noise_sign, 2))
        return scores

    def _iterate_paths(self, t: int, state: int) -> Iterator[Trajectory]:
        if t == self.mdp.horizon or state == TERMINAL:
            yield ()
            return
        for action, index in product((0, 1), (0, 1)):
            branch = self.mdp.branches[state, action][index]
            if self._behavior[t, state, action]:
                signs = (1, -1) if branch.noise else (0,)
                for sign, suffix in product(signs, self._iterate_paths(t + 1, branch.next_state)):
                    yield (Transition(state, action, index, sign), *suffix)

    def _get_reward(self, step: Transition) -> Any:
        branch = self.mdp.branches[step[:2]][step.branch]
        return branch.reward + step.noise_sign * branch.noise

    def _compute_return(self, path: Trajectory) -> Any:
        return sum(self.mdp.gamma**t * self._get_reward(step) for t, step in enumerate(path))

    def _compute_probability(self, path: Trajectory, policy: np.ndarray) -> Any:
        result = self.mdp.start[path[0].state]
        for t, step in enumerate(path):
            result = result * policy[t, step.state, step.action] * self.mdp.branches[step[:2]][step.branch].probability
            result = result.quo_ground(2) if step.noise_sign else result
        return result


def _subtract_rest(values: list) -> Any:
    return values[0] - sum(values[1:])
