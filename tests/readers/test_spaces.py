"""Every kind of space that SB3 accepts, through the readers and through save and load."""

import io
import pickle

import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from stable_baselines3 import DQN, SAC

import sb3_ope as ope
from sb3_ope.common.spaces import flatten_batch, to_batch
from sb3_ope.sb3_files.unpickle import unpickle_file
from tests.readers.buffer_envs import WanderingEnv, fill_buffer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

VECTOR, IMAGE = spaces.Box(-1, 1, (2,)), spaces.Box(0, 255, (1, 4, 4), np.uint8)
BUFFER_SPACES = [
    (spaces.Discrete(5, dtype=np.int32), spaces.Discrete(3, dtype=np.int32)),
    (spaces.Box(-1, 1, (), np.float64), spaces.Discrete(1)),
    (spaces.Box(-1, 1, (2, 3), np.float16), spaces.Box(0, np.arange(1, 7, dtype=np.float32).reshape(2, 3))),
    (spaces.Box(0, 9, (1,), np.uint8), spaces.Box(-2, 2, (1, 1), np.float64)),
    (spaces.Box(0, 1, (3,), np.bool_), spaces.Box(-2, 2, (), np.float32)),
    (spaces.MultiDiscrete([2, 3], np.int8), VECTOR),
    (spaces.MultiBinary([2, 2]), VECTOR),
    (IMAGE, VECTOR),
    (spaces.Dict([("z", VECTOR), ("a b", spaces.Discrete(4)), ("a", spaces.MultiBinary(3))]), VECTOR),
]
ON_POLICY_SPACES = [(VECTOR, spaces.MultiDiscrete([2, 3], np.int32)), (VECTOR, spaces.MultiBinary(1))]


class RememberingEnv(WanderingEnv):
    def reset(self, **options):
        observation, info = super().reset(**options)
        if not hasattr(self, "episode"):
            self.episode = {"observations": [observation], "actions": [], "rewards": [1.0] * 5}
        return observation, info

    def step(self, action):
        result = super().step(action)
        self.episode["observations"].append(result[0])
        self.episode["actions"].append(action)
        return result


def assert_holds_episode(data, env, directory):
    data.save(directory)
    for dataset in (data, ope.load(directory)):
        assert (dataset.observation_space, dataset.action_space) == (env.observation_space, env.action_space)
        assert dataset.actions.shape == (5, *env.action_space.shape)
        for name in ("observations", "actions"):
            expected = flatten_batch(to_batch(env.episode[name]))
            np.testing.assert_allclose(flatten_batch(getattr(dataset, name)), expected, atol=1e-6)


@pytest.mark.parametrize(("observation_space", "action_space"), BUFFER_SPACES, ids=str)
def test_replay_buffers(observation_space, action_space, tmp_path):
    env = RememberingEnv(observation_space, action_space)
    policy = "MultiInputPolicy" if isinstance(observation_space, spaces.Dict) else "MlpPolicy"
    model = fill_buffer(env, 5, DQN if isinstance(action_space, spaces.Discrete) else SAC, policy=policy)
    model.save_replay_buffer(tmp_path / "buffer")
    assert_holds_episode(ope.from_replay_buffer(model.replay_buffer), env, tmp_path / "live")
    assert_holds_episode(ope.load(tmp_path / "buffer"), env, tmp_path / "saved")


@pytest.mark.parametrize(("observation_space", "action_space"), BUFFER_SPACES + ON_POLICY_SPACES, ids=str)
def test_episodes_and_minari(observation_space, action_space, tmp_path, monkeypatch):
    env = RememberingEnv(observation_space, action_space)
    env.reset(seed=0), action_space.seed(0)
    for _ in range(5):
        env.step(action_space.sample())
    options = {"observation_space": observation_space, "action_space": action_space}
    assert_holds_episode(ope.from_episodes([env.episode], **options), env, tmp_path / "episodes")

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    observations = to_batch(env.episode["observations"])
    if observations.dtype.names:
        observations = {key: observations[key] for key in observations.dtype.names}
    flags = {"terminations": np.arange(5) == 4, "truncations": np.zeros(5, bool)}
    episode = EpisodeBuffer(0, **env.episode | {"observations": observations}, **flags, infos={})
    dataset = minari.create_dataset_from_buffers("spaces-v0", [episode], **options)
    env.observation_space, env.action_space = dataset.observation_space, dataset.action_space
    assert_holds_episode(ope.load(dataset), env, tmp_path / "minari")


@pytest.mark.parametrize("space", [pair[0] for pair in BUFFER_SPACES], ids=str)
def test_the_restricted_unpickler_restores_a_space_and_its_generator(space):
    space.seed(3)
    restored = unpickle_file(io.BytesIO(pickle.dumps(space)), "The space")
    assert restored == space and restored.np_random.random() == space.np_random.random()
