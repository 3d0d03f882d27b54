"""Frames that ``VecFrameStack`` stacked outside ``VecNormalize``, which is RL Zoo's wrapper order.

The statistics are then those of one frame, and the zeros that pad the stack at an episode's start are not normalized.
A dataset holds the stacked raw frames, with the same zeros.
"""

from collections.abc import Mapping

import numpy as np

from sb3_ope.common.errors import InputError
from sb3_ope.common.spaces import split_fields
from sb3_ope.data.dataset import Dataset

FrameShapes = Mapping[str, tuple[int, ...]]  # by the keys of `split_fields`


def count_frames(stack_shape: tuple[int, ...], frame_shape: tuple[int, ...]) -> int:
    """How many frames are concatenated along the last axis; 0 if the shapes are incompatible."""
    if not frame_shape or len(stack_shape) != len(frame_shape):
        return int(stack_shape == frame_shape)
    frame_count, remainder = divmod(stack_shape[-1], frame_shape[-1])
    return frame_count if stack_shape[:-1] == frame_shape[:-1] and not remainder else 0


def split_frames(batch: np.ndarray, shapes: FrameShapes) -> np.ndarray:
    """[row_count, frame_count, frame_size], oldest frame first."""
    fields = split_fields(batch)
    stacks = [
        np.moveaxis(fields[key].reshape(len(batch), *shape[:-1], -1, *shape[-1:] or (1,)), -2, 1)
        for key, shape in shapes.items()
    ]
    return np.concatenate([stack.reshape(*stack.shape[:2], -1) for stack in stacks], axis=2)


def find_padding(batch: np.ndarray, shapes: FrameShapes) -> np.ndarray:
    """[row_count, frame_count], the leading all-zero frames. The newest frame is never padding."""
    is_padding = np.logical_and.accumulate(~split_frames(batch, shapes).any(axis=2), axis=1)
    is_padding[:, -1] = False
    return is_padding


def zero_frames(stacks: np.ndarray, is_padding: np.ndarray) -> np.ndarray:
    """``stacks``, a plain array, with zeros in the frames that ``is_padding``, [row_count or 1, frame_count], marks."""
    is_zero = np.repeat(is_padding, stacks.shape[-1] // is_padding.shape[1], axis=1)
    return np.where(is_zero.reshape(len(is_padding), *[1] * (stacks.ndim - 2), -1), 0, stacks)


def check_stacks(data: Dataset, shapes: FrameShapes) -> None:
    """The statistics of an env with fewer dimensions also fit by shape, so the dataset must really be stacked."""
    for _, chunk in data.iterate_chunks():
        frames, rows = split_frames(chunk.observations[:], shapes), chunk.rows[chunk.has_next]
        if not np.allclose(frames[rows, 1:], frames[rows + 1, :-1], rtol=1e-4, atol=1e-6):
            raise InputError(
                "The VecNormalize statistics are for one frame of a VecFrameStack, but the dataset's observations are "
                "not stacked frames. Pass this model's own statistics, and a dataset recorded with the same wrappers."
            )
        if not frames[chunk.rows, -1].any(axis=1).all():
            raise InputError(
                "Some frames in the dataset are all zeros, like the padding of VecFrameStack at an episode's start, "
                "so it is ambiguous which to normalize. Put VecFrameStack inside VecNormalize."
            )
