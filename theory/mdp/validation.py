"""Validation of the arrays and counts that the theory functions take."""

from numbers import Real
from typing import Any

import numpy as np
from scipy import sparse

from sb3_ope.common.errors import InputError
from sb3_ope.theory.mdp.kernel import Outcomes

MAX_CELLS = 250_000_000  # 2 GB of float64
MAX_PAIRS = 20_000_000  # the recursions hold about a dozen [S, A] arrays: 2 GB
MAX_MAGNITUDE = 1e100  # squares of sums of these still fit a float64
PROBABILITY_TOLERANCE = 1e-4  # accepts float32 probabilities, and those typed with five decimals


def to_finite_array(values: Any, name: str) -> np.ndarray:
    try:
        array = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"`{name}` is not an array of numbers ({error}). Pass a rectangular array.") from error
    if array.size and not -MAX_MAGNITUDE <= array.min() <= array.max() <= MAX_MAGNITUDE:
        raise InputError(f"`{name}` contains NaN, infinity or a size above {MAX_MAGNITUDE:g}. Pass finite numbers.")
    return array


def check_count(name: str, count: Any, minimum: int, maximum: int) -> int:
    """Accepts a float such as 1e4."""
    if not isinstance(count, Real) or not minimum <= float(count) <= maximum or float(count) % 1:
        raise InputError(f"{name} is {count!r}. Pass an integer from {minimum} to {maximum:,}.")
    return int(float(count))


def check_cell_count(cell_count: int, description: str, limit: int = MAX_CELLS) -> None:
    if cell_count > limit:
        raise InputError(
            f"{description} would hold {cell_count:,} numbers, past the limit of {limit:,}. "
            "Use a shorter horizon or fewer states."
        )


def check_pair_count(state_count: int, action_count: int) -> None:
    if not 0 < state_count * action_count <= MAX_PAIRS:
        raise InputError(
            f"The MDP has {state_count:,} states and {action_count:,} actions. Give it 1 to {MAX_PAIRS:,} "
            "state-action pairs, and number the states from 0 without large gaps."
        )


def check_start_distribution(start: Any, state_count: int) -> np.ndarray:
    start = to_finite_array(start, "start")
    if start.shape != (state_count,) or start.min() < 0 or abs(start.sum() - 1) > PROBABILITY_TOLERANCE:
        raise InputError(
            f"`start` has shape {start.shape} and sum {start.sum():g}. "
            f"Give each of the {state_count} states a non-negative probability, with a sum of 1."
        )
    return start / start.sum()


def to_terminal_mask(terminal: Any, state_count: int) -> np.ndarray:
    """[S], from a boolean mask or from state indices."""
    given = np.asarray([] if terminal is None else sorted(terminal) if isinstance(terminal, set) else terminal)
    if given.dtype == bool and given.shape == (state_count,):
        return given.copy()
    are_indices = given.dtype.kind in "iu" and given.ndim <= 1 and np.all((given >= 0) & (given < state_count))
    if given.size and not (are_indices and len(np.unique(given)) == given.size):
        raise InputError(
            f"`terminal` is {terminal!r:.60}. List distinct states from 0 to {state_count - 1}, "
            f"or pass {state_count} booleans."
        )
    return np.isin(np.arange(state_count), given)


def normalize_outcomes(outcomes: Outcomes, is_empty: np.ndarray) -> Outcomes:
    """Outcomes whose probabilities sum to exactly 1 for each pair. The pairs in ``is_empty``, [S, A], have none."""
    pairs = outcomes.get_pair_indices(len(is_empty))
    totals = np.bincount(pairs, outcomes.probability, is_empty.size)
    has_negative = np.bincount(pairs, outcomes.probability < 0, is_empty.size) > 0
    is_invalid = has_negative | (~(np.abs(totals - 1) <= PROBABILITY_TOLERANCE) & ~is_empty.ravel("F"))
    if is_invalid.any():
        index = int(is_invalid.argmax())
        action, state = divmod(index, len(is_empty))
        cause = "include a negative one" if has_negative[index] else f"sum to {totals[index]:g}"
        raise InputError(
            f"The transition probabilities of state {state}, action {action} {cause}. Make them non-negative with a "
            "sum of 1, or list the state in `terminal`."
        )
    if (outcomes.reward_var < 0).any():
        raise InputError(f"`reward_var` contains {outcomes.reward_var.min():g}. Pass variances from 0 up.")
    return outcomes._replace(probability=outcomes.probability / totals[pairs])


def read_arrays(transition: Any, reward: Any, reward_var: Any) -> tuple[Outcomes, tuple[int, int]]:
    """The non-zero transitions with their rewards, and (S, A)."""
    table = transition if sparse.issparse(transition) else to_finite_array(transition, "transition")
    state_count = table.shape[-1] if table.ndim else 0
    is_cube = table.ndim == 3 and table.shape[0] == state_count
    is_stacked = sparse.issparse(table) and table.ndim == 2 and state_count and table.shape[0] % state_count == 0
    if not (is_cube or is_stacked):
        raise InputError(
            f"`transition` has shape {table.shape}. Pass an [S, A, S] array, "
            "or a SciPy sparse [S * A, S] array whose row s * A + a belongs to state s and action a."
        )
    shape = (state_count, table.shape[1] if is_cube else table.shape[0] // state_count)
    check_pair_count(*shape)
    entries = sparse.coo_array(table.reshape((-1, state_count)))
    rows, columns = entries.coords
    state, action = np.divmod(rows, shape[1])
    rewards = (
        _gather_entries(values, name, shape, rows, columns)
        for name, values in (("reward", reward), ("reward_var", 0 if reward_var is None else reward_var))
    )
    probability = to_finite_array(entries.data, "transition")
    return Outcomes(state, action, columns, np.zeros(len(rows), bool), probability, *rewards), shape


def _gather_entries(
    values: Any, name: str, shape: tuple[int, int], rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    state_count, is_sparse = shape[0], sparse.issparse(values)
    table: Any = values if is_sparse else to_finite_array(values, name)
    if table.shape in ((), shape):
        return to_finite_array(np.broadcast_to(table.toarray() if is_sparse else table, shape).ravel()[rows], name)
    if table.shape == (*shape, state_count) or (is_sparse and table.shape == (state_count * shape[1], state_count)):
        stacked = table.reshape((-1, state_count))
        if not len(rows):
            return np.zeros(0)
        return to_finite_array((sparse.csr_array(stacked) if is_sparse else stacked)[rows, columns], name)
    raise InputError(
        f"`{name}` has shape {table.shape}. Pass one number, a {list(shape)} table, or one laid out like `transition`."
    )
