"""The traces that a vector env's automatic reset leaves in a table.

Under same-step autoreset (SB3's VecEnv), an episode's last next_obs is the next episode's first observation.
Under next-step autoreset (Gymnasium's default), an extra row follows each ending. It holds the final observation, an
ignored action and reward 0, and it looks like the first step of the next episode.
"""

import numpy as np
import pandas as pd

from sb3_ope.common.errors import InputError
from sb3_ope.common.segments import Ending, argsort_chronologically
from sb3_ope.common.spaces import flatten_batch
from sb3_ope.readers.table.episodes import EpisodeLayout

# Heuristics, which trade false alarms against missed detections. benchmarks/table_autoreset.py measures both.
_MIN_MATCH_COUNT = 3
_MIN_RESET_ROW_COUNT = 10
# If only the envs' first episodes have a reward or an ending in their first row, that is chance in at most 1 / (e n)
# of the tables with n episodes, which is under 1% from here on.
_MIN_DISTINCT_START_COUNT = 40
_MAX_CHANCE_PROBABILITY = 1e-6
_MIN_NONZERO_REWARD_SHARE = 0.9
_MIN_DISTANCE_RATIO = 4  # squared, so twice as far


def has_same_step_resets(layout: EpisodeLayout, observations: np.ndarray, next_observations: np.ndarray) -> bool:
    """Whether final observations equal start observations too often for chance. Both arrays are [N, D]."""
    has_ended, starts = layout.segments["ending"] != Ending.OPEN, observations[layout.first_rows]
    start_hashes, final_hashes = _hash_rows(starts), _hash_rows(next_observations[layout.last_rows])
    is_match = final_hashes.isin(start_hashes)
    match_count = (is_match & (final_hashes != start_hashes)).sum()
    if match_count >= max(len(starts) / 2, _MIN_MATCH_COUNT) and start_hashes.is_unique and (starts % 1).any():
        return True  # continuous start states do not recur by chance
    if not is_match[has_ended].all() or len(observations) == len(starts):
        return False
    chance = _hash_rows(np.delete(observations, layout.first_rows, axis=0)).isin(start_hashes).mean()
    return bool(max(chance, 1 / len(observations)) ** has_ended.sum() < _MAX_CHANCE_PROBABILITY)


def find_reset_rows(layout: EpisodeLayout, is_declared: bool) -> np.ndarray:
    """The indices in ``layout.table`` of the extra rows of next-step autoreset.

    :param is_declared: the user states that mode. Otherwise the table must show it.
    """
    table, segments, first_rows = layout.table, layout.segments, layout.first_rows
    rewards = table.read_scalars(table.roles["reward"][0])
    is_candidate = (rewards[first_rows] == 0) & segments["has_start"] & ~_find_initial_episodes(layout)
    is_candidate &= (segments["length"] > 1) | (segments["ending"] == Ending.OPEN) | is_declared
    if not is_declared and is_candidate.sum() < max(_MIN_RESET_ROW_COUNT, len(segments) / 2):
        return first_rows[:0]

    def read_observations(role: str, rows: np.ndarray) -> np.ndarray:
        return flatten_batch(table.select_rows(rows).read_batch(table.roles[role], is_optional=True))

    starts = read_observations("obs", first_rows)
    has_finals = "next_obs" in table.roles
    has_finals = has_finals and np.isfinite(finals := read_observations("next_obs", layout.last_rows)).all()
    if has_finals:
        is_candidate &= _hash_rows(starts).isin(_hash_rows(finals)).to_numpy()
    if is_declared:
        return first_rows[is_candidate]

    # Only each env's first episode lacks the extra row.
    is_initial = ~is_candidate & segments["has_start"]
    is_testable = is_candidate & (segments["length"] > 1)
    if not is_initial.any() or is_testable.sum() < max(_MIN_RESET_ROW_COUNT, is_initial.sum()):
        return first_rows[:0]
    second_observations = read_observations("obs", first_rows[is_testable] + 1)
    # That the starts are among the final observations is evidence only if they vary.
    start_count = _hash_rows(starts).nunique() if has_finals else 0
    has_first_outcome = (rewards[first_rows] != 0) | (segments["length"] == 1)
    has_evidence = (
        _has_extra_step(layout, is_testable, is_initial)
        or _has_missing_reward(rewards, first_rows, is_initial)
        or _has_late_start(starts[is_initial], starts[is_testable], second_observations)
        or (start_count >= _MIN_DISTINCT_START_COUNT and has_first_outcome[is_initial].any())
    )
    if not has_evidence or not _are_initial_episodes(layout, is_initial):
        return first_rows[:0]
    if start_count < 2:
        raise InputError(
            f"The table appears to be written under a vector env's next-step autoreset: the first row of "
            f"{table.select_rows(first_rows[is_candidate][:1]).describe_row([True])}, like that of most episodes, has "
            "reward 0 and seems to hold the previous episode's final observation. Pass autoreset='next_step' "
            "(--autoreset) to remove those rows, or autoreset='disabled' if they are real steps."
        )
    return first_rows[is_candidate]


def _hash_rows(rows: np.ndarray) -> pd.Series:
    return pd.util.hash_pandas_object(pd.DataFrame(rows), index=False, categorize=False)


def _find_initial_episodes(layout: EpisodeLayout) -> np.ndarray:
    """[M], the episodes that no ending precedes: in the order of the rows, or within their env or run."""
    table, chronological = layout.table, argsort_chronologically(layout.segments)
    group_columns = table.roles["episode"][:-1] if "episode" in table.roles else table.roles.get("cluster", [])
    groups = table.select_rows(layout.first_rows).rank_groups(group_columns) if group_columns else 0 * chronological
    is_initial = np.zeros(len(chronological), bool)
    is_initial[chronological[np.unique(groups[chronological], return_index=True)[1]]] = True
    first_positions = layout.order[layout.first_rows]
    is_in_step_order = (np.diff(layout.order) > 0)[~layout.is_last_row[:-1]].all()
    if is_in_step_order and is_initial[first_positions.argmin()]:
        is_initial |= first_positions < layout.order[layout.last_rows].min()
    return is_initial


def _are_initial_episodes(layout: EpisodeLayout, is_initial: np.ndarray) -> bool:
    """Whether these can be the envs' first episodes: known as such, the earliest ones, or after an unfinished one."""
    order = argsort_chronologically(layout.segments)
    is_possible = _find_initial_episodes(layout)[order] | np.logical_and.accumulate(is_initial[order])
    is_possible |= np.roll(layout.segments["ending"][order] == Ending.OPEN, 1)
    return bool(is_possible[is_initial[order]].all())


def _has_extra_step(layout: EpisodeLayout, is_candidate: np.ndarray, is_initial: np.ndarray) -> bool:
    """Whether the later episodes time out exactly one step after the time limit, and the initial ones do not."""
    lengths, endings = layout.segments["length"], layout.segments["ending"]
    limit = layout.horizon or lengths[is_initial & (endings == Ending.TRUNCATED)].max(initial=0)
    longest = lengths[is_candidate].max()
    return bool(lengths[is_initial].max() <= limit == longest - 1 and (lengths == longest).sum() >= _MIN_MATCH_COUNT)


def _has_missing_reward(rewards: np.ndarray, first_rows: np.ndarray, is_initial: np.ndarray) -> bool:
    """Whether reward 0 is rare, except in the first rows of the later episodes."""
    return bool(
        rewards[first_rows[is_initial]].all()
        and (np.delete(rewards, first_rows) != 0).mean() > _MIN_NONZERO_REWARD_SHARE
    )


def _has_late_start(true_starts: np.ndarray, first_observations: np.ndarray, second_observations: np.ndarray) -> bool:
    """Whether the initial episodes start like the second rows of the later ones, and unlike their first rows."""
    true_hashes, first_hashes = _hash_rows(true_starts), _hash_rows(first_observations)
    is_discrete = first_hashes.nunique() <= len(first_hashes) / _MIN_RESET_ROW_COUNT
    if is_discrete and (~true_hashes.isin(first_hashes) & true_hashes.isin(_hash_rows(second_observations))).all():
        return True
    center, scale = second_observations.mean(axis=0), np.vstack([first_observations, second_observations]).std(axis=0)
    true_distances, first_distances, second_distances = (
        (((points - center) / np.where(scale > 0, scale, 1)) ** 2).sum(axis=1)
        for points in (true_starts, first_observations, second_observations)
    )
    typical_distance = max(np.median(true_distances), np.median(second_distances))
    return bool(np.quantile(first_distances, 0.1) > _MIN_DISTANCE_RATIO * typical_distance)
