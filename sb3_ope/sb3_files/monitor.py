"""Compare a replay buffer's returns with those that ``Monitor`` reported to the model that filled it.

``evaluate_policy`` reports Monitor's returns. A buffer holds the rewards after every wrapper, and nothing that
identifies its run. A mismatch is therefore an error only if other evidence shows that both are from the same run.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, Self

import numpy as np

from sb3_ope.common.errors import InputError
from sb3_ope.common.ragged import compute_offsets
from sb3_ope.common.segments import Ending
from sb3_ope.common.spaces import flatten_batch, to_batch
from sb3_ope.data.dataset import Dataset
from sb3_ope.sb3_files.model_zip import SavedAttributes

# A buffer rounds rewards to float32 and VecMonitor sums them in float32: 1e-7 for each of up to 1,000 steps.
_RELATIVE_TOLERANCE = 1e-4
_ABSOLUTE_TOLERANCE = 1e-5  # Monitor rounds returns to 6 decimals
# Heuristic: strict, because mistaking another run for this one refuses valid data.
_CORRELATION_P_VALUE = 1e-4
_NEARLY_ONE = 0.999  # heuristic: a wrapper that scales and shifts gives exactly 1
_TAIL_STEPS = 100
_MAX_SIBLING_CHECKPOINTS = 4


@dataclass(frozen=True, eq=False)
class MonitorHistory:
    """An off-policy model's ``ep_info_buffer``, and what locates its K episodes in a replay buffer.

    :param returns: [K], oldest first, like ``lengths``.
    :param clock: the number of vector steps that the model had taken.
    :param last_observations: candidates for the current observation of env 0, flattened.
    :param buffer_tail: the last rewards of env 0 in a live model's replay buffer.
    """

    returns: np.ndarray
    lengths: np.ndarray
    clock: int
    last_observations: list[np.ndarray]
    buffer_tail: np.ndarray | None

    @classmethod
    def from_attributes(cls, get: Callable[[str], Any]) -> Self | None:
        """``get`` returns a model's attribute by name, or None. None if the model has no buffer or no history."""
        if get("learning_starts") is None:
            return None
        infos = [info for info in get("ep_info_buffer") or () if isinstance(info, Mapping)]
        if not infos or not all(isinstance(info.get(key), Real) for info in infos for key in "rl"):
            return None
        returns, lengths = np.array([[info["r"], info["l"]] for info in infos], np.float64).T
        observations = [get(name) for name in ("_last_obs", "_last_original_obs")]
        observations = [flatten_batch(to_batch(x))[0] for x in observations if isinstance(x, np.ndarray | dict)]
        buffer, tail = get("replay_buffer"), None
        if isinstance(getattr(buffer, "rewards", None), np.ndarray) and buffer.size():
            tail = buffer.rewards[np.arange(buffer.pos - min(buffer.size(), _TAIL_STEPS), buffer.pos), 0]
        return cls(returns, lengths, int(get("num_timesteps")) // int(get("n_envs") or 1), observations, tail)


def check_monitor_returns(data: Dataset, history: MonitorHistory | None, checkpoint_path: Path | None = None) -> None:
    """Raise if ``data`` is the replay buffer of the run that ``history`` is from, and their returns differ."""
    if history is None or not data.provenance.unverified_rewards or not len(data):
        return
    end_clocks = data.segments["clock"] + data.lengths
    order = np.lexsort((data.segments["env"], end_clocks))
    order = order[data.segments["ending"][order] != Ending.OPEN]  # the order in which SB3 received the episodes
    returns = np.add.reduceat(data.rewards, data.first_steps)
    tolerances = _RELATIVE_TOLERANCE * np.add.reduceat(np.abs(data.rewards), data.first_steps) + _ABSOLUTE_TOLERANCE

    message = None
    # A checkpoint from a callback has counted one more step than the buffer has stored.
    for clock in {end_clocks.max(), *(c for c in (history.clock - 1, history.clock) if c <= end_clocks.max())}:
        episodes = order[end_clocks[order] <= clock][-len(history.returns) :]
        entries = np.arange(-len(episodes), 0)[data.segments["has_start"][episodes]]
        if not len(episodes := episodes[data.segments["has_start"][episodes]]):
            continue
        mismatch_count = (np.abs(returns[episodes] - history.returns[entries]) > tolerances[episodes]).sum()
        if mismatch_count < min(2, len(episodes)):  # resuming after a callback stopped training alters one episode
            return
        stored = np.c_[returns[episodes], data.lengths[episodes]]
        reported = np.c_[history.returns[entries], history.lengths[entries]]
        if _is_same_run(data, history, checkpoint_path, clock, stored, reported):
            message = (
                f"The replay buffer's returns differ from Monitor's in {mismatch_count} of the same {len(episodes)} "
                f"episodes: their mean is {stored[:, 0].mean():.4g} in the buffer and {reported[:, 0].mean():.4g} in "
                "the model's ep_info_buffer. A wrapper outside Monitor changes the rewards or splits episodes, or an "
                "EvalCallback reset the training env. evaluate_policy reports Monitor's returns, which the buffer "
                "lacks: collect episodes from an env without that wrapper. To estimate the stored rewards instead, "
                "load the buffer with check_monitor=False."
            )
    if message:
        raise InputError(message)


def check_sibling_checkpoints(data: Dataset, buffer_path: Path) -> None:
    """Compare a saved buffer with the checkpoints beside it, so that the check also covers policies of other origin."""
    step_counts, saved_at = re.findall(r"\d+", buffer_path.name), buffer_path.stat().st_mtime

    def get_distance(path: Path) -> tuple[bool, float]:
        return re.findall(r"\d+", path.name) != step_counts, abs(path.stat().st_mtime - saved_at)

    paths = filter(Path.is_file, buffer_path.parent.glob("*.zip"))
    for path in sorted(paths, key=get_distance)[:_MAX_SIBLING_CHECKPOINTS]:
        try:
            history = MonitorHistory.from_attributes(SavedAttributes(path).get)
        except InputError:  # not a checkpoint, and the user did not ask for it
            continue
        check_monitor_returns(data, history, path)


def _is_same_run(
    data: Dataset,
    history: MonitorHistory,
    checkpoint_path: Path | None,
    clock: int,
    stored: np.ndarray,
    reported: np.ndarray,
) -> bool:
    """Whether the model's observation does not contradict the buffer's, and two of three pieces of evidence hold.

    :param stored: [K, 2], the return and length of the buffer's last episodes up to ``clock``; ``reported``, Monitor's.
    """
    from scipy import stats  # slow to import

    is_current_equal, is_previous_equal = (_match_observation(data, history, step) for step in (clock, clock - 1))
    if is_current_equal is False:
        return False

    if history.buffer_tail is not None:
        rewards = data.rewards[np.repeat(data.segments["env"] == 0, data.lengths)]
        has_same_location = np.array_equal(rewards[-len(history.buffer_tail) :], history.buffer_tail)
    else:
        directories = checkpoint_path.resolve().parents if checkpoint_path else ()
        has_same_location = data.path is not None and data.path.parent.resolve() in directories

    # Differencing removes the learning curve, which two runs share. Runs with one seed also share their start states,
    # so a moderate correlation counts only with a matching observation and a mismatch of consistent sign.
    pairs = zip(np.diff(stored, axis=0).T, np.diff(reported, axis=0).T, strict=True)
    tests = [stats.pearsonr(x, y) for x, y in pairs if len(x) > 2 and min(x.std(), y.std()) > _ABSOLUTE_TOLERANCE]
    errors = stored[:, 0] - reported[:, 0]
    is_systematic = (is_current_equal or is_previous_equal) and abs(errors.sum()) > _NEARLY_ONE * np.abs(errors).sum()
    is_correlated = any(
        test.pvalue < _CORRELATION_P_VALUE and (is_systematic or abs(test.statistic) > _NEARLY_ONE) for test in tests
    )

    # Monitor's mean reward per step is impossible with the buffer's rewards, in most episodes.
    step_means = reported[:, 0] / np.maximum(reported[:, 1], 1)
    excess = np.maximum(step_means - data.rewards.max(), data.rewards.min() - step_means)
    is_out_of_range = np.mean(excess > _RELATIVE_TOLERANCE * np.abs(step_means) + _ABSOLUTE_TOLERANCE) > 0.5
    return int(has_same_location) + int(is_correlated) + int(is_out_of_range) >= 2


def _match_observation(data: Dataset, history: MonitorHistory, clock: int) -> bool | None:
    """Whether env 0's observation at ``clock`` is one of the model's last ones. None if the buffer does not hold it."""
    offsets = clock - data.segments["clock"]
    row_counts = data.lengths + (data.segments["ending"] == Ending.OPEN)
    rows = (compute_offsets(data.lengths + 1) + offsets)[
        (data.segments["env"] == 0) & (offsets >= 0) & (offsets < row_counts)
    ]
    if not len(rows) or not history.last_observations:
        return None
    observation = flatten_batch(data.observations[rows[-1:]])[0]
    return any(np.array_equal(observation, candidate) for candidate in history.last_observations)
