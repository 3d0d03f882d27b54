import numpy as np
import pytest
from gymnasium import spaces

import sb3_ope as ope

EPISODE = {"observations": [0, 1, 2, 3], "actions": [0, 1, 0], "rewards": [1, 1, 1]}


def test_signals_context_clusters_and_seeds_are_read():
    data = ope.from_episodes(
        EPISODE | {"signals": {"cost": cost, "is_success": success}, "context": {"tariff": tariff}} | fields
        for cost, success, tariff, fields in [
            ([1, 0, 2], True, [5, 6, 7, 8], {"cluster": "north", "reset_seed": 4}),
            (9, [0, 1, 1], [5, 6, 7], {"cluster": "south", "reset_seed": 2**63 + 5}),
            (np.ones((3, 1)), [0, 1, 0], 3, {"cluster": "north"}),
        ]
    )
    assert data.signals["cost"].tolist() == [1, 0, 2, 0, 0, 9, 1, 1, 1]
    assert data.signals["is_success"].tolist() == [0, 0, 1, 0, 0, 1, 0, 0, 0]
    assert data.context["tariff"].tolist() == [5, 6, 7, 8, 5, 6, 7, 7, 3, 3, 3, 3]
    assert data.segments["reset_seed"].tolist() == [4, 5, -1]
    assert data.cluster_ids[0] == data.cluster_ids[2] != data.cluster_ids[1]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"signals": {"cost": 1}}, r"Episode 0 has no signals\['cost'\], but others do"),
        ({"signals": {"cost": [1, 2]}}, r"signals\['cost'\] of episode 1 has shape \(2,\) for 3 steps"),
        ({"signals": [1, 2, 3]}, "Pass a dict"),
        ({"context": {"tariff": "night"}}, r"context\['tariff'\] of episode 1 is not numeric"),
        ({"reset_seed": 0.5}, "reset_seed of episode 1 is 0.5"),
        ({"cluster": [1, 1, 1]}, "one string or number"),
        ({"observations": [{"goal": {"x": 0}}] * 4}, "'goal' holds a nested Dict"),
        ({"observations": {"goal": {"x": [0] * 4}}}, "'goal' holds a nested Dict"),
        ({"observations": {"x": [0] * 4, "y": [0]}}, r"\[1, 4\] rows"),
    ],
)
def test_invalid_fields_are_named(fields, message):
    with pytest.raises(ope.InputError, match=message):
        ope.from_episodes([EPISODE, EPISODE | fields])


def test_discrete_spaces_of_different_dtypes_can_be_pooled(tmp_path):
    for dtype in (np.int32, np.int64):
        ope.from_episodes([EPISODE], action_space=spaces.Discrete(2, dtype=dtype)).save(tmp_path)
    assert len(ope.load(tmp_path)) == 2
