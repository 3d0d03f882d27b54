"""Small simulated tasks for ``mrdr``, ``kernel_dr`` and ``dice``, shared with benchmarks/additional_estimators.py."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from gymnasium import spaces
from scipy import special

import sb3_ope as ope
from tests.assumptions.scenarios import build_dataset


@dataclass(frozen=True)
class FunctionPolicy:
    action_distribution: Callable


@dataclass(frozen=True)
class Task:
    """An env given by vectorized functions. The observation is ``observe(state)``."""

    reset: Callable  # (rng, count) -> states
    step: Callable  # (rng, states, actions) -> (states, rewards, terminations)
    behavior: FunctionPolicy
    target: FunctionPolicy
    horizon: int
    episode_count: int
    action_space: spaces.Space
    observe: Callable = np.asarray

    def roll_out(self, policy, rng, count):
        states, records = self.reset(rng, count), []
        for _ in range(self.horizon):
            observations = self.observe(states)
            distribution = policy.action_distribution(observations)
            actions = distribution.sample(rng)
            probs = np.exp(distribution.log_prob(actions)) if policy is self.behavior else np.ones(count)
            states, rewards, terminations = self.step(rng, states, actions)
            records.append((observations, actions, rewards, probs, np.broadcast_to(terminations, count)))
        observations, *others = (np.stack(column, axis=1) for column in zip(*records, strict=True))
        return np.concatenate([observations, self.observe(states)[:, None]], axis=1), *others

    def sample(self, rng):
        data = build_dataset(*self.roll_out(self.behavior, rng, self.episode_count))
        return replace(data, action_space=self.action_space)

    @cached_property
    def true_value(self):
        """The mean of 100 times as many real episodes as a dataset has."""
        _, _, rewards, _, terminations = self.roll_out(self.target, np.random.default_rng(99), 100 * self.episode_count)
        return (rewards * (terminations.cumsum(axis=1) == terminations)).sum(axis=1).mean()


def make_tabular_task(horizon, *, hidden=False):
    """A random MDP with 8 states. With ``hidden``, pairs of states share an observation."""
    rng = np.random.default_rng(0)
    transitions, means = rng.dirichlet(np.full(8, 0.2), (8, 2)), rng.random((8, 2)) ** 2
    target = np.where(np.eye(2)[means.argmax(axis=1)], 0.8, 0.2)

    def step(rng, states, actions):
        next_states = ope.Categorical(transitions[states, actions]).sample(rng)
        return next_states, means[states, actions] + 0.1 * rng.normal(size=len(states)), rng.random(len(states)) < 0.01

    return Task(
        lambda rng, count: rng.integers(0, 3, count),
        step,
        FunctionPolicy(lambda observations: ope.Categorical(np.full((len(observations), 2), 0.5))),
        FunctionPolicy(lambda observations: ope.Categorical(target[observations])),
        horizon,
        500,
        spaces.Discrete(2),
        lambda states: states >> hidden,
    )


def make_contextual_task():
    """Three actions whose rewards are nonlinear in 4 context variables."""
    weights = np.random.default_rng(0).normal(size=(4, 3))

    def step(rng, states, actions):
        means = np.sin(states @ weights)[np.arange(len(states)), actions] + 2 * states[:, 0]
        return states, means + 0.3 * rng.normal(size=len(states)), True

    return Task(
        lambda rng, count: rng.normal(size=(count, 4)),
        step,
        FunctionPolicy(lambda observations: ope.Categorical(special.softmax(0.5 * observations[:, 1:], axis=1))),
        FunctionPolicy(lambda observations: ope.Categorical(np.eye(3)[np.sin(observations @ weights).argmax(axis=1)])),
        1,
        2000,
        spaces.Discrete(3),
    )


def make_dose_task(response, gain=0.5):
    """One continuous action in [-1, 1]. The reward is ``response`` of its distance from half of the context."""

    def step(rng, states, actions):
        return states, response(actions[:, 0] - 0.5 * states[:, 0]) + 0.1 * rng.normal(size=len(states)), True

    return Task(
        lambda rng, count: rng.uniform(-1, 1, (count, 1)),
        step,
        FunctionPolicy(lambda observations: ope.Gaussian(0 * observations, 0.6, -1, 1)),
        FunctionPolicy(lambda observations: ope.Deterministic(np.clip(gain * observations, -1, 1))),
        1,
        2000,
        spaces.Box(-1, 1, (1,), np.float64),
    )


def make_pendulum_task(horizon, *, hidden=False):
    """A noisy inverted pendulum with a clipped torque. With ``hidden``, the velocity is not observed."""

    def step(rng, states, actions):
        angle, velocity = states.T
        velocity = 0.9 * velocity + 0.2 * (np.sin(angle) + 2 * actions[:, 0]) + 0.05 * rng.normal(size=len(states))
        rewards = np.cos(2 * angle) - 0.3 * actions[:, 0] ** 2
        return np.column_stack([angle + 0.2 * velocity, velocity]), rewards, False

    def compute_torque(observations, gain):
        return -gain * observations.sum(axis=1, keepdims=True)

    return Task(
        lambda rng, count: rng.uniform(-0.7, 0.7, (count, 2)),
        step,
        FunctionPolicy(lambda observations: ope.Gaussian(compute_torque(observations, 0.8), 0.5, -1, 1)),
        FunctionPolicy(lambda observations: ope.Deterministic(compute_torque(observations, 1.1).clip(-1, 1))),
        horizon,
        10_000 // (horizon + 5),
        spaces.Box(-1, 1, (1,), np.float64),
        lambda states: states[:, : 2 - hidden],
    )


TASKS = {
    "tabular, 5 steps": make_tabular_task(5),
    "tabular, 50 steps": make_tabular_task(50),
    "tabular, 5 steps, hidden state": make_tabular_task(5, hidden=True),
    "contextual bandit": make_contextual_task(),
    "dose, smooth": make_dose_task(lambda distance: np.cos(3 * distance)),
    "dose, kink": make_dose_task(lambda distance: -np.abs(distance)),
    "dose, narrow peak": make_dose_task(lambda distance: np.exp(-((distance / 0.1) ** 2))),
    "dose, on the bounds": make_dose_task(lambda distance: np.cos(3 * distance), gain=5),
    "pendulum, 5 steps": make_pendulum_task(5),
    "pendulum, 40 steps": make_pendulum_task(40),
    "pendulum, 10 steps, hidden velocity": make_pendulum_task(10, hidden=True),
}
