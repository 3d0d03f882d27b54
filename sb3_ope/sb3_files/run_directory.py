"""Find the files of a training run, in the layouts of CheckpointCallback, EvalCallback and RL Zoo.

SB3 appends no suffix to a name that contains a dot, such as ``ppo_lr0.001``, so files are also recognized by content.
"""

import math
import os
import pickle
import re
import zipfile
from collections.abc import Callable
from pathlib import Path

from sb3_ope.common.errors import InputError
from sb3_ope.sb3_files.model_zip import SavedAttributes

_NUMBERED_NAME = re.compile(r"(?P<prefix>.*)_(?P<steps>\d+)_steps\.(zip|pkl)")
_PAIRED_STATISTICS_NAME = re.compile(r"(?P<prefix>.*)_vecnormalize(?P<steps>_\d+_steps|)\.pkl")
_MAX_LISTED_NAMES = 4


def find_checkpoints(directory: str | os.PathLike[str]) -> list[Path]:
    """The checkpoints in a run's directory, or else in its one subdirectory that has any, by training step."""
    paths = _search_directory(directory, _is_checkpoint, "checkpoints")
    if not paths:
        raise InputError(f"{directory} holds no checkpoints. Pass the directory with the zip files that SB3 saved.")
    return sorted(paths, key=lambda path: (_read_checkpoint_step(path), path.name))


def find_dataset_path(directory: str | os.PathLike[str]) -> Path:
    """A run's directory of recorded episodes if it has one, otherwise its replay buffer with the most steps."""
    if shards := _search_directory(directory, lambda path: path.name.endswith(".ope.parquet"), "recorded episodes"):
        return shards[0].parent
    buffers = _search_directory(directory, _is_replay_buffer, "replay buffers")
    if not buffers:
        raise InputError(
            f"{directory} holds neither recorded episodes nor a replay buffer. Pass the dataset's path, or save one: "
            "model.save_replay_buffer(...), CheckpointCallback(save_replay_buffer=True) or RecordCallback(...)."
        )
    # A buffer without a step count in its name is the one saved after training.
    final_buffers = [path for path in buffers if not _NUMBERED_NAME.fullmatch(path.name)]
    prefixes = {path.name.rsplit("_", 2)[0] for path in buffers}
    if len(final_buffers or prefixes) > 1:
        raise InputError(
            f"{directory} holds replay buffers of several runs ({_format_names(final_buffers or buffers)}). Pass one."
        )
    return max(buffers, key=_parse_step)


def find_paired_statistics(checkpoint: Path) -> Path | None:
    """The VecNormalize file that CheckpointCallback or OffPolicyEvalCallback wrote together with ``checkpoint``."""
    if match := _NUMBERED_NAME.fullmatch(checkpoint.name):
        path = checkpoint.with_name(f"{match['prefix']}_vecnormalize_{match['steps']}_steps.pkl")
    else:
        path = checkpoint.with_name(f"{checkpoint.name.removesuffix('.zip')}_vecnormalize.pkl")
    return path if path.is_file() else None


def find_paired_checkpoint(statistics: Path) -> Path | None:
    """The inverse of :func:`find_paired_statistics`."""
    match = _PAIRED_STATISTICS_NAME.fullmatch(statistics.name)
    path = statistics.with_name(f"{match['prefix']}{match['steps']}.zip") if match else None
    return path if path and path.is_file() else None


def find_zoo_statistics(checkpoint: Path) -> Path | None:
    """The one VecNormalize file of an RL Zoo run: ``<env>_<id>/<env>/vecnormalize.pkl``."""
    paths = [path for path in checkpoint.parent.glob("*/vecnormalize.pkl") if path.with_name("config.yml").is_file()]
    return paths[0] if len(paths) == 1 else None


def find_nearby_statistics(checkpoint: Path) -> list[Path]:
    """The files in a checkpoint's directory that are named like VecNormalize statistics."""
    return _list_files(
        checkpoint.parent,
        lambda path: (
            bool(re.search("norm|stats", path.name.lower())) and _is_pickle(path) and not _is_replay_buffer(path)
        ),
    )


def _search_directory(directory: str | os.PathLike[str], predicate: Callable[[Path], bool], label: str) -> list[Path]:
    directory = Path(directory).expanduser()
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory. Pass the directory of a training run.")
    if paths := _list_files(directory, predicate):
        return paths
    matches = {child: paths for child in sorted(directory.glob("*/")) if (paths := _list_files(child, predicate))}
    if len(matches) > 1:
        raise InputError(f"Several directories in {directory} hold {label} ({_format_names(list(matches))}). Pass one.")
    return next(iter(matches.values()), [])


def _list_files(directory: Path, predicate: Callable[[Path], bool]) -> list[Path]:
    """Skips the AppleDouble files (``._name``) in which macOS stores extended attributes."""
    paths = (path for path in directory.glob("*") if not path.name.startswith("._"))
    return sorted(path for path in paths if path.is_file() and predicate(path))


def _is_checkpoint(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return "policy.pth" in archive.namelist()
    except (zipfile.BadZipFile, OSError):
        # A damaged checkpoint is listed, so that loading reports it.
        return path.suffix == ".zip" or _starts_with(path, b"PK\x03\x04")


def _is_replay_buffer(path: Path) -> bool:
    return "buffer" in path.name and "vecnormalize" not in path.name and _is_pickle(path)


def _is_pickle(path: Path) -> bool:
    return path.suffix == ".pkl" or _starts_with(path, pickle.PROTO)


def _starts_with(path: Path, signature: bytes) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(signature)) == signature
    except OSError:
        return False


def _parse_step(path: Path) -> float:
    match = _NUMBERED_NAME.fullmatch(path.name)
    return int(match["steps"]) if match else math.inf


def _read_checkpoint_step(path: Path) -> float:
    if _NUMBERED_NAME.fullmatch(path.name):
        return _parse_step(path)
    try:
        return float(SavedAttributes(path).get("num_timesteps"))
    except (ValueError, TypeError):
        return math.inf


def _format_names(paths: list[Path]) -> str:
    return ", ".join(path.name for path in paths[:_MAX_LISTED_NAMES]) + ", ..." * (len(paths) > _MAX_LISTED_NAMES)
