"""docs/support.md, row by row."""

from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib import ARS, QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize

import sb3_ope as ope
from sb3_ope.callbacks import collect
from sb3_ope.common.errors import NotApplicableError
from sb3_ope.models.neural import heads, model
from tests.callbacks.envs import BOX, DISCRETE, make_small_model, record_training

LENGTH = 4
VECTOR, STATES, IMAGE = spaces.Box(1, 3, (2,)), spaces.Discrete(3), spaces.Box(0, 255, (36, 36, 1), np.uint8)
GOALS = spaces.Dict(dict.fromkeys(("observation", "achieved_goal", "desired_goal"), spaces.Box(1, 3, (1,))))


class ConstantRewardEnv(gym.Env):
    """Pays 1 a step, so every policy is worth LENGTH."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.t, self.state = 0, self.observation_space.sample()
        return self.state, {}

    def step(self, action):
        self.t, self.state = self.t + 1, self.observation_space.sample()
        return self.state, 1.0, False, self.t == LENGTH, {}

    def action_masks(self):
        return np.arange(3) != int(np.sum(self.state)) % 3

    def compute_reward(self, achieved_goal, desired_goal, info):
        return np.ones(len(achieved_goal))


def add_normalizer(env):
    env = VecNormalize(env, training=False)
    env.obs_rms.mean += 2.5
    return env


def make_case(
    algorithm=PPO,
    actions=DISCRETE,
    observations=VECTOR,
    policy="MlpPolicy",
    wrap=lambda env: env,
    vec_env_options=None,
    **options,
):
    def build_model():
        env = make_vec_env(partial(ConstantRewardEnv, observations, actions), 1, seed=0, **(vec_env_options or {}))
        model = make_small_model(algorithm, wrap(env), policy, learning_rate=0, **options)
        model.exploration_rate = options.get("exploration_final_eps")  # DQN's is 0 until after its first step
        return model

    return build_model


NO_UPDATES = {"learning_starts": 0, "gradient_steps": 0}
EPSILON_GREEDY = NO_UPDATES | {"exploration_initial_eps": 0.5, "exploration_final_eps": 0.5}
ACTION_NOISE = NO_UPDATES | {"action_noise": NormalActionNoise(np.zeros(2), np.full(2, 0.5))}
OPTIMIZED_MEMORY = {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}}
CASES = {
    **{f"Algorithm: {item.__name__}": make_case(item, **EPSILON_GREEDY) for item in (DQN, QRDQN)},
    **{f"Algorithm: {item.__name__}": make_case(item, observations=STATES) for item in (PPO, A2C)},
    "Algorithm: TRPO": make_case(TRPO, observations=STATES, line_search_max_iter=0),
    **{f"Algorithm: {item.__name__}": make_case(item, BOX, **NO_UPDATES) for item in (SAC, TQC, CrossQ)},
    **{f"Algorithm: {item.__name__}": make_case(item, BOX, **ACTION_NOISE) for item in (TD3, DDPG)},
    "Algorithm: MaskablePPO, discrete observations": make_case(MaskablePPO, observations=STATES),
    "Algorithm: MaskablePPO, other observations": make_case(MaskablePPO),
    "Algorithm: RecurrentPPO": make_case(RecurrentPPO, policy="MlpLstmPolicy", policy_kwargs={"lstm_hidden_size": 4}),
    "Algorithm: ARS": lambda: ARS("MlpPolicy", ConstantRewardEnv(STATES, DISCRETE), zero_policy=False, seed=0),
    "Exploration: gSDE": make_case(actions=BOX, use_sde=True),
    "Exploration: SAC with action_noise": make_case(SAC, BOX, **ACTION_NOISE),
    "Actions: Discrete": make_case(observations=STATES),
    "Actions: MultiDiscrete": make_case(actions=spaces.MultiDiscrete([2, 3])),
    "Actions: MultiBinary": make_case(actions=spaces.MultiBinary(2), observations=STATES),
    "Actions: Box": make_case(actions=BOX),
    "Observations: Box": make_case(),
    "Observations: Discrete": make_case(actions=BOX, observations=STATES),
    "Observations: Dict": make_case(observations=spaces.Dict({"a": VECTOR, "b": STATES}), policy="MultiInputPolicy"),
    "Observations: images": make_case(observations=IMAGE, policy="CnnPolicy"),
    "Buffer: ReplayBuffer": make_case(DQN, observations=STATES, **EPSILON_GREEDY),
    "Buffer: DictReplayBuffer": make_case(
        DQN, observations=spaces.Dict({"b": STATES}), policy="MultiInputPolicy", **EPSILON_GREEDY
    ),
    "Buffer: NStepReplayBuffer": make_case(DQN, observations=STATES, n_steps=3, **EPSILON_GREEDY),
    "Buffer: HerReplayBuffer": make_case(
        DQN, observations=GOALS, policy="MultiInputPolicy", replay_buffer_class=HerReplayBuffer, **EPSILON_GREEDY
    ),
    "Buffer: optimize_memory_usage": make_case(DQN, **OPTIMIZED_MEMORY, **EPSILON_GREEDY),
    "Wrapper: SubprocVecEnv": make_case(
        observations=STATES, vec_env_options={"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
    ),
    "Wrapper: VecNormalize": make_case(wrap=add_normalizer),
    "Wrapper: VecFrameStack inside VecNormalize": make_case(wrap=lambda env: add_normalizer(VecFrameStack(env, 3))),
    "Wrapper: VecFrameStack outside VecNormalize": make_case(wrap=lambda env: VecFrameStack(add_normalizer(env), 3)),
}


def read_support_table():
    lines = (Path(__file__).parents[2] / "docs/support.md").read_text().replace("`", "").splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:]] for line in lines if line.startswith("| ")][1:]
    return {f"{row[0]}: {row[1]}": [{"yes": True, "no": False}[cell] for cell in row[2:6]] for row in rows}


def try_evaluate(policy, data, estimator):
    try:
        return ope.evaluate(policy, data, estimator, horizon=LENGTH, use_training_episodes=True)
    except NotApplicableError:
        return None


@pytest.fixture(autouse=True)
def shorten_fits(monkeypatch):
    """A constant reward needs no training, and a few simulated episodes show it."""
    train = heads.train_network
    monkeypatch.setattr(heads, "train_network", lambda *parts, **options: train(*parts, **options | {"max_steps": 10}))
    monkeypatch.setattr(model, "_PILOT_STEPS", 1)


def test_every_row_has_a_case():
    assert read_support_table().keys() == CASES.keys()


@pytest.mark.parametrize("name", CASES)
def test_the_support_table_matches_the_behavior(name, tmp_path):
    model = CASES[name]()
    if name.startswith("Buffer"):
        model.learn(80).save_replay_buffer(tmp_path / "buffer.pkl")
        is_exact = ope.load(tmp_path / "buffer.pkl").behavior is not None
        data = ope.load(tmp_path / "buffer.pkl", behavior=model)
    else:
        is_ars = isinstance(model, ARS)  # its training has no per-step probabilities
        data = collect(model, model.env, 20, seed=0) if is_ars else record_training(model, 80, tmp_path / "episodes")
        is_exact = data.behavior is not None and data.behavior.source == "exact"
    model.save(tmp_path / "model.zip")
    policy = ope.load_policy(
        tmp_path / "model.zip", deterministic=False, vec_normalize=model.get_vec_normalize_env() or False
    )
    model.env.close()

    weighted, *model_estimates = estimates = [try_evaluate(policy, data, item) for item in ("step_is", "model", "fqe")]
    assert [is_exact, *(estimate is not None for estimate in estimates)] == read_support_table()[name]
    if weighted:  # the checkpoint is the behavior policy, so every weight is 1
        assert weighted.diagnostics["effective_sample_size"] == pytest.approx(len(data), rel=1e-7)
        assert weighted.value == pytest.approx(LENGTH, rel=1e-4)
    assert [estimate.value for estimate in model_estimates if estimate] == pytest.approx(
        [LENGTH] * sum(map(bool, model_estimates))
    )
    if not all(model_estimates):
        assert try_evaluate(policy, data, "auto").value == pytest.approx(LENGTH, rel=1e-4)
