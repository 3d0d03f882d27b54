"""A Dataset from a Minari dataset, which Minari itself reads."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sb3_ope.common.errors import InputError
from sb3_ope.common.segments import Ending
from sb3_ope.common.spaces import check_space_supported, get_subspaces
from sb3_ope.common.validation import check_fits_in_memory
from sb3_ope.data.dataset import Dataset
from sb3_ope.data.horizon import HORIZON_REMEDY
from sb3_ope.data.provenance import Provenance
from sb3_ope.readers.episodes import from_episodes

_PROBABILITY_KEYS = {"prob": "probs", "log_prob": "log_probs"}
_DEFAULT_SIGNALS = ("cost", "is_success")
# The only wrappers of Gymnasium that take several steps of the inner env in one step.
_FRAME_SKIP_WRAPPERS = ("AtariPreprocessing", "MaxAndSkipObservation", "RepeatAction")
_JPEG_NOTE = "Minari stored the images as JPEG, so the policy observes slightly different ones than the env produced."


def find_minari_directory(path: Path) -> Path | None:
    """The ``data`` directory of the Minari dataset at ``path``, or None if it is not one."""
    for directory in (path / "data", path):
        if (metadata_path := directory / "metadata.json").is_file() and b"minari_version" in metadata_path.read_bytes():
            return directory
    return None


def open_minari(directory: Path) -> Any:
    try:
        from minari import MinariDataset

        # If the spaces are not stored, Minari builds the env that the file names, which can run any code.
        if json.loads((directory / "metadata.json").read_bytes()).keys() >= {"observation_space", "action_space"}:
            return MinariDataset(directory)
    except ImportError as error:
        raise InputError(f"{directory} is a Minari dataset. Run: pip install 'sb3-ope[minari]'") from error
    except (ValueError, KeyError, AssertionError, OSError) as error:
        raise InputError(f"Minari cannot open {directory} ({error!r:.200}). Download or write it again.") from error
    raise InputError(
        f"{directory} does not store its spaces, so Minari would run the env's code to find them. "
        "If you trust it, open it with Minari and pass the MinariDataset."
    )


def from_minari(dataset: Any, *, columns: Mapping[str, Any], horizon: int | None) -> Dataset:
    """:param columns: the keys of each episode's ``infos`` that hold its ``prob`` or ``log_prob``, and ``signals``."""
    if unknown := columns.keys() - {*_PROBABILITY_KEYS, "signals"}:
        raise InputError(
            f"columns has {sorted(unknown)}. For a Minari dataset, only 'prob', 'log_prob' and 'signals' can be "
            "mapped, to keys of its infos."
        )
    check_space_supported(dataset.observation_space, "observations")
    check_space_supported(dataset.action_space, "actions")
    subspaces = get_subspaces(dataset.observation_space).values()
    row_bytes = sum(int(np.prod(space.shape or ())) * np.dtype(space.dtype).itemsize for space in subspaces)
    check_fits_in_memory(dataset.total_steps * row_bytes, "The Minari dataset")
    try:
        episodes = list(dataset.iterate_episodes())
        seeds = [entry.get("seed") for entry in dataset.storage.get_episode_metadata([item.id for item in episodes])]
    except (KeyError, OSError, ValueError) as error:
        raise InputError(f"Minari cannot read the dataset ({error!r:.200}). Download or write it again.") from error

    columns = {role: [keys] if isinstance(keys, str) else list(keys or ()) for role, keys in columns.items()}
    present = [name for name in _DEFAULT_SIGNALS if any(name in (episode.infos or {}) for episode in episodes)]
    complete = [name for name in present if all(_has_signal(episode, name) for episode in episodes)]
    columns["signals"] = [*complete, *columns.get("signals", ())]
    data = from_episodes(
        [
            _convert_episode(episode, columns) | {"reset_seed": seed}
            for episode, seed in zip(episodes, seeds, strict=True)
        ],
        observation_space=dataset.observation_space,
        action_space=dataset.action_space,
    )
    from minari.dataset.minari_storage import is_image_space

    is_lossy = dataset.storage.jpeg_encoding and any(map(is_image_space, subspaces))
    return replace(
        data,
        horizon=_find_time_limit(dataset.env_spec, data) if horizon is None else horizon,
        notes=(_JPEG_NOTE,) * is_lossy,
        provenance=Provenance(incomplete_signals=tuple(name for name in present if name not in complete)),
    ).attach_source(None)


def _find_time_limit(spec: Any, data: Dataset) -> int | None:
    """The spec's limit counts steps of the inner env, which are not the dataset's if a wrapper skips frames."""
    limit, longest = getattr(spec, "max_episode_steps", None), int(data.lengths.max())
    if limit is None or longest >= limit:
        return limit if longest == limit else None
    timeout_count = ((data.segments["ending"] == Ending.TRUNCATED) & (data.lengths == longest)).sum()
    # Minari also marks an episode as truncated where the collection loop reset the env or stopped.
    fits_frame_skip = timeout_count >= min(2, len(data)) and longest == np.ceil(limit / np.ceil(limit / longest))
    for wrapper in spec.additional_wrappers:
        is_frame_skip = wrapper.name in _FRAME_SKIP_WRAPPERS and (wrapper.kwargs or {}).get("frame_skip") != 1
        if is_frame_skip and fits_frame_skip:
            return longest
        if is_frame_skip or (fits_frame_skip and not wrapper.entry_point.startswith("gymnasium.")):
            raise InputError(
                f"The horizon is unknown: the env's spec has max_episode_steps={limit}, but the longest episode has "
                f"{longest} steps, and the wrapper {wrapper.name} may skip frames. Count the limit in steps of the "
                f"wrapped env: it is {limit} / k for a frame skip of k. {HORIZON_REMEDY}"
            )
    return limit


def _has_signal(episode: Any, name: str) -> bool:
    values = np.asarray(_get_info(episode, name) if name in (episode.infos or {}) else ())
    return values.size == len(episode) and values.dtype.kind in "biuf" and bool(np.isfinite(values).all())


def _get_info(episode: Any, key: str) -> Any:
    if key not in (infos := episode.infos or {}):
        raise InputError(f"The infos of episode {episode.id} have no {key!r}. They have: {', '.join(infos)}.")
    values = np.atleast_1d(infos[key])
    return values[1:] if len(values) == len(episode) + 1 else values  # the first is from reset()


def _convert_episode(episode: Any, columns: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    return {
        "observations": episode.observations,
        "actions": episode.actions,
        "rewards": episode.rewards,
        "terminated": episode.terminations,
        "truncated": episode.truncations,
        "signals": {name: _get_info(episode, name) for name in columns["signals"]},
    } | {key: _get_info(episode, ",".join(columns[role])) for role, key in _PROBABILITY_KEYS.items() if role in columns}
