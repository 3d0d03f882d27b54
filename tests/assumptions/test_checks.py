"""Each kind of violation is found, clean datasets raise no alarm, and the usable segments are the right ones."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import sb3_ope as ope
from sb3_ope.assumptions import ViolationKind, find_violations
from sb3_ope.common.segments import Ending, make_segments
from sb3_ope.common.spaces import to_batch
from sb3_ope.data.behavior import Behavior
from tests.assumptions.scenarios import (
    CLEAN_SCENARIOS,
    VIOLATING_SCENARIOS,
    build_dataset,
    copy_episodes,
    simulate_bandit,
    simulate_hidden_variable,
    simulate_mdp,
    simulate_pendulum,
)


def list_kinds(data, **objective):
    return [violation.kind for violation in find_violations(data, **objective)]


def replace_segments(data, **columns):
    return replace(data, segments=make_segments(data.lengths, data.segments["ending"], **columns))


def build_bandit_table(actions, rewards):
    actions, rewards = np.reshape(actions, (-1, 1)), np.reshape(rewards, (-1, 1))
    return build_dataset(np.zeros((len(actions), 2), int), actions, rewards, np.full(actions.shape, 0.5))


@pytest.mark.parametrize("name", CLEAN_SCENARIOS)
def test_clean_dataset_has_no_violation(name):
    assert list_kinds(CLEAN_SCENARIOS[name](np.random.default_rng(0))) == []


@pytest.mark.parametrize(
    ("kind", "name"), [(kind, name) for kind, names in VIOLATING_SCENARIOS.items() for name in names]
)
def test_violation_is_found_with_its_kind(kind, name):
    # The power of some scenarios is near 90%, so one of two samples suffices.
    simulate = VIOLATING_SCENARIOS[kind][name]
    assert any(list_kinds(simulate(np.random.default_rng(seed))) == [kind] for seed in range(2))


@pytest.mark.parametrize(
    ("actions", "rewards"),
    [
        ([0, 1] * 4, [1, 0] * 4),
        ([0, 1] * 50, [1, 0] * 50),
        (np.arange(4000) % 2, -100.0 - np.arange(4000) // 2 % 2),
        (np.arange(3000) % 2, np.arange(3000) % 10 < 7),
        ([0, 0, 1, 1] * 100, [0.25, 1.5, 0.75, 2] * 100),
    ],
)
def test_periodic_table_is_not_a_copy(actions, rewards):
    assert list_kinds(build_bandit_table(actions, np.asarray(rewards, float))) == []


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.integers(2, 6), st.booleans())
def test_usable_segments_hold_each_episode_once(seed, copy_count, shuffle):
    rng = np.random.default_rng(seed)
    original, indices = simulate_pendulum(rng, 30, horizon=5), np.tile(np.arange(30), copy_count)
    indices = rng.permutation(indices) if shuffle else indices
    (violation,) = find_violations(copy_episodes(original, indices))
    assert sorted(indices[violation.usable_segments]) == list(range(30))


def test_resampled_episodes_are_copies_unless_their_actions_differ():
    rng = np.random.default_rng(0)
    indices, actions = rng.integers(0, 200, 1500), rng.integers(0, 2, (1500, 1))
    observations, probs = np.stack([rng.normal(size=(200, 3))[indices]] * 2, 1), np.full((1500, 1), 0.5)
    (violation,) = find_violations(build_dataset(observations, actions[indices], 1.0 * actions[indices], probs))
    assert sorted(indices[violation.usable_segments]) == sorted(set(indices))
    assert list_kinds(build_dataset(observations, actions, 1.0 * actions, probs)) == []


def test_segment_taken_twice_is_a_copy():
    (violation,) = find_violations(simulate_bandit(np.random.default_rng(0), 10).take(np.array([0, 1, 1, 2])))
    assert violation.usable_segments.tolist() == [0, 1, 3]


def test_quantized_rewards_that_tie_by_chance_are_not_copies():
    rng = np.random.default_rng(0)
    assert list_kinds(build_bandit_table(rng.integers(0, 2, 40), 1 - 1e-5 * rng.random(40))) == []


def test_cluster_size_that_predicts_the_reward_is_not_drift():
    users = np.random.default_rng(0).permutation(np.repeat(np.arange(400), np.tile([1, 1, 1, 10], 100)))
    data = build_bandit_table(np.random.default_rng(1).integers(0, 2, len(users)), 1.0 * (users % 4 < 3))
    assert list_kinds(replace_segments(data, cluster=users)) == []


def test_copy_at_another_precision_is_found():
    data = simulate_pendulum(np.random.default_rng(0), 30, horizon=5)
    copies = copy_episodes(data, np.tile(np.arange(30), 2))
    rewards = np.r_[data.rewards, data.rewards.astype(np.float32)]
    assert list_kinds(replace(copies, rewards=rewards)) == [ViolationKind.DUPLICATED_EPISODES]


def test_copies_that_cannot_all_be_identified_leave_no_usable_segments():
    # Copies of long episodes are evident, but most episodes are short and repeat by chance.
    rng = np.random.default_rng(0)
    terminations = np.broadcast_to(rng.random((300, 1)) < 0.7, (300, 60))
    actions = rng.integers(0, 2, (300, 60))
    data = build_dataset(np.zeros((300, 61), int), actions, 1.0 * actions, np.full((300, 60), 0.5), terminations)
    (violation,) = find_violations(copy_episodes(data, rng.permutation(np.r_[:300, :100])))
    assert violation.kind is ViolationKind.DUPLICATED_EPISODES and violation.usable_segments is None


def test_recorded_seeds_leave_one_episode_each():
    data = simulate_mdp(np.random.default_rng(0), 60)
    (violation,) = find_violations(replace_segments(data, reset_seed=np.arange(60) % 7))
    assert violation.usable_segments.tolist() == list(range(7)) and "seed=0" in violation.message
    assert list_kinds(replace_segments(data, reset_seed=np.arange(60))) == []
    assert list_kinds(replace_segments(data, reset_seed=[5] + [-1] * 59)) == []


@pytest.mark.parametrize(("learning", "expected_counts"), [(False, [20, 20]), (True, [0, 40])])
def test_recordings_with_one_seed_take_turns_unless_one_is_training(learning, expected_counts):
    data, is_later = simulate_mdp(np.random.default_rng(0), 80), np.arange(80) >= 40
    seeds = np.where(np.arange(80) % 40, -1, 3)
    (violation,) = find_violations(
        replace_segments(data, run=1 + is_later, reset_seed=seeds, learning=learning & ~is_later)
    )
    assert sorted(violation.usable_segments % 40) == list(range(40)) and not violation.invalidates_models
    assert np.bincount(is_later[violation.usable_segments]).tolist() == expected_counts


def test_unseeded_episodes_after_a_repeated_seed_are_repeats():
    data = simulate_mdp(np.random.default_rng(0), 63)
    (violation,) = find_violations(replace_segments(data, reset_seed=np.where(np.arange(63) % 10 == 3, 6, -1)))
    assert violation.usable_segments.tolist() == list(range(13))


@pytest.mark.parametrize("seeds", [[42], [3, 7, 11, 1234]])
def test_unrecorded_seeds_are_recognized_in_cartpole_start_states(seeds):
    env, rng = gym.make("CartPole-v1"), np.random.default_rng(0)
    starts = np.array([env.reset(seed=int(seed))[0] for seed in rng.choice(seeds, 40)])
    actions, rewards = rng.integers(0, 2, (40, 1)), rng.random((40, 1))
    (violation,) = find_violations(build_dataset(np.stack([starts] * 2, 1), actions, rewards))
    assert violation.kind is ViolationKind.REPEATED_SEEDS and len(violation.usable_segments) == len(seeds)
    assert list_kinds(build_dataset(np.stack([starts + 0.001] * 2, 1), actions, rewards)) == []


def test_point_mass_among_continuous_start_states_is_not_a_copy():
    rng = np.random.default_rng(0)
    is_fixed = rng.random((500, 1)) < 0.15
    starts = np.where(is_fixed, [np.pi, 0], rng.normal(size=(500, 2)))
    assert list_kinds(build_dataset(np.stack([starts] * 2, 1), np.zeros((500, 1), int), 1.0 - is_fixed)) == []


def test_copies_of_one_outcome_leave_no_usable_segments():
    data = simulate_pendulum(np.random.default_rng(0), 100, horizon=5)
    (violation,) = find_violations(copy_episodes(data, np.r_[:100, np.tile(np.argsort(data.returns())[:20], 2)]))
    assert violation.usable_segments is None


def test_drift_of_the_spread_is_found():
    rng = np.random.default_rng(0)
    rewards = rng.normal(size=2000) * np.where(np.arange(2000) < 1600, 1, 5)
    (violation,) = find_violations(build_bandit_table(rng.integers(0, 2, 2000), rewards))
    assert "spread of the reward" in violation.message


def test_recordings_that_replay_their_actions_are_found():
    rng = np.random.default_rng(0)
    data = build_bandit_table(np.tile(rng.integers(0, 2, 100), 2)[:180], rng.normal(size=180))
    (violation,) = find_violations(replace_segments(data, run=1 + np.arange(180) // 100))
    assert violation.kind is ViolationKind.REPLAYED_ACTIONS and violation.usable_segments.tolist() == list(range(100))


@pytest.mark.parametrize(("seed", "epsilon"), [(0, 0.01), (42, 0.01), (1, 0), (None, 0.01)])
def test_unrecorded_constant_seed_is_found_in_frozen_lake(seed, epsilon):
    env, rng, episodes = gym.make("FrozenLake-v1"), np.random.default_rng(0), []
    policy = [0, 3, 3, 3, 0, 0, 0, 0, 3, 1, 0, 0, 0, 2, 1, 0]
    env.reset(seed=1)
    for _ in range(150):
        observations, actions, rewards, is_done = [env.reset(seed=seed)[0]], [], [], False
        while not is_done:
            actions.append(rng.integers(4) if rng.random() < epsilon else policy[observations[-1]])
            observation, reward, terminated, truncated, _ = env.step(actions[-1])
            observations, rewards, is_done = [*observations, observation], [*rewards, reward], terminated or truncated
        episodes.append(
            {"observations": observations, "actions": actions, "rewards": rewards, "terminated": terminated}
        )
    assert list_kinds(ope.from_episodes(episodes)) == [ViolationKind.REPEATED_SEEDS] * (seed is not None)


def test_cycle_of_seeds_with_discrete_start_states_keeps_one_cycle():
    rng = np.random.default_rng(0)
    starts, actions = np.tile(rng.integers(0, 30, 50), 20), rng.integers(0, 2, (1000, 1))
    (violation,) = find_violations(build_dataset(np.stack([starts] * 2, 1), actions, 1.0 * actions))
    assert violation.kind is ViolationKind.REPEATED_SEEDS and violation.usable_segments.tolist() == list(range(50))


def test_deterministic_env_with_periodic_wind_is_not_seeded():
    actions = np.random.default_rng(0).integers(0, 2, (100, 30))
    states = np.pad((actions + np.arange(30) % 2).cumsum(axis=1) % 5, ((0, 0), (1, 0)))
    assert list_kinds(build_dataset(states, actions, 1.0 * (states[:, 1:] == 4))) == []


def test_recent_part_starts_near_an_abrupt_change():
    (violation,) = find_violations(simulate_bandit(np.random.default_rng(0), 5000, drift="abrupt"))
    assert violation.usable_segments[0] == pytest.approx(3000, abs=30) and violation.usable_segments[-1] == 4999


def test_drift_too_small_to_matter_is_ignored():
    # At this size the change is 8 standard errors, and it moves the current value 0.012 from the mean.
    rng, count = np.random.default_rng(0), 60_000
    rewards = rng.normal(size=count) * 0.5 + 0.032 * (np.arange(count) > count / 2)
    assert list_kinds(build_bandit_table(rng.integers(0, 2, count), rewards)) == []


def test_drift_is_tested_for_the_requested_signal_and_horizon():
    data = simulate_mdp(np.random.default_rng(0))
    is_recent = np.arange(data.n_steps) > data.n_steps / 2
    data = replace(data, signals={"cost": data.rewards + is_recent * (data.times >= 5)})
    assert list_kinds(data) == list_kinds(data, signal="cost", horizon=5) == []
    (violation,) = find_violations(data, signal="cost")
    assert "the mean cost" in violation.message


def test_confounding_invalidates_only_models():
    data = simulate_hidden_variable(np.random.default_rng(0))
    (violation,) = find_violations(data)
    assert violation.invalidates_models and not violation.invalidates_weights
    hidden = np.zeros(len(data.observations))
    hidden[data.rows] = (data.behavior.log_probs > np.log(0.5)) == data.actions
    assert list_kinds(replace(data, context={"hidden": hidden})) == []


def test_results_are_memoized():
    data = simulate_bandit(np.random.default_rng(0), drift="abrupt")
    assert find_violations(data) is find_violations(data)


SPACES = [
    spaces.Discrete(1),
    spaces.Discrete(50),
    spaces.MultiDiscrete([2, 3]),
    spaces.MultiBinary(3),
    spaces.Box(-1, 1, (1,)),
    spaces.Box(-1, 1, (2, 3)),
    spaces.Box(0, 0, (2,)),
]
OBSERVATION_SPACES = [
    *SPACES,
    spaces.Box(-1, 1, (40,)),
    spaces.Box(0, 255, (20, 20, 3), np.uint8),
    spaces.Dict({"position": spaces.Box(-1, 1, (2,)), "mode": spaces.Discrete(3)}),
]


@pytest.mark.filterwarnings("error")
@settings(max_examples=120, deadline=None, derandomize=True)
@given(
    st.sampled_from(OBSERVATION_SPACES),
    st.sampled_from(SPACES),
    st.sampled_from([1, 2, 25, 70]),
    st.sampled_from([1, 2, 6]),
    st.lists(st.booleans(), min_size=7, max_size=7),
    st.sampled_from([0.0, 0.5, 1.0]),
)
def test_any_dataset_is_checked_without_error(observation_space, action_space, count, max_length, flags, gamma):
    has_drift, has_clusters, has_partial, has_probabilities, is_learning, has_copies, has_context = flags
    rng = np.random.default_rng(count * max_length)
    lengths = rng.integers(1, max_length + 1, count)
    step_count = lengths.sum()
    observation_space.seed(0), action_space.seed(1)
    log_probs = np.log(rng.uniform(0.05, 0.3, step_count))
    data = ope.Dataset(
        to_batch([observation_space.sample() for _ in range(step_count + count)]),
        to_batch([action_space.sample() for _ in range(step_count)]),
        log_probs + 10.0 * has_drift * (np.arange(step_count) > step_count / 2),
        make_segments(
            lengths,
            rng.choice(list(Ending), count) if has_partial else Ending.TERMINATED,
            has_start=rng.random(count) > 0.2 * has_partial,
            cluster=rng.integers(0, 9, count) if has_clusters else -1,
            learning=is_learning,
        ),
        observation_space=observation_space,
        action_space=action_space,
        behavior=Behavior(log_probs) if has_probabilities else None,
        context={"load": rng.random(step_count + count)} if has_context else {},
    )
    data = copy_episodes(data, np.tile(np.arange(count), 2)) if has_copies else data
    remaining = set(range(len(data.segments)))
    for violation in find_violations(data, gamma):
        if violation.usable_segments is not None:
            assert set() < set(violation.usable_segments) < remaining
            remaining = set(violation.usable_segments)
