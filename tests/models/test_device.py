"""The models on a fake GPU, which computes on the CPU but refuses what CUDA refuses."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

import sb3_ope as ope
from tests.problems import SteeringPolicy, sample_steering_episodes

CUDA = torch.device("cuda")
MIXED_DEVICE_FUNCTIONS = {"__getitem__", "__setitem__", "copy_", "new_tensor"}


class FakeGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def __torch_function__(self, function, _, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        arrays = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor | np.ndarray)]
        on_gpu = [hasattr(x, "on_gpu") for x in arrays]
        if function == torch.Tensor.device.__get__:
            return CUDA if on_gpu[0] else function(*args)
        if name == "to" and isinstance(args[1], torch.device):
            return self.mark_device(args[0].clone(), args[1] == CUDA)
        if name == "cpu":
            return args[0].clone()
        if any(on_gpu) and name in ("numpy", "__array__"):
            raise TypeError("can't convert a CUDA tensor to numpy")
        mixed = any(on_gpu) and any(x.ndim and not flag for x, flag in zip(arrays, on_gpu, strict=True))
        if mixed and not (name in MIXED_DEVICE_FUNCTIONS and on_gpu[0]):
            raise RuntimeError(f"{name} got tensors on two devices")
        moved = kwargs.get("device") == CUDA
        result = function(*args, **(kwargs | {"device": "cpu"} if moved else kwargs))
        return self.mark_device(result, moved or any(on_gpu))

    def mark_device(self, result, on_gpu):
        if on_gpu:
            self.calls += 1
            tree_map_only(torch.Tensor, lambda x: setattr(x, "on_gpu", True), result)
        return result


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(
        "sb3_ope.models.neural.model.get_device", lambda name: CUDA if name == "cuda" else torch.device("cpu")
    )
    return FakeGpu()


def test_the_fake_gpu_refuses_what_cuda_does(gpu):
    with gpu:
        gpu_result = torch.ones(3, device=CUDA) + 1
        with pytest.raises(TypeError):
            gpu_result.numpy()
        with pytest.raises(RuntimeError):
            gpu_result + torch.ones(3)


def test_a_dataset_with_flags_and_terminations_gives_the_cpus_result(gpu):
    def add_flag_and_termination(episode):
        length = rng.integers(3, 9)
        positions = episode["observations"][: length + 1]
        steps = {key: episode[key][:length] for key in ("actions", "rewards")}
        return steps | {"observations": {"x": positions, "flag": (positions[:, 0] > 0) * 1}, "terminated": length < 8}

    class ProportionalPolicy:
        def action_distribution(self, observations):
            return ope.Deterministic(-0.3 * observations["x"])

    rng = np.random.default_rng(0)
    data = ope.from_episodes(
        map(add_flag_and_termination, sample_steering_episodes(SteeringPolicy(0.6, std=0.5), 60, rng))
    )
    with gpu:
        gpu_result = ope.evaluate(ProportionalPolicy(), data, horizon=8, device="cuda")
    assert gpu.calls > 1000
    assert gpu_result.value == pytest.approx(ope.evaluate(ProportionalPolicy(), data, horizon=8, device="cpu").value)
