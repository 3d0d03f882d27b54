"""Spaces, paths and compiled networks that SB3 accepts, against its own predict."""

import io

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import A2C, DQN

import sb3_ope as ope
from sb3_ope.common.spaces import to_batch
from sb3_ope.policies.adapt import adapt_policy
from sb3_ope.policies.fingerprint import get_policy_fingerprint
from sb3_ope.policies.sb3.serialization import decode_network, encode_network
from sb3_ope.sb3_files.run_directory import find_checkpoints, find_dataset_path
from tests.policies.test_sb3 import BOX, DISCRETE, OBSERVATIONS, VECTOR, make_untrained_model
from tests.policies.test_sb3_context import randomize_weights
from tests.policies.test_sb3_files import assert_same_actions

APPLE_DOUBLE = b"\x00\x05\x16\x07\x00\x02\x00\x00Mac OS X" + bytes(160)
OBSERVATION_SPACES = [
    spaces.Box(-1, 1, (2, 3), np.float64),
    spaces.Box(-1, 1, (1,), np.float16),
    spaces.Box(0, 9, (2,), np.int32),
    spaces.Box(0, 1, (3,), np.bool_),
    spaces.Box(0, 255, (3, 5, 5), np.uint8),
    spaces.Box(0, 255, (5, 6, 1), np.uint8),
    spaces.Discrete(4, dtype=np.int32),
    spaces.MultiDiscrete([2, 3], dtype=np.uint8),
    spaces.MultiBinary((2, 3)),
    spaces.Dict([("z", VECTOR), ("a", VECTOR)]),
    spaces.Dict([("z", spaces.MultiBinary(2)), ("m", spaces.Discrete(1)), ("a", spaces.MultiDiscrete([3]))]),
]
ACTION_SPACES = [
    spaces.Box(-1, 1, (2, 2)),
    spaces.Box(-1, 1, (1,), np.float64),
    spaces.Box(-1, 1, ()),
    spaces.Discrete(1),
    spaces.Discrete(3, dtype=np.int32),
    spaces.MultiDiscrete([3], dtype=np.int32),
    spaces.MultiBinary(1),
]


@pytest.fixture(scope="module")
def model():
    return randomize_weights(make_untrained_model(A2C, action_space=BOX))


@pytest.mark.parametrize(
    ("observation_space", "action_space"),
    [(space, BOX) for space in OBSERVATION_SPACES] + [(VECTOR, space) for space in ACTION_SPACES],
    ids=str,
)
def test_each_space_gives_the_actions_of_predict(observation_space, action_space, tmp_path):
    name = "MultiInputPolicy" if isinstance(observation_space, spaces.Dict) else "MlpPolicy"
    model = randomize_weights(make_untrained_model(A2C, observation_space, action_space, name))
    model.save(tmp_path / "model")
    observation_space.seed(0)
    observations = [observation_space.sample() for _ in range(9)]
    expected = np.array([model.predict(observation, deterministic=True)[0] for observation in observations[:-1]])
    episode = {"observations": observations, "actions": expected, "rewards": np.zeros(8)}
    data = ope.from_episodes([episode], observation_space=observation_space, action_space=action_space)
    live, arrays = ope.load_policy(model), {}
    decoded = decode_network(encode_network(live, arrays, "key"), arrays, "key")
    for policy in (live, ope.load_policy(tmp_path / "model"), decoded):
        assert get_policy_fingerprint(policy) == get_policy_fingerprint(live)
        assert policy.action_space == action_space
        for distribution in (
            policy.bind_dataset(data).compute_logged_distribution(data, data.rows),
            policy.action_distribution(to_batch(observations[:-1])),
        ):
            actions = distribution.sample(np.random.default_rng(0))
            np.testing.assert_allclose(actions.reshape(expected.shape), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["model", "model.zip", "ppo_lr0.001", "v1.2/model", "my model [1]"])
def test_a_checkpoint_loads_under_the_name_that_saved_it(model, name, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / name).parent.mkdir(exist_ok=True)
    model.save(tmp_path / name)
    for source in (tmp_path / name, str(tmp_path / name), f"~/{name}", *find_checkpoints("~")):
        assert_same_actions(model, adapt_policy(source))


def test_a_checkpoint_loads_from_a_file_object(model, tmp_path):
    model.save(buffer := io.BytesIO())
    model.save(tmp_path / "model")
    assert_same_actions(model, adapt_policy(buffer))
    with (tmp_path / "model.zip").open("rb") as file:
        assert_same_actions(model, policy := adapt_policy(file))
        assert (policy.name, file.closed, buffer.closed) == ("model.zip", False, False)


def test_a_run_directory_lists_dotted_names_and_skips_other_files(model, tmp_path):
    for name in ("ppo_default", "ppo_lr0.001"):
        model.save(tmp_path / name)
    model.policy.save(tmp_path / "policy.pth")
    make_untrained_model(DQN).learn(3).save_replay_buffer(tmp_path / "buffer_lr0.001")
    for name in ("._ppo_default.zip", "._replay_buffer.pkl", "._a.ope.parquet", "._vecnormalize.pkl"):
        (tmp_path / name).write_bytes(APPLE_DOUBLE)
    (tmp_path / "buffer_notes.txt").write_text("notes")
    assert [path.name for path in find_checkpoints(tmp_path)] == ["ppo_default.zip", "ppo_lr0.001"]
    assert find_dataset_path(tmp_path).name == "buffer_lr0.001"


@pytest.mark.parametrize("attribute", ["policy", "mlp_extractor", None])
def test_a_compiled_network_loads_live_and_saved(attribute, tmp_path):
    model = randomize_weights(make_untrained_model(A2C, action_space=DISCRETE))
    expected = model.predict(OBSERVATIONS, deterministic=True)[0], get_policy_fingerprint(ope.load_policy(model))
    if attribute is None:
        model.policy.compile(backend="eager")
    else:
        owner = model if attribute == "policy" else model.policy
        setattr(owner, attribute, torch.compile(getattr(owner, attribute), backend="eager"))
    model.save(tmp_path / "model")
    for source in (model, model.policy, tmp_path / "model"):
        policy = adapt_policy(source)
        np.testing.assert_array_equal(policy.action_distribution(OBSERVATIONS).probs.argmax(axis=1), expected[0])
        assert get_policy_fingerprint(policy) == expected[1]


def test_the_device_reaches_every_network_and_leaves_the_original(model):
    policy = ope.load_policy(model)
    mixture = adapt_policy(ope.MixturePolicy(model, policy), device="meta")
    assert [component.network.module.device.type for component in mixture.list_components()] == ["meta", "meta"]
    assert (model.policy.device.type, policy.network.module.device.type) == ("cpu", "cpu")
    assert adapt_policy(policy, device="cpu") is policy
