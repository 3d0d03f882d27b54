"""Simulated datasets that keep or violate each assumption. The tests and benchmarks/assumption_checks.py share them.

``progress`` runs from 0 at the first episode to 1 at the last. A ``schedule`` maps it to the size of a change.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from gymnasium import spaces
from scipy import special, stats

from sb3_ope.assumptions import ViolationKind
from sb3_ope.common.segments import Ending, make_segments
from sb3_ope.common.spaces import infer_space
from sb3_ope.data.behavior import Behavior
from sb3_ope.data.dataset import Dataset

SCHEDULES = {
    "none": lambda progress: 0 * progress,
    "gradual": lambda progress: progress,
    "abrupt": lambda progress: 1.0 * (progress > 0.6),
    "final": lambda progress: 1.0 * (progress > 0.95),
}


def build_dataset(observations, actions, rewards, probs=None, terminations=None, **segment_columns):
    """From arrays [episodes, steps, ...]; ``observations`` has one more step."""
    count, horizon = rewards.shape
    terminations = np.zeros((count, horizon), bool) if terminations is None else terminations
    lengths = np.where(terminations.any(axis=1), terminations.argmax(axis=1) + 1, horizon)
    is_logged = np.arange(horizon + 1) <= lengths[:, None]
    observations, is_step = observations[is_logged], is_logged[:, 1:]
    endings = np.where(terminations.any(axis=1), Ending.TERMINATED, Ending.TRUNCATED)
    return Dataset(
        observations,
        actions[is_step],
        rewards[is_step],
        make_segments(lengths, endings, **segment_columns),
        observation_space=infer_space(observations),
        action_space=infer_space(actions[is_step]) if actions.ndim == 3 else spaces.Discrete(max(actions.max() + 1, 2)),
        behavior=None if probs is None else Behavior(np.log(probs[is_step])),
        horizon=horizon,
    )


def copy_episodes(data, indices):
    """The chosen episodes as a new table, with no trace of their origin."""
    copy = data.take(indices)
    return replace(copy, segments=make_segments(copy.lengths, copy.segments["ending"]), segment_ids=np.empty(0, int))


def sample_actions(rng, probabilities):
    """One index for each row, and its probability."""
    indices = (rng.random((len(probabilities), 1)) > probabilities.cumsum(axis=1)[:, :-1]).sum(axis=1)
    return indices, probabilities[np.arange(len(indices)), indices]


def simulate_bandit(rng, count=2000, *, drift="none", size=0.5, learning=False, success=0.95, logged_prob=None):
    """Action 1 succeeds with probability ``success``, which falls by ``size``; action 0 with 0.6."""
    progress = np.linspace(0, 1, count)[:, None]
    prob = 0.5 + 0.45 * progress * learning
    actions = (rng.random((count, 1)) < prob).astype(int)
    rewards = 1.0 * (rng.random((count, 1)) < np.where(actions, success - size * SCHEDULES[drift](progress), 0.6))
    prob = prob if logged_prob is None else logged_prob
    return build_dataset(np.zeros((count, 2), int), actions, rewards, np.where(actions, prob, 1 - prob))


def simulate_contextual_bandit(rng, count=2000, *, dimension=4, drift="none", learning=False, greedy=False, probs=True):
    """The best of 3 actions is a rough function of the context. The behavior policy knows it or learns it."""
    progress = np.linspace(0, 1, count)
    contexts = rng.normal(size=(count, dimension))
    logits = np.sin(contexts @ rng.normal(size=(dimension, 3)) * 2 / np.sqrt(dimension))
    probabilities = special.softmax(logits * (4 * progress[:, None] if learning else 2), axis=1)
    actions, taken = sample_actions(rng, probabilities)
    if greedy:  # the policy acted greedily, but its softmax was logged
        actions, taken = logits.argmax(axis=1), probabilities.max(axis=1)
    rewards = (actions == logits.argmax(axis=1)) - 0.5 * SCHEDULES[drift](progress) + 0.1 * rng.normal(size=count)
    observations = np.stack([contexts, contexts], axis=1)
    return build_dataset(observations, actions[:, None], rewards[:, None], taken[:, None] if probs else None)


def simulate_clusters(rng, count=2000, *, is_sorted=True, drift="none"):
    """Each of 40 users has its own success rate and its own typical context."""
    users = np.sort(rng.integers(0, 40, count)) if is_sorted else rng.integers(0, 40, count)
    success = rng.uniform(0.4, 1, 40)[users] - 0.4 * SCHEDULES[drift](np.linspace(0, 1, count))
    contexts = (rng.random(count) < rng.random(40)[users]).astype(int)
    actions, rewards = rng.integers(0, 2, (count, 1)), 1.0 * (rng.random(count) < success)[:, None]
    return build_dataset(np.stack([contexts] * 2, 1), actions, rewards, np.full((count, 1), 0.5), cluster=users)


def simulate_mdp(
    rng,
    count=500,
    *,
    state_count=12,
    horizon=20,
    drift="none",
    target="reward",
    learning=False,
    aliased=False,
    memory=False,
    deterministic=False,
    epsilon=0.3,
    seed_count=None,
    probs=True,
    env_count=1,
):
    """A random MDP with 3 actions whose last state is terminal.

    :param aliased: pairs of states share an observation.
    :param memory: the behavior policy depends on the previous action.
    :param seed_count: the env's random numbers cycle through this many streams.
    """
    progress = np.linspace(0, 1, count)
    change = {name: SCHEDULES[drift](progress) * (name == target) for name in ("reward", "transition", "start")}
    successors = rng.integers(0, state_count - 1, (state_count, 3, 3))
    successors[rng.integers(0, state_count - 1, 3), rng.integers(0, 3, 3), 1] = state_count - 1
    mean_rewards, greedy = rng.random((state_count, 3)), rng.integers(0, 3, (state_count, 3))
    noise = rng.random((seed_count or count, horizon + 1, 2))[np.arange(count) % (seed_count or count)]
    states, actions = np.zeros((count, horizon + 1), int), np.zeros((count, horizon), int)
    rewards, taken = np.zeros((2, count, horizon))
    if not deterministic:
        states[:, 0] = (noise[:, -1, 0] * 3 + change["start"]).astype(int)
    exploration = (1 - 0.95 * progress if learning else np.full(count, epsilon))[:, None]
    for step in range(horizon):
        state = states[:, step]
        preferred = greedy[state >> aliased, actions[:, step - 1] * memory]
        action, taken[:, step] = sample_actions(rng, exploration / 3 + (1 - exploration) * np.eye(3)[preferred])
        slip = 0 if deterministic else 0.4 - 0.25 * change["transition"]
        branch = (noise[:, step, 0] < slip).astype(int) + (noise[:, step, 0] < slip / 2)
        states[:, step + 1], actions[:, step] = successors[state, action, branch], action
        mean = mean_rewards[state, action] * (1 - 0.4 * change["reward"])
        rewards[:, step] = mean if deterministic else noise[:, step, 1] < mean
    data = build_dataset(
        states >> aliased, actions, rewards, taken if probs else None, states[:, 1:] == state_count - 1
    )
    return data if env_count == 1 else interleave_envs(data, env_count)


def interleave_envs(data, env_count):
    """As if parallel envs had played the episodes, and the recording had stopped in the middle of the last ones."""
    segments, clocks = data.segments.copy(), np.zeros(env_count, int)
    for segment in segments:
        env = clocks.argmin()
        segment["env"], segment["clock"] = env, clocks[env]
        clocks[env] += segment["length"]
    stop = segments["clock"].max() + 1
    is_open = segments["clock"] + segments["length"] > stop
    steps = np.repeat(segments["clock"], data.lengths) + data.times < stop
    rows = np.ones(len(data.observations), bool)
    rows[data.rows[~steps] + 1] = False
    segments["ending"][is_open], segments["length"][is_open] = Ending.OPEN, stop - segments["clock"][is_open]
    arrays = {"observations": data.observations[rows], "actions": data.actions[steps], "rewards": data.rewards[steps]}
    return replace(data, segments=segments, behavior=data.behavior[steps], **arrays)


def simulate_pendulum(
    rng,
    count=200,
    *,
    horizon=50,
    drift="none",
    target="gravity",
    learning=False,
    hide_velocity=False,
    noise=0.0,
    action_std=0.7,
    start_count=None,
    is_cycle=True,
    probs=True,
):
    """An inverted pendulum under a Gaussian feedback policy, which ends when it has fallen.

    :param start_count: the number of distinct start states, visited in a cycle or at random.
    """
    progress = np.linspace(0, 1, count)
    change = {name: SCHEDULES[drift](progress) * (name == target) for name in ("gravity", "reward", "start")}
    states, actions = np.zeros((count, horizon + 1, 2)), np.zeros((count, horizon, 1))
    rewards, taken = np.ones((2, count, horizon))
    distinct = start_count or count
    starts = np.arange(count) % distinct if is_cycle else rng.integers(0, distinct, count)
    states[:, 0] = rng.uniform([-0.5, -0.45], 0.5, (distinct, 2))[starts] + 0.5 * change["start"][:, None]
    for step in range(horizon):
        angle, velocity = states[:, step].T
        mean = -(progress if learning else 1) * (3 * angle + (0 if hide_velocity else velocity))
        draws = rng.normal(size=count)
        torque = actions[:, step, 0] = mean + action_std * draws
        taken[:, step] = stats.norm.pdf(draws) / (action_std or 1)
        acceleration = (2 + change["gravity"]) * np.sin(angle) + 2 * np.tanh(torque) - 0.3 * velocity
        velocity = velocity + 0.1 * acceleration + noise * rng.normal(size=count)
        states[:, step + 1] = np.column_stack([angle + 0.1 * velocity, velocity])
        rewards[:, step] = np.cos(2 * angle) - (0.01 + 0.2 * change["reward"]) * torque**2
    observations = states[..., : 1 if hide_velocity else 2]
    taken = taken if probs and action_std else None
    return build_dataset(observations, actions, rewards, taken, np.abs(states[:, 1:, 0]) > 2)


def simulate_hidden_variable(rng, count=500, *, horizon=10, dimension=0, persistent=False, effect="reward"):
    """The behavior policy sees a binary variable that is not logged. ``dimension=0`` gives discrete observations.

    :param effect: what the variable affects: "reward", "transition" or "none".
    """
    hidden = np.broadcast_to(rng.random((count, 1 if persistent else horizon)) < 0.5, (count, horizon))
    if dimension:
        observations = rng.normal(size=(count, horizon + 1, dimension))
        observations[:, 1:, 0] += hidden * (effect == "transition")
    else:
        observations = rng.integers(0, 3, (count, horizon + 1))
        observations[:, 1:] += hidden * (effect == "transition")
    prob = special.expit(2.8 * hidden - 1.4 + (0.5 * observations[:, :-1, -1] if dimension else 0))
    actions = (rng.random((count, horizon)) < prob).astype(int)
    cause = hidden if effect == "reward" else rng.random((count, horizon)) < 0.5
    rewards = 1.0 * (rng.random((count, horizon)) < 0.2 + 0.6 * (actions == cause))
    return build_dataset(observations, actions, rewards, np.where(actions, prob, 1 - prob))


def simulate_copies(rng, simulate, *, share=1.0, copy_count=2, shuffle=False, adjacent=False):
    """A dataset in which ``share`` of the episodes occur ``copy_count`` times."""
    data = simulate(rng)
    count = len(data.segments)
    indices = np.r_[np.arange(count), np.tile(np.arange(int(share * count)), copy_count - 1)]
    return copy_episodes(data, rng.permutation(indices) if shuffle else np.sort(indices) if adjacent else indices)


CLEAN_SCENARIOS = {
    "bandit": simulate_bandit,
    "bandit, 100 rows": partial(simulate_bandit, count=100),
    "bandit, rare failures": partial(simulate_bandit, success=0.998),
    "bandit, learning": partial(simulate_bandit, learning=True),
    "contextual bandit": simulate_contextual_bandit,
    "contextual bandit, 16 dimensions": partial(simulate_contextual_bandit, dimension=16),
    "contextual bandit, learning": partial(simulate_contextual_bandit, learning=True),
    "contextual bandit, learning, no probabilities": partial(simulate_contextual_bandit, learning=True, probs=False),
    "clusters, sorted": simulate_clusters,
    "clusters, interleaved": partial(simulate_clusters, is_sorted=False),
    "MDP": simulate_mdp,
    "MDP, 300 states, learning": partial(simulate_mdp, state_count=300, learning=True),
    "MDP, learning": partial(simulate_mdp, learning=True),
    "MDP, 16 parallel envs": partial(simulate_mdp, env_count=16),
    "MDP, deterministic env": partial(simulate_mdp, deterministic=True, epsilon=0.05),
    "MDP, deterministic env and policy": partial(simulate_mdp, deterministic=True, epsilon=0),
    "POMDP, learning": partial(simulate_mdp, aliased=True, learning=True),
    "POMDP, learning, no probabilities": partial(simulate_mdp, aliased=True, learning=True, probs=False),
    "POMDP, deterministic env": partial(simulate_mdp, aliased=True, deterministic=True, epsilon=0.05),
    "POMDP, policy with memory": partial(simulate_mdp, aliased=True, memory=True),
    "pendulum": simulate_pendulum,
    "pendulum, learning": partial(simulate_pendulum, learning=True),
    "pendulum, learning, no probabilities": partial(simulate_pendulum, learning=True, probs=False),
    "pendulum, learning, hidden velocity": partial(simulate_pendulum, learning=True, hide_velocity=True),
    "pendulum, fixed start": partial(simulate_pendulum, start_count=1),
    "pendulum, 20 starts, deterministic": partial(simulate_pendulum, start_count=20, is_cycle=False, action_std=0),
    "hidden variable with no effect": partial(simulate_hidden_variable, effect="none"),
    "hidden variable with no effect, continuous": partial(simulate_hidden_variable, effect="none", dimension=3),
}

_SMALL_BANDIT = partial(simulate_bandit, count=200, success=0.5)
_DETERMINISTIC_PENDULUM = partial(simulate_pendulum, action_std=0)
VIOLATING_SCENARIOS = {
    ViolationKind.DUPLICATED_EPISODES: {
        "bandit, 5 copies": partial(simulate_copies, simulate=_SMALL_BANDIT, copy_count=5),
        "bandit, 25% copied": partial(simulate_copies, simulate=_SMALL_BANDIT, share=0.25),
        "bandit, each row twice": partial(simulate_copies, simulate=_SMALL_BANDIT, adjacent=True),
        "MDP, 2 copies, shuffled": partial(simulate_copies, simulate=simulate_mdp, shuffle=True),
        "MDP, 30% copied, shuffled, no probabilities": partial(
            simulate_copies, simulate=partial(simulate_mdp, probs=False), share=0.3, shuffle=True
        ),
        "pendulum, 10% copied, shuffled": partial(
            simulate_copies, simulate=_DETERMINISTIC_PENDULUM, share=0.1, shuffle=True
        ),
    },
    ViolationKind.REPEATED_SEEDS: {
        "MDP, 1 seed": partial(simulate_mdp, seed_count=1),
        "MDP, 5 seeds": partial(simulate_mdp, seed_count=5),
        "pendulum, 5 seeds": partial(simulate_pendulum, start_count=5),
        "pendulum, 100 seeds": partial(simulate_pendulum, start_count=100),
    },
    ViolationKind.DRIFT: {
        "bandit, gradual": partial(simulate_bandit, drift="gradual"),
        "bandit, gradual, 500 rows": partial(simulate_bandit, count=500, drift="gradual"),
        "bandit, abrupt by 0.15": partial(simulate_bandit, drift="abrupt", size=0.15),
        "bandit, last 5%": partial(simulate_bandit, drift="final"),
        "bandit, learning": partial(simulate_bandit, drift="gradual", learning=True),
        "contextual bandit": partial(simulate_contextual_bandit, drift="gradual"),
        "contextual bandit, learning": partial(simulate_contextual_bandit, drift="abrupt", learning=True),
        "clusters, interleaved": partial(simulate_clusters, is_sorted=False, drift="gradual"),
        "MDP, rewards": partial(simulate_mdp, drift="gradual"),
        "MDP, rewards, last 5%": partial(simulate_mdp, drift="final"),
        "MDP, rewards, learning": partial(simulate_mdp, drift="gradual", learning=True),
        "MDP, transitions, no probabilities": partial(simulate_mdp, drift="gradual", target="transition", probs=False),
        "MDP, start states": partial(simulate_mdp, drift="abrupt", target="start"),
        "POMDP, rewards": partial(simulate_mdp, drift="gradual", aliased=True),
        "POMDP, rewards, learning": partial(simulate_mdp, drift="abrupt", aliased=True, learning=True),
        "pendulum, gravity": partial(simulate_pendulum, drift="gradual"),
        "pendulum, gravity, noise": partial(simulate_pendulum, drift="gradual", noise=0.05, probs=False),
        "contextual bandit, no probabilities": partial(simulate_contextual_bandit, drift="gradual", probs=False),
        "pendulum, gravity, last 5%": partial(simulate_pendulum, drift="final"),
        "pendulum, gravity, learning": partial(simulate_pendulum, drift="abrupt", learning=True),
        "pendulum, rewards": partial(simulate_pendulum, drift="abrupt", target="reward"),
        "pendulum, rewards, learning": partial(simulate_pendulum, drift="gradual", target="reward", learning=True),
        "pendulum, start states": partial(simulate_pendulum, drift="gradual", target="start"),
    },
    ViolationKind.CONFOUNDING: {
        "rewards": simulate_hidden_variable,
        "transitions": partial(simulate_hidden_variable, effect="transition"),
        "constant in an episode": partial(simulate_hidden_variable, persistent=True),
        "rewards, 3 dimensions": partial(simulate_hidden_variable, dimension=3),
        "transitions, 3 dimensions": partial(simulate_hidden_variable, dimension=3, effect="transition"),
        "constant in an episode, 10 dimensions": partial(simulate_hidden_variable, dimension=10, persistent=True),
    },
    ViolationKind.WRONG_PROBABILITIES: {
        "0.4 logged for 0.5": partial(simulate_bandit, logged_prob=0.4),
        "softmax logged for greedy actions": partial(simulate_contextual_bandit, greedy=True),
    },
}
