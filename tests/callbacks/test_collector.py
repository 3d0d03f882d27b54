"""EpisodeCollector, which yields episodes as they finish."""

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import sb3_ope as ope
from sb3_ope.callbacks.collection import EpisodeCollector
from sb3_ope.callbacks.recording import step_buffer
from tests.callbacks.envs import RandomWalkEnv, UniformPolicy, assert_matches_env_history


class ActionCost(gym.Wrapper):
    def step(self, action):
        *result, info = self.env.step(action)
        return *result, info | ({"cost": 1} if action == 2 else {})


@settings(max_examples=20)
@given(st.integers(1, 4), st.integers(1, 12), st.integers(1, 12), st.integers(2, 20), st.integers(0, 99))
def test_episodes_come_in_a_fixed_order_and_match_the_dataset(env_count, max_episodes, stop_count, capacity, seed):
    envs = make_vec_env(lambda: ActionCost(RandomWalkEnv(end_probability=0.4)), env_count)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(step_buffer, "_MAX_STEPS", capacity)
        with EpisodeCollector(UniformPolicy(), envs, max_episodes, seed=seed) as collector:
            episodes = [episode for _, episode in zip(range(stop_count), collector.iterate_episodes(), strict=False)]
    histories, data = envs.get_attr("episodes"), collector.get_dataset()
    assert len(episodes) == len(data) == len(data.segments) == min(stop_count, max_episodes)
    for index, episode in enumerate(episodes):
        expected = histories[index % env_count][index // env_count]
        assert (episode.rewards.tolist(), episode.ending) == (expected["rewards"], expected["ending"])
        np.testing.assert_array_equal(episode.start_observation, expected["observations"][:1])
        assert np.sum(episode.signals.get("cost", 0)) == expected["actions"].count(2)
    counts = np.bincount(np.arange(len(episodes)) % env_count, minlength=env_count)
    assert_matches_env_history(data, [history[:count] for history, count in zip(histories, counts, strict=True)])


def test_an_interrupt_loses_no_step(tmp_path):
    class InterruptedEnv(RandomWalkEnv):
        def step(self, action):
            if (len(self.episodes), self.t) == (3, 2):
                raise KeyboardInterrupt
            return super().step(action)

    envs = VecNormalize(make_vec_env(lambda: InterruptedEnv(end_probability=0)))
    with pytest.raises(KeyboardInterrupt), EpisodeCollector(UniformPolicy(), envs, 9, path=tmp_path) as collector:
        list(collector.iterate_episodes())
    assert envs.training and collector.get_dataset().lengths.tolist() == [6, 6]
    for data in (ope.load(tmp_path), collector.get_dataset(include_pending=True)):
        assert_matches_env_history(data, envs.get_attr("episodes"))
