import copy
import pickle
from dataclasses import replace

import numpy as np
import pytest
from gymnasium import spaces

import sb3_ope as ope
from sb3_ope.common.segments import Ending, make_segments
from sb3_ope.data.behavior import Behavior
from sb3_ope.data.dataset import Dataset


def make_arrays():
    arrays = {"observations": np.ones((5, 1)), "actions": np.zeros(3, int), "rewards": np.ones(3)}
    arrays |= {"masks": np.ones((5, 2), bool), "segments": make_segments([1, 2], Ending.TERMINATED)}
    return arrays | {"cost": np.ones(3), "tariff": np.ones(5), "log_probs": -np.ones(3)}


def make_dataset(cost, tariff, log_probs, **arrays):
    return Dataset(
        **arrays,
        observation_space=spaces.Box(0, 1, (1,)),
        action_space=spaces.Discrete(2),
        behavior=Behavior(log_probs),
        signals={"cost": cost},
        context={"tariff": tariff},
    )


def list_arrays(data):
    names = ("observations", "actions", "rewards", "masks", "segments", "lengths", "first_steps", "rows", "times")
    return [
        *(getattr(data, name) for name in names),
        data.signals["cost"],
        data.context["tariff"],
        data.behavior.log_probs,
    ]


@pytest.mark.parametrize("pass_views", [False, True])
def test_the_callers_arrays_stay_writeable_and_cannot_change_the_dataset(pass_views):
    arrays = make_arrays()
    views = {name: np.broadcast_to(array, array.shape) for name, array in arrays.items()}  # read-only
    data = make_dataset(**views if pass_views else arrays)
    for array in arrays.values():
        array.view(np.uint8)[...] ^= 1
    for actual, expected in zip(list_arrays(data), list_arrays(make_dataset(**make_arrays())), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    "transform",
    [
        lambda data: data,
        lambda data: data.take(np.array([1, 0])),
        lambda data: ope.concatenate([data]),
        lambda data: data.select_signal("cost"),
        lambda data: pickle.loads(pickle.dumps(data, protocol=4)),
        lambda data: pickle.loads(pickle.dumps(data, protocol=5)),
        copy.deepcopy,
    ],
)
def test_no_array_or_mapping_can_be_modified(transform):
    original = make_dataset(**make_arrays())
    list_arrays(original)  # fills the cached properties
    data = transform(original)
    for array in [*list_arrays(data), data.segment_ids]:
        with pytest.raises(ValueError, match="read-only"):
            array[...] = 0
    for mapping in (data.signals, data.context):
        with pytest.raises(TypeError):
            mapping["cost"] = np.zeros(3)


def test_take_keeps_signals_and_context_with_their_steps():
    data = make_dataset(**make_arrays() | {"cost": np.array([1, 2, 3]), "tariff": np.arange(5)})
    selected = data.take(np.array([1, 0]), max_length=1)
    assert (selected.signals["cost"].tolist(), selected.context["tariff"].tolist()) == ([2, 1], [2, 3, 0, 1])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"signals": {"cost": np.ones(4)}}, r"signal 'cost' has shape \(4,\) for 3 steps"),
        ({"signals": {"cost": [0, 1, np.nan]}}, "signal 'cost' at episode 1, step 1 is NaN"),
        ({"signals": {"cost": ["a", "b", "c"]}}, "signal 'cost' is not numeric"),
        ({"signals": {"reward": np.ones(3)}}, "Rename that signal"),
        ({"context": {"tariff": np.ones(3)}}, "for 5 observations"),
        ({"context": {"tariff": [0, 0, np.inf, 0, 0]}}, "context 'tariff' at episode 1, step 0 is infinite"),
    ],
)
def test_invalid_signals_and_context_are_named(fields, message):
    with pytest.raises(ope.InputError, match=message):
        replace(make_dataset(**make_arrays()), **fields)
