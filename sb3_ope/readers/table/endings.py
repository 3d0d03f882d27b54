"""How each episode of a table ended."""

import numpy as np

from sb3_ope.common.errors import InputError
from sb3_ope.common.segments import Ending
from sb3_ope.readers.table.options import DefaultEnding


def classify_endings(
    flags: dict[str, np.ndarray],
    lengths: np.ndarray,
    has_start: np.ndarray,
    horizon: int | None,
    default_ending: DefaultEnding | None,
) -> tuple[np.ndarray, np.ndarray]:
    """[M] endings, and [M] whether the ending is assumed because neither a column nor the user states it.

    :param flags: by role, [M] the flag in each segment's last row.
    """
    is_truncated = flags.get("truncated", np.zeros(len(lengths), bool))
    if flags.keys() <= {"truncated"}:
        if default_ending == "unfinished" and horizon is None and not flags:
            raise InputError("ending='unfinished' applies to episodes shorter than the time limit. Pass horizon= too.")
        if default_ending == "unfinished":
            is_at_limit, short_ending = lengths >= (horizon or np.inf), Ending.OPEN
        else:  # with no flag, an episode that may have reached the time limit could have ended either way
            is_at_limit, short_ending = ((lengths == horizon) | ~has_start) & (not flags), Ending.TERMINATED
        endings = np.select([is_truncated, is_at_limit], [Ending.TRUNCATED, Ending.UNKNOWN], short_ending)
        return endings, (lengths < (horizon or np.inf)) & (default_ending is None)

    if default_ending is not None:
        raise InputError(
            f"ending={default_ending!r} is for a table that does not mark terminations, but this one has a "
            f"{'terminated' if 'terminated' in flags else 'done'} column. Omit ending."
        )
    if flags.keys() == {"done"}:
        endings = np.where(flags["done"], Ending.UNKNOWN, Ending.OPEN)
    elif "terminated" not in flags:
        endings = np.select([is_truncated, flags["done"]], [Ending.TRUNCATED, Ending.TERMINATED], Ending.OPEN)
    else:
        if "truncated" not in flags:
            is_short = has_start & (lengths < min(horizon or 0, lengths.max()))
            is_truncated = flags.get("done", ~is_short)
        endings = np.select([flags["terminated"], is_truncated], [Ending.TERMINATED, Ending.TRUNCATED], Ending.OPEN)
    return endings, np.zeros(len(lengths), bool)
