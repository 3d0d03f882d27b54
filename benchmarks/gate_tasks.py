"""Small problems with exactly known values, for the gate's benchmarks and tests."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_ope import Dataset, TabularPolicy, theory
from sb3_ope.common.segments import Ending, make_segments
from sb3_ope.data.behavior import Behavior
from sb3_ope.data.training_point import TrainingPoint

RUN_ID = 1


@dataclass(frozen=True)
class Trial:
    """A policy, its true value, and the datasets on which it is checked in turn. Returns lie in [0, 1]."""

    policy: TabularPolicy
    value: float
    datasets: list[Dataset]
    options: dict[str, Any] = field(default_factory=dict)


Scenario = Callable[[np.random.Generator], Iterator[Trial]]


def make_random_mdp(steps: int, actions: int, *, final_reward_only: bool = False) -> theory.TabularMDP:
    """Six states a step, of which three pay on arrival. With one step it is a contextual bandit."""
    transitions = np.random.default_rng(0).dirichlet(np.full(6, 0.5), (6, actions))
    is_rewarding = np.arange(6) >= 3
    if not final_reward_only:
        return theory.TabularMDP(
            transitions, np.broadcast_to(is_rewarding / steps, transitions.shape), np.full(6, 1 / 6), steps
        )
    layers = np.eye(steps + 1, k=1)
    layers[-1, -1] = 1
    transition = np.einsum("tu,sax->tsaux", layers, transitions).reshape(6 * (steps + 1), actions, -1)
    reward = np.broadcast_to(np.r_[np.zeros(6 * steps), is_rewarding], transition.shape)
    return theory.TabularMDP(transition, reward, np.r_[np.full(6, 1 / 6), np.zeros(6 * steps)], steps)


def make_bandit(probabilities: Any) -> theory.TabularMDP:
    """Action a pays 1 with this probability, and otherwise 0."""
    outcomes = np.column_stack([np.zeros(len(probabilities)), np.subtract(1, probabilities), probabilities])
    transition = np.broadcast_to(outcomes, (3, *outcomes.shape))
    return theory.TabularMDP(transition, np.broadcast_to([0.0, 0, 1], transition.shape), [1, 0, 0], 1, terminal=[1, 2])


def repeat_for_each_state(mdp: theory.TabularMDP, probs: Any) -> np.ndarray:
    return np.tile(probs, (mdp.n_states, 1))


def simulate_training_run(
    rng: np.random.Generator,
    probabilities: np.ndarray,
    vector_steps: int,
    *,
    envs: int = 1,
    steps: int = 1,
    epsilon: float = 0.3,
) -> Dataset:
    """An epsilon-greedy learner whose envs share one coin, as DQN's do. It learns after every step.

    Each of an episode's steps pays 1 / steps with its action's probability. The run may stop mid-episode.
    """
    arms = len(probabilities)
    successes, pulls = np.ones(arms), np.full(arms, 2.0)
    actions, draws = rng.integers(arms, size=(vector_steps, envs)), rng.random((vector_steps, envs))
    probs, exploring = np.full((vector_steps, arms), epsilon / arms), rng.random(vector_steps) < epsilon
    for clock in range(vector_steps):
        greedy = (successes / pulls).argmax()
        probs[clock, greedy] += 1 - epsilon
        if not exploring[clock]:
            actions[clock] = greedy
        successes += np.bincount(actions[clock], draws[clock] < probabilities[actions[clock]], arms)
        pulls += np.bincount(actions[clock], minlength=arms)

    clocks = np.tile(np.arange(0, vector_steps, steps), envs)
    lengths = np.minimum(steps, vector_steps - clocks)
    segments = make_segments(
        lengths,
        np.where(lengths == steps, Ending.TRUNCATED, Ending.OPEN),
        run=RUN_ID,
        env=np.repeat(np.arange(envs), len(clocks) // envs),
        clock=clocks,
        began_at=clocks * envs,
        learning=True,
        shared_coin=envs > 1,
    )
    taken, probs = actions.T.ravel(), np.tile(probs, (envs, 1))
    return Dataset(
        np.zeros(len(taken) + len(segments), int),
        taken,
        (draws.T.ravel() < probabilities[taken]) / steps,
        segments,
        observation_space=spaces.Discrete(1),
        action_space=spaces.Discrete(arms),
        behavior=Behavior(np.log(probs[np.arange(len(taken)), taken]), probs=probs),
        horizon=steps,
    )


def _generate_trials(
    mdp: theory.TabularMDP, behavior: Any, target: Any, n: int, rng: np.random.Generator, **options: Any
) -> Iterator[Trial]:
    target = repeat_for_each_state(mdp, target)
    value = theory.value(mdp, target)
    while True:
        yield Trial(
            TabularPolicy(target),
            value,
            [theory.sample(mdp, repeat_for_each_state(mdp, behavior), n, seed=rng)],
            options,
        )


def generate_heavy_tails(rng: np.random.Generator) -> Iterator[Trial]:
    """Eight steps, weights up to 110, and the heaviest path is the one that pays nothing."""
    transition, reward = np.zeros((10, 2, 10)), np.zeros((10, 2))
    transition[:, 0, 9] = transition[8:, 1, 9] = reward[:8, 0] = 1
    transition[np.arange(8), 1, np.arange(1, 9)] = 1
    return _generate_trials(theory.TabularMDP(transition, reward, np.eye(10)[0], 8), [0.5, 0.5], [0.1, 0.9], 200, rng)


def generate_rare_catastrophe(rng: np.random.Generator) -> Iterator[Trial]:
    """The candidate's action loses everything once in 50, and the dataset tries it about 60 times."""
    return _generate_trials(make_bandit([1.0, 0.98]), [0.7, 0.3], [0.0, 1.0], 200, rng)


def generate_wrong_q_hat(rng: np.random.Generator) -> Iterator[Trial]:
    """Q-hat says that the candidate's favorite action always succeeds and the other never does."""
    mdp = make_random_mdp(4, 2)
    return _generate_trials(mdp, [0.7, 0.3], [0.2, 0.8], 300, rng, q_hat=repeat_for_each_state(mdp, [0.0, 1.0]))


def generate_hidden_state(rng: np.random.Generator) -> Iterator[Trial]:
    """The first action decides the final reward, and every state looks the same."""
    transition, reward = np.zeros((3, 2, 3)), np.zeros((3, 2))
    transition[0, 0, 1] = transition[0, 1, 2] = transition[1:, :, 0] = reward[1] = 1
    for trial in _generate_trials(
        theory.TabularMDP(transition, reward, [1, 0, 0], 2), [0.88, 0.12], [0.12, 0.88], 300, rng
    ):
        yield replace(trial, datasets=[replace(data, observations=0 * data.observations) for data in trial.datasets])


def generate_adaptive_behavior(rng: np.random.Generator) -> Iterator[Trial]:
    """The behavior policy nearly stops taking an action whose first rewards were low."""
    while True:
        yield Trial(
            TabularPolicy([[0.0, 1.0]]), 0.9, [simulate_training_run(rng, np.array([0.9, 0.9]), 200, epsilon=0.1)]
        )


def generate_parallel_dqn(rng: np.random.Generator) -> Iterator[Trial]:
    """Eight envs share the exploration coin, and the run stops in the middle of their episodes."""
    while True:
        data = simulate_training_run(rng, np.array([0.95, 0.05]), 121, envs=8, steps=2)
        yield Trial(TabularPolicy([[1.0, 0.0]]), 0.95, [data])


def generate_dqn_without_distributions(rng: np.random.Generator) -> Iterator[Trial]:
    """The same with only the taken action's probability, so that no control variate cancels the coin."""
    for trial in generate_parallel_dqn(rng):
        yield replace(
            trial, datasets=[replace(data, behavior=replace(data.behavior, probs=None)) for data in trial.datasets]
        )


def generate_trained_candidate(rng: np.random.Generator) -> Iterator[Trial]:
    """The candidate is the empirically best of ten equal actions, three quarters of the way through the run."""
    while True:
        data = simulate_training_run(rng, np.full(10, 0.5), 240, epsilon=0.8)
        policy = _select_best_action(data, 180)
        policy.training_points = (TrainingPoint(RUN_ID, 180, False),)
        yield Trial(policy, 0.5, [data])


def generate_best_of_20(rng: np.random.Generator) -> Iterator[Trial]:
    """Twenty equal actions. The one that looks best in the dataset is checked on that dataset."""
    for trial in _generate_trials(
        make_bandit(np.full(20, 0.5)), np.full(20, 0.05), np.eye(20)[0], 1000, rng, n_candidates=20
    ):
        yield replace(trial, policy=_select_best_action(trial.datasets[0], 1000))


def generate_repeated_checks(rng: np.random.Generator) -> Iterator[Trial]:
    """Checked each time the dataset doubles, from 10 episodes to 1,280. Any pass counts."""
    for trial in _generate_trials(make_bandit([0.3, 0.6]), [0.5, 0.5], [0.2, 0.8], 1280, rng):
        yield replace(trial, datasets=[trial.datasets[0].take(np.arange(10 * 2**look)) for look in range(8)])


def _select_best_action(data: Dataset, steps: int) -> TabularPolicy:
    arms, actions = data.action_space.n, data.actions[:steps]
    means = np.bincount(actions, data.rewards[:steps], arms) / np.maximum(np.bincount(actions, minlength=arms), 1)
    return TabularPolicy(np.tile(np.eye(arms)[means.argmax()], (data.observation_space.n, 1)))


SCENARIOS: dict[str, Scenario] = {
    "heavy-tailed weights": generate_heavy_tails,
    "rare catastrophe": generate_rare_catastrophe,
    "wrong Q-hat": generate_wrong_q_hat,
    "hidden state": generate_hidden_state,
    "adaptive behavior policy": generate_adaptive_behavior,
    "DQN, 8 envs": generate_parallel_dqn,
    "DQN, 8 envs, taken action's probability only": generate_dqn_without_distributions,
    "trained on the recorded run": generate_trained_candidate,
    "best of 20": generate_best_of_20,
    "8 repeated checks": generate_repeated_checks,
}
