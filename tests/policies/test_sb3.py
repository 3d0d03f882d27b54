import json
import random

import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import ARS, QRDQN, TQC, TRPO, CrossQ
from scipy import stats
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.policies import BasePolicy

import sb3_ope as ope
from sb3_ope.common.spaces import to_batch
from sb3_ope.policies.fingerprint import get_policy_fingerprint
from sb3_ope.policies.sb3.serialization import decode_network, encode_network
from tests.readers.buffer_envs import CounterEnv, WanderingEnv, fill_buffer, make_tiny_model

VECTOR = spaces.Box(-2, 2, (3,), np.float32)
IMAGE = spaces.Box(0, 255, (36, 40, 3), np.uint8)
DISCRETE = spaces.Discrete(3)
BOX = spaces.Box(np.float32([0, -1]), np.float32([10, 0.5]))
OFF_POLICY_SETTINGS = {"learning_starts": 4, "batch_size": 4, "buffer_size": 20}
ON_POLICY_SETTINGS = {"n_steps": 8, "batch_size": 8}
CASES = {
    "DQN": (DQN, DISCRETE, OFF_POLICY_SETTINGS | {"exploration_final_eps": 0.3}),
    "QRDQN": (QRDQN, DISCRETE, OFF_POLICY_SETTINGS | {"exploration_final_eps": 0.3}),
    "PPO": (PPO, DISCRETE, ON_POLICY_SETTINGS),
    "PPO-box": (PPO, BOX, ON_POLICY_SETTINGS),
    "PPO-sde": (PPO, BOX, ON_POLICY_SETTINGS | {"use_sde": True}),
    "PPO-squashed": (
        PPO,
        BOX,
        ON_POLICY_SETTINGS | {"use_sde": True, "policy_kwargs": {"squash_output": True, "net_arch": [8]}},
    ),
    "A2C": (A2C, DISCRETE, {"policy_kwargs": {"activation_fn": torch.nn.ELU, "net_arch": {"pi": [4], "vf": [5]}}}),
    "TRPO": (TRPO, BOX, ON_POLICY_SETTINGS),
    "SAC": (SAC, BOX, OFF_POLICY_SETTINGS),
    "SAC-sde": (SAC, BOX, OFF_POLICY_SETTINGS | {"use_sde": True}),
    "TQC": (TQC, BOX, OFF_POLICY_SETTINGS),
    "CrossQ": (CrossQ, BOX, OFF_POLICY_SETTINGS),
    "TD3": (TD3, BOX, OFF_POLICY_SETTINGS),
    "DDPG": (DDPG, BOX, OFF_POLICY_SETTINGS),
    "ARS": (ARS, DISCRETE, {"n_delta": 2, "zero_policy": False}),
    "ARS-box": (ARS, BOX, {"n_delta": 2, "zero_policy": False}),
    "ARS-linear": (ARS, BOX, {"n_delta": 2, "zero_policy": False, "policy": "LinearPolicy", "policy_kwargs": {}}),
}
RNG = np.random.default_rng(0)
OBSERVATIONS = RNG.uniform(-2, 2, (50, 3)).astype(np.float32)


def make_untrained_model(algorithm, observation_space=VECTOR, action_space=DISCRETE, policy="MlpPolicy", **settings):
    return make_tiny_model(algorithm, WanderingEnv(observation_space, action_space), policy, **settings)


@pytest.fixture(scope="module", params=CASES)
def trained_model(request, tmp_path_factory):
    algorithm, action_space, settings = CASES[request.param]
    model = make_untrained_model(algorithm, VECTOR, action_space, **settings).learn(8)
    path = tmp_path_factory.mktemp("model") / "model.zip"
    model.save(path)
    return model, path


def test_loading_and_acting_preserve_the_model_and_the_random_generators(trained_model):
    model, path = trained_model
    model.policy.set_training_mode(True)
    weights = {name: weight.clone() for name, weight in model.policy.state_dict().items()}
    random.seed(1), np.random.seed(1), torch.manual_seed(1)  # noqa: NPY002
    expected = random.random(), np.random.rand(), torch.rand(1)  # noqa: NPY002
    random.seed(1), np.random.seed(1), torch.manual_seed(1)  # noqa: NPY002
    for source in (model, path):
        for deterministic in (True, False):
            ope.load_policy(source, deterministic=deterministic).action_distribution(OBSERVATIONS)
    assert (random.random(), np.random.rand(), torch.rand(1)) == expected  # noqa: NPY002
    assert model.policy.training
    assert all(torch.equal(weight, weights[name]) for name, weight in model.policy.state_dict().items())


def test_the_deterministic_form_matches_predict(trained_model):
    model, path = trained_model
    model.policy.set_training_mode(True)
    policies = [ope.load_policy(source) for source in (model, model.policy, path, str(path.with_suffix("")))]
    for policy in policies:
        actions = policy.action_distribution(OBSERVATIONS).sample(RNG)
        np.testing.assert_array_equal(actions, model.predict(OBSERVATIONS, deterministic=True)[0])
        assert (policy.observation_space, policy.action_space) == (VECTOR, model.action_space)
    assert [policy.name for policy in policies[::2]] == [type(model).__name__, "model.zip"]
    assert [policy.step for policy in policies] == [model.num_timesteps, None, *[model.num_timesteps] * 2]


def test_a_model_its_checkpoint_and_its_serialized_form_share_a_fingerprint(trained_model):
    model, path = trained_model
    for deterministic in (True, False):
        policy, arrays = ope.load_policy(model, deterministic=deterministic), {}
        decoded = decode_network(json.loads(json.dumps(encode_network(policy, arrays, "key"))), arrays, "key")
        expected = get_policy_fingerprint(policy)
        assert get_policy_fingerprint(ope.load_policy(path, deterministic=deterministic)) == expected != 0
        assert get_policy_fingerprint(decoded) == expected


def test_the_stochastic_form_matches_the_distribution_of_predict(trained_model):
    model, path = trained_model
    batch = np.repeat(OBSERVATIONS[:1], 1000, axis=0)
    model.set_random_seed(0)
    if model.use_sde:
        model.policy.reset_noise(len(batch))
    if hasattr(model, "exploration_rate"):  # one exploration draw for each call
        samples = np.array([model.predict(row)[0] for row in batch])
    else:
        samples = model.predict(batch)[0]
    for source in (model, path):
        distribution = ope.load_policy(source, deterministic=False).action_distribution(batch)
        if isinstance(model, ARS) and model.action_space == DISCRETE:
            assert distribution.probs[np.arange(1000), samples].min() == 1
        elif model.action_space == DISCRETE:
            assert stats.chisquare(np.bincount(samples, minlength=3), 1000 * distribution.probs[0]).pvalue > 1e-3
        else:
            assert stats.ks_2samp(samples, distribution.sample(np.random.default_rng(0))).pvalue.min() > 1e-3


def test_dqn_is_epsilon_greedy_and_not_a_softmax():
    model = make_untrained_model(DQN, action_space=spaces.Discrete(2))
    model.exploration_rate = 0.1

    def compute_probs(q_values, source=model, **options):
        model.q_net.q_net[-1].weight.data.zero_()
        model.q_net.q_net[-1].bias.data = torch.tensor(q_values)
        return ope.load_policy(source, **options).action_distribution(OBSERVATIONS[:1]).probs[0]

    np.testing.assert_allclose(compute_probs([1.0, 2.0], deterministic=False), [0.05, 0.95])
    assert compute_probs([1.0, 2.0]).tolist() == [0, 1]
    assert compute_probs([2.0, 2.0]).tolist() == [1, 0]
    assert compute_probs([1.0, 2.0], model.policy, deterministic=False).tolist() == [0, 1]
    assert "never explores" in ope.load_policy(model.policy, deterministic=False).notes[0]


@pytest.mark.parametrize("action_space", [DISCRETE, spaces.Box(-9, 9, (2,))])
def test_ppo_matches_its_own_evaluate_actions(action_space):
    model = make_untrained_model(PPO, action_space=action_space)
    model.policy.action_net.weight.data *= 100
    actions = model.predict(OBSERVATIONS)[0]
    expected = model.policy.evaluate_actions(torch.tensor(OBSERVATIONS), torch.tensor(actions))[1].detach()
    distribution = ope.load_policy(model, deterministic=False).action_distribution(OBSERVATIONS)
    np.testing.assert_allclose(distribution.log_prob(actions), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("space", "policy"),
    [
        (spaces.Discrete(5), "MlpPolicy"),
        (spaces.MultiDiscrete([2, 4]), "MlpPolicy"),
        (spaces.MultiBinary(3), "MlpPolicy"),
        (IMAGE, "CnnPolicy"),
        (spaces.Dict([("z", VECTOR), ("image", IMAGE), ("a", spaces.Discrete(4))]), "MultiInputPolicy"),
    ],
)
def test_every_kind_of_observation_reaches_the_network_as_in_predict(space, policy, tmp_path):
    model = make_untrained_model(SAC, space, BOX, policy, buffer_size=10).learn(6)
    model.save(tmp_path / "model")
    rows = [space.sample() for _ in range(4)]  # images are channel-last here, and channel-first in the buffer
    expected = [model.predict(row, deterministic=True)[0] for row in rows]
    target = ope.load_policy(tmp_path / "model")
    np.testing.assert_allclose(target.action_distribution(to_batch(rows)).actions, expected, atol=1e-5)
    target.bind_dataset(ope.from_replay_buffer(model.replay_buffer))
    episode = {"observations": rows, "actions": expected[:3], "rewards": [0, 0, 0]}
    target.bind_dataset(ope.from_episodes([episode], observation_space=space, action_space=BOX))


def test_a_batch_of_several_chunks_keeps_its_order():
    model = make_untrained_model(SAC, action_space=BOX)
    batch = RNG.uniform(-2, 2, (20_000, 3))
    actions = ope.load_policy(model).action_distribution(batch).actions
    np.testing.assert_allclose(actions, model.predict(batch, deterministic=True)[0], atol=1e-5)


def test_the_policy_is_frozen_and_records_its_training_point():
    model = make_untrained_model(SAC, action_space=BOX, **OFF_POLICY_SETTINGS)
    assert ope.load_policy(model).training_points == ()
    policy, first_run = ope.load_policy(model.learn(5)), model.start_time
    before = model.predict(OBSERVATIONS, deterministic=True)[0]
    model.learn(5, reset_num_timesteps=False)
    assert not np.array_equal(model.predict(OBSERVATIONS, deterministic=True)[0], before)
    np.testing.assert_array_equal(policy.action_distribution(OBSERVATIONS).actions, before)
    assert policy.training_points == ((first_run, 5, False),)
    assert ope.load_policy(model).training_points == ((model.start_time, 10, True),)


def test_a_collapsed_gaussian_is_clamped_as_in_sb3_and_flagged():
    model = make_untrained_model(SAC, action_space=BOX).learn(3)
    model.actor.log_std.bias.data -= 100
    policy = ope.load_policy(model, deterministic=False)
    np.testing.assert_allclose(policy.action_distribution(OBSERVATIONS).std, np.exp(-20), rtol=1e-5)
    bound_policy = policy.bind_dataset(ope.from_replay_buffer(model.replay_buffer))
    assert "nearly deterministic" in bound_policy.notes[0]


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        (PPO, {"action_space": spaces.MultiDiscrete([2, 2], start=[0, 1])}, "does not start at 0"),
        (PPO, {"action_space": spaces.Box(0, 5, (1,), np.int64)}, "integer Box"),
        (DQN, {"action_space": spaces.Discrete(2, start=1)}, "does not start at 0"),
    ],
)
def test_unsupported_models_are_refused_live_and_saved(algorithm, settings, message, tmp_path):
    model = make_untrained_model(algorithm, **settings)
    model.save(tmp_path / "model")
    for source in (model, tmp_path / "model"):
        with pytest.raises(ope.InputError, match=message):
            ope.load_policy(source)


def test_overridden_action_methods_are_rejected():
    class ConstantDQN(DQN):
        def predict(self, observation, *_, **__):
            return np.zeros(len(observation), int), None

    class UnknownPolicy(BasePolicy):
        def _predict(self, observation, deterministic=False):
            return observation

    class InvertedPolicy(PPO.policy_aliases["MlpPolicy"]):
        def _predict(self, observation, deterministic=False):
            return 2 - super()._predict(observation, deterministic)

    with pytest.raises(ope.InputError, match="ConstantDQN overrides predict"):
        ope.load_policy(make_untrained_model(ConstantDQN))
    model = make_untrained_model(PPO, policy=InvertedPolicy)
    actions = ope.load_policy(model).action_distribution(OBSERVATIONS).sample(RNG)
    np.testing.assert_array_equal(actions, model.predict(OBSERVATIONS, deterministic=True)[0])
    with pytest.raises(ope.InputError, match="its own way"):
        ope.load_policy(model, deterministic=False)
    with pytest.raises(ope.InputError, match="not a supported kind"):
        ope.load_policy(UnknownPolicy(VECTOR, DISCRETE))
    with pytest.raises(ope.InputError, match="not an SB3 model"):
        ope.load_policy(torch.nn.Linear(1, 1))


def test_diverged_weights_are_refused():
    model = make_untrained_model(DQN)
    model.q_net.q_net[0].bias.data[0] = np.nan
    with pytest.raises(ope.InputError, match="diverged"):
        ope.load_policy(model)


@pytest.mark.parametrize(
    ("algorithm", "observation_space", "action_space", "logged_actions", "message"),
    [
        (DQN, spaces.Box(0, 1, (4,)), DISCRETE, DISCRETE, "observation space"),
        (DQN, spaces.MultiBinary(3), DISCRETE, DISCRETE, "observation space"),
        (DQN, VECTOR, DISCRETE, spaces.Discrete(2), "action space"),
        (SAC, VECTOR, BOX, DISCRETE, "action space"),
        (SAC, VECTOR, BOX, spaces.Box(-1, 1, (2,)), "action space"),
    ],
)
def test_mismatched_spaces_are_refused(algorithm, observation_space, action_space, logged_actions, message):
    behavior_algorithm = SAC if isinstance(logged_actions, spaces.Box) else DQN
    data = ope.from_replay_buffer(
        fill_buffer(CounterEnv(action_space=logged_actions), 3, behavior_algorithm).replay_buffer
    )
    with pytest.raises(ope.InputError, match=f"{message}.*same env"):
        ope.load_policy(make_untrained_model(algorithm, observation_space, action_space)).bind_dataset(data)


def test_inferred_spaces_need_only_fit_inside_the_policys():
    def make_dataset(states, actions):
        return ope.from_episodes([{"observations": states, "actions": actions, "rewards": [0]}])

    policy = ope.load_policy(make_untrained_model(DQN, spaces.Discrete(5)))
    policy.bind_dataset(make_dataset([0, 2], [1]))
    for invalid_data in (make_dataset([0, 5], [1]), make_dataset([0, 2], [3]), make_dataset([[0.5, 1], [1, 1]], [1])):
        with pytest.raises(ope.InputError, match=r"not in Discrete|same env"):
            policy.bind_dataset(invalid_data)


def test_other_observation_bounds_are_noted():
    policy = ope.load_policy(make_untrained_model(DQN, action_space=spaces.Discrete(2)))
    bound_policy = policy.bind_dataset(ope.from_replay_buffer(fill_buffer(CounterEnv(), 3).replay_buffer))
    assert "other bounds" in bound_policy.notes[0]
    assert policy.notes == ()
