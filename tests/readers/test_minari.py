"""Datasets written by Minari itself."""

import json
import math
from dataclasses import replace

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

import sb3_ope as ope
from sb3_ope.common.segments import Ending

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def make_episode(index, observations, terminated):
    is_last = np.arange(3) == 2
    steps = {"actions": np.array([0, 1, 2]), "rewards": np.array([0.0, 0.5, index])}
    flags = {"terminations": is_last & terminated, "truncations": is_last & (not terminated)}
    return EpisodeBuffer(
        index, observations=np.array(observations), infos={"p": np.c_[[1, 0.1, 0.2, 0.3]]}, **steps, **flags
    )


@pytest.fixture
def write_dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = gym.make("FrozenLake-v1", max_episode_steps=3)
    return lambda *episodes, **options: minari.create_dataset_from_buffers("lake-v0", list(episodes), env, **options)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_a_dataset_or_its_directory_is_read(write_dataset, data_format, tmp_path):
    dataset = write_dataset(
        make_episode(0, [0, 1, 2, 5], True), make_episode(1, [0, 4, 8, 9], False), data_format=data_format
    )
    for source in (dataset, tmp_path / "lake-v0", tmp_path / "lake-v0" / "data"):
        data = ope.load(source, columns={"prob": "p"})
        assert (data.observations.tolist(), data.returns().tolist()) == ([0, 1, 2, 5, 0, 4, 8, 9], [0.5, 1.5])
        assert data.segments["ending"].tolist() == [Ending.TERMINATED, Ending.TRUNCATED]
        assert (data.horizon, data.observation_space.n, data.action_space.n) == (3, 16, 4)
        np.testing.assert_allclose(np.exp(data.behavior.log_probs), [0.1, 0.2, 0.3] * 2)
    with pytest.raises(ope.InputError, match=r"have no 'q'\. They have: p"):
        ope.load(dataset, columns={"prob": "q"})


def test_an_episode_without_its_last_observation_is_named(write_dataset):
    with pytest.raises(ope.InputError, match="Episode 1 has 3 observations, 3 actions"):
        ope.load(write_dataset(make_episode(0, [0, 1, 2, 5], True), make_episode(1, [0, 4, 8], False)))


def test_the_env_that_a_dataset_names_is_never_built(write_dataset, tmp_path):
    write_dataset(make_episode(0, [0, 1, 2, 5], True))
    path = tmp_path / "lake-v0/data/metadata.json"
    path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "action_space"}))
    with pytest.raises(ope.InputError, match="would run the env's code"):
        ope.load(tmp_path / "lake-v0")


def test_infos_supply_signals_and_episode_metadata_supplies_seeds(write_dataset):
    infos = {"cost": np.array([9, 1, 0, 2]), "is_success": np.array([0, 0, 1, 1], bool), "heat": np.arange(4.0)}
    episodes = [
        replace(make_episode(i, [0, 1, 2, 5], True), infos=infos, seed=seed) for i, seed in enumerate([7, None])
    ]
    data = ope.load(write_dataset(*episodes), columns={"signals": ["heat"]})
    assert [data.returns(signal=name).tolist() for name in infos] == [[3, 3], [1, 1], [6, 6]]
    assert data.segments["reset_seed"].tolist() == [7, -1]


class SkipFrames(gym.Wrapper):
    def step(self, action):
        self.env.step(action)
        return self.env.step(action)


def collect_minari(env, max_steps=math.inf):
    """Like Minari's DataCollector, which marks an episode as truncated wherever the loop stops it."""
    episodes = []
    for index in range(2):
        observations, truncated = [env.reset(seed=index)[0]], False
        while not truncated and len(observations) <= max_steps:
            observation, _, _, truncated, _ = env.step(0)
            observations.append(observation)
        zeros = np.zeros(len(observations) - 1, int)
        flags = {"terminations": zeros > 0, "truncations": np.r_[zeros[1:], 1] > 0}
        episodes.append(
            EpisodeBuffer(index, observations=np.array(observations), actions=zeros, rewards=zeros, **flags, infos={})
        )
    return minari.create_dataset_from_buffers("collected-v0", episodes, env)


@pytest.mark.parametrize(
    ("wrap", "max_steps", "expected"),
    [
        (lambda env: gym.wrappers.RepeatAction(env, 4), math.inf, 3),
        (lambda env: gym.wrappers.TimeLimit(SkipFrames(env), 4), math.inf, 4),
        (gym.wrappers.FlattenObservation, 5, 10),  # the collection loop stopped these episodes
    ],
)
def test_the_horizon_counts_the_datasets_steps(write_dataset, wrap, max_steps, expected):
    assert (
        ope.load(collect_minari(wrap(gym.make("FrozenLake-v1", 10, is_slippery=False)), max_steps)).horizon == expected
    )


def test_a_custom_wrapper_that_may_skip_frames_needs_a_horizon(write_dataset):
    dataset = collect_minari(SkipFrames(gym.make("FrozenLake-v1", 10, is_slippery=False)))
    with pytest.raises(ope.InputError, match=r"max_episode_steps=10.*5 steps.*SkipFrames may skip frames"):
        ope.load(dataset)
    assert ope.load(dataset, horizon=5).horizon == 5


@pytest.mark.parametrize(
    ("space", "observations", "message"),
    [
        (
            spaces.Dict(goal=spaces.Dict(x=spaces.Discrete(4))),
            {"goal": {"x": np.arange(4)}},
            r"\['goal'\] is a nested Dict",
        ),
        (spaces.Dict(goal=spaces.Tuple([spaces.Discrete(4)])), {"goal": (np.arange(4),)}, "is a nested Tuple"),
        (spaces.Tuple([spaces.Discrete(4)] * 2), (np.arange(4),) * 2, "observations is a Tuple"),
    ],
)
def test_spaces_that_sb3_does_not_support_are_named(write_dataset, space, observations, message):
    episode = replace(make_episode(0, [], True), observations=observations)
    with pytest.raises(ope.InputError, match=message):
        ope.load(write_dataset(episode, observation_space=space))
