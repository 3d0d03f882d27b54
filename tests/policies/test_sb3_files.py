import base64
import io
import json
import pickle
import zipfile

import numpy as np
import pytest
import torch
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.torch_layers import FlattenExtractor

import sb3_ope as ope
from tests.policies.test_sb3 import BOX, OBSERVATIONS, make_untrained_model
from tests.readers.test_load import DirectoryCreatingPayload


class NegatingExtractor(FlattenExtractor):
    def forward(self, observations):
        return -observations


@pytest.fixture(scope="module")
def model():
    return make_untrained_model(PPO, action_space=BOX)


def serialize_field(value):
    return {":serialized:": base64.b64encode(value if isinstance(value, bytes) else pickle.dumps(value)).decode()}


def save_edited_checkpoint(model, path, weights=None, *, is_legacy=False, **fields):
    """A checkpoint with some of its saved fields replaced."""
    model.save(original := io.BytesIO())
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data", json.dumps(json.loads(source.read("data")) | fields))
        torch.save(weights, content := io.BytesIO(), _use_new_zipfile_serialization=not is_legacy)
        archive.writestr("policy.pth", source.read("policy.pth") if weights is None else content.getvalue())
    return path


def assert_same_actions(model, policy):
    np.testing.assert_array_equal(
        policy.action_distribution(OBSERVATIONS).actions, model.predict(OBSERVATIONS, deterministic=True)[0]
    )


def test_no_code_in_a_checkpoint_runs(model, tmp_path):
    payload = DirectoryCreatingPayload(tmp_path / "ran")
    unused = save_edited_checkpoint(
        model, tmp_path / "unused.zip", lr_schedule=serialize_field(payload), action_noise=serialize_field(payload)
    )
    assert_same_actions(model, ope.load_policy(unused))
    for changes in (
        {"policy_class": serialize_field(payload)},
        {"policy_kwargs": serialize_field({"activation_fn": payload})},
        {"observation_space": serialize_field(payload)},
        {"weights": {"log_std": payload}},
        {"weights": {"log_std": payload}, "is_legacy": True},
    ):
        with pytest.raises(ope.InputError, match=r"mkdir|Weights only"):
            ope.load_policy(save_edited_checkpoint(model, tmp_path / "needed.zip", **changes))
    assert not payload.path.exists()


def test_custom_classes_are_named_and_load_once_trusted(tmp_path):
    class Local(torch.nn.Tanh):  # saved by value, like a class in a training script
        pass

    settings = {"features_extractor_class": NegatingExtractor, "activation_fn": Local}
    model = make_untrained_model(PPO, action_space=BOX, policy_kwargs=settings)
    model.save(tmp_path / "model")
    with pytest.raises(ope.InputError, match=r"Local, .*NegatingExtractor.*trust=True"):
        ope.load_policy(tmp_path / "model")
    assert_same_actions(model, ope.load_policy(tmp_path / "model", trust=True))
    assert_same_actions(model, ope.load_policy(model))


def test_a_custom_optimizer_or_schedule_needs_no_trust(tmp_path):
    class Optimizer(torch.optim.SGD):
        pass

    model = make_untrained_model(
        PPO, action_space=BOX, learning_rate=lambda x: x, policy_kwargs={"optimizer_class": Optimizer}
    )
    model.save(tmp_path / "model")
    assert_same_actions(model, ope.load_policy(tmp_path / "model"))


def test_no_replay_buffer_is_built(tmp_path, monkeypatch):
    make_untrained_model(DQN).learn(3).save(tmp_path / "model")
    monkeypatch.delattr(BaseBuffer, "__init__")
    assert ope.load_policy(tmp_path / "model").step == 3


def test_weights_in_the_format_before_pytorch_1_6_load(model, tmp_path):
    weights = model.policy.state_dict()
    matrix = weights["action_net.weight"]
    weights["action_net.weight"] = torch.cat([matrix.T, matrix.T])[len(matrix.T) :].T  # an offset and strides
    path = save_edited_checkpoint(model, tmp_path / "legacy.zip", weights, is_legacy=True)
    assert_same_actions(model, ope.load_policy(path))


def test_a_checkpoint_saved_with_gym_loads(model, tmp_path):
    def serialize_as_gym(space):
        content = pickle.dumps(space, 3).replace(b"gymnasium.", b"gym.").replace(b"numpy._core.", b"numpy.core.")
        assert b"cgym.spaces.box" in content
        return serialize_field(content)

    path = save_edited_checkpoint(
        model,
        tmp_path / "old.zip",
        observation_space=serialize_as_gym(model.observation_space),
        action_space=serialize_as_gym(model.action_space),
        start_time=1614621403.5,
        policy_kwargs=serialize_field({"net_arch": [{"pi": [8], "vf": [8]}], "device": torch.device("cpu")}),
    )
    policy = ope.load_policy(path)
    assert_same_actions(model, policy)
    assert policy.training_points[0].run == pytest.approx(1614621403.5e9)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"policy_kwargs": {"net_arch": [10**6, 10**6]}}, "claims a network larger"),
        ({"policy_kwargs": {"net_arch": [4]}}, "cannot be rebuilt"),
        ({"policy_kwargs": {"net_arch": [8, 8]}}, "do not fit its settings"),
        ({"policy_kwargs": {"no_such_option": 1}}, "no_such_option"),
        ({"policy_class": None}, "cannot be rebuilt"),
        ({"action_space": serialize_field(b"\x80\x04cut")}, "damaged"),
    ],
)
def test_inconsistent_checkpoints_are_refused(model, tmp_path, changes, message):
    with pytest.raises(ope.InputError, match=message):
        ope.load_policy(save_edited_checkpoint(model, tmp_path / "model.zip", **changes))


def test_files_that_are_not_checkpoints_are_rejected(model, tmp_path):
    model.save(tmp_path / "intact.zip")
    (tmp_path / "truncated.zip").write_bytes((tmp_path / "intact.zip").read_bytes()[:3000])
    model.policy.save(tmp_path / "policy.pth")
    with zipfile.ZipFile(tmp_path / "oversized.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data", bytes(2**22))
    messages = {
        "absent": "not exist",
        "truncated": "cut short",
        "policy.pth": "model.save",
        "oversized": "absurd",
        "": "is a directory",
    }
    for name, message in messages.items():
        with pytest.raises(ope.InputError, match=message):
            ope.load_policy(tmp_path / name)
