"""One column's cells as numbers, category indices or identifier ranks. Each conversion is vectorized."""

import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from sb3_ope.common.errors import InputError

MISSING_WORDS = ("", "nan", "na", "n/a", "#n/a", "<na>", "null", "none")
_WORD_VALUES = dict.fromkeys(MISSING_WORDS, np.nan) | {"true": 1, "false": 0, "yes": 1, "no": 0}
_WORD_VALUES |= {"np.true_": 1, "np.false_": 0}
# np.float32(0.5), array([1., 2.], dtype=float32) or tensor([1.]), as repr() writes them.
_CONSTRUCTOR_CALL = r"(?:np\.\w+|array|tensor)\(([^()=]*?)(?:,\s*\w+=(?:[^()]|\([^()]*\))*)?\)"


class InvalidCellError(ValueError):
    """The cell at ``index`` is not a number, or not a list of the expected length."""

    def __init__(self, is_invalid: Any) -> None:
        self.index = int(np.argmax(np.asarray(is_invalid)))


def parse_numbers(cells: pd.Series) -> np.ndarray:
    """[N, ...] from numbers, flags, lists or the text of those. A blank cell gives NaN."""
    if isinstance(cells.dtype, pd.CategoricalDtype):
        cells = pd.Series(np.asarray(cells))
    if pd.api.types.is_numeric_dtype(cells) or pd.api.types.is_bool_dtype(cells):
        dtype = np.dtype(getattr(cells.dtype, "numpy_dtype", cells.dtype))
        if dtype.kind == "f" or (dtype.kind in "iu" and not cells.hasnans):
            return cells.to_numpy(dtype, na_value=np.nan) if dtype.kind == "f" else cells.to_numpy(dtype)
        return cells.to_numpy(float, na_value=np.nan)
    is_present = cells.notna().to_numpy()
    if not is_present.any():
        return np.full(len(cells), np.nan)
    present = cells if is_present.all() else cells[is_present]
    try:
        values = _parse_lists(present) if pd.api.types.is_list_like(present.iloc[0]) else _parse_text(present)
    except InvalidCellError as error:
        error.index = int(np.flatnonzero(is_present)[error.index])
        raise
    if is_present.all():
        return values
    filled = np.full((len(cells), *values.shape[1:]), np.nan, np.promote_types(values.dtype, np.float32))
    filled[is_present] = values
    return filled


def encode_categories(cells: pd.Series, categories: Sequence[Any]) -> np.ndarray:
    """[N], each cell's index in ``categories``. A column that holds indices already is returned as such."""
    keys = [format_label(category) for category in categories]
    codes, unique_cells = pd.factorize(cells)
    labels = [format_label(cell) for cell in unique_cells]
    if len({key.casefold() for key in keys}) == len(keys):
        keys, labels = [key.casefold() for key in keys], [label.casefold() for label in labels]
    if set(labels).isdisjoint(keys):
        keys = [str(index) for index in range(len(keys))]
    indices = np.append(pd.Index(keys).get_indexer(labels), np.nan)[codes]
    if (indices < 0).any():
        raise InvalidCellError(indices < 0)
    return indices


def factorize_identifiers(cells: pd.Series, missing_words: Sequence[str] = ("",)) -> tuple[np.ndarray, pd.Series]:
    """[N] codes and the identifiers that they index, in natural order: ep9 before ep10.

    :param missing_words: lowercase placeholders that count as blank. By default "NA" is a name, as of a region.
    """
    codes, unique_cells = pd.factorize(cells, sort=pd.api.types.is_numeric_dtype(cells))
    identifiers, is_missing = pd.Series(unique_cells), codes < 0
    if pd.api.types.is_float_dtype(identifiers):
        limit = 2 ** (np.finfo(getattr(identifiers.dtype, "numpy_dtype", identifiers.dtype)).nmant + 1)
        if (identifiers.abs() >= limit).any():
            raise InputError(
                f"Row {cells.abs().idxmax()} has {identifiers.abs().max():.6g} as its {cells.name!r}. A float of that "
                "size is rounded, so distinct identifiers may have merged. Store the column as integers or as text."
            )
    elif not pd.api.types.is_numeric_dtype(identifiers):
        text_codes, texts = pd.factorize(_normalize_text(identifiers.astype(str).str.strip()))
        sort_keys = pa.table({"prefix": texts.str.rstrip("0123456789"), "length": texts.str.len(), "text": texts})
        order = pc.sort_indices(sort_keys, [(name, "ascending") for name in sort_keys.column_names]).to_numpy()
        identifiers, codes = pd.Series(texts[order]), np.append(np.argsort(order)[text_codes], -1)[codes]
        is_missing |= np.append(identifiers.str.lower().isin(missing_words), True)[codes]
    if is_missing.any():
        raise InputError(
            f"Row {cells.index[is_missing.argmax()]} has no {cells.name!r}. Give every row one, or remove the row."
        )
    return codes, identifiers


def format_label(value: Any) -> str:
    return unicodedata.normalize("NFC", str(value)).strip().removesuffix(".0")


def _normalize_text(text: pd.Series) -> pd.Series:
    """macOS writes an accented letter as two code points."""
    return text if text.str.isascii().all() else text.str.normalize("NFC")


def _parse_lists(cells: pd.Series) -> np.ndarray:
    if isinstance(cells.dtype, pd.ArrowDtype):
        values, shape = pa.array(cells), [len(cells)]
        while hasattr(values.type, "value_type"):
            lengths = pc.list_value_length(values).to_numpy(zero_copy_only=False).reshape(len(cells), -1)
            if (is_ragged := (lengths != lengths[:1, :1]).any(axis=1)).any():
                raise InvalidCellError(is_ragged)
            values, shape = pc.list_flatten(values), [*shape, int(lengths.max(initial=0))]
        array = values.to_numpy(zero_copy_only=False).reshape(shape)
    else:
        try:
            array = np.array(cells.tolist())
        except ValueError:
            sizes = np.array([np.size(np.array(cell, object)) for cell in cells])
            raise InvalidCellError(sizes != sizes[0]) from None
        if array.dtype == object and array.ndim > 1 and isinstance(array.flat[0], np.ndarray):  # pandas' nested lists
            return _parse_lists(pd.Series(list(array.flat))).reshape(*array.shape, -1)
    if not array.size:
        return np.full(len(cells), np.nan)
    if array.dtype.kind in "iuf":
        return array
    if array.dtype.kind == "b":
        return array.astype(float)
    return _parse_tokens(pa.array(array.astype(str).ravel()), len(cells)).reshape(array.shape)


def _parse_text(cells: pd.Series) -> np.ndarray:
    text = cells.astype(str).str.strip()
    if has_parentheses := text.str.contains("(", regex=False).any():
        text = text.str.replace(_CONSTRUCTOR_CALL, r"\1", regex=True)
        text = text.str.replace(r"(?s)^\((.*,.*)\)$", r"[\1]", regex=True)  # "(5)" is an accountant's -5, not a tuple
    is_list = (text.str.startswith("[") & text.str.endswith("]")).to_numpy()
    if not is_list.any():
        return _parse_tokens(pa.array(text), len(text))
    if not is_list.all():  # placeholders such as "None" are blank cells
        if not (is_valid := is_list | text.str.lower().isin(MISSING_WORDS).to_numpy()).all():
            raise InvalidCellError(~is_valid)
        return parse_numbers(text.where(is_list))
    items = pc.ascii_trim(pa.array(text), "[](), \n")
    for character in ",[]()" if has_parentheses or "[" in text.iloc[0][1:] else ",":
        items = pc.replace_substring(items, character, " ")
    token_lists = pc.ascii_split_whitespace(items)
    lengths = pc.list_value_length(token_lists).to_numpy()
    if (lengths != lengths[0]).any():
        raise InvalidCellError(lengths != lengths[0])
    return _parse_tokens(pc.list_flatten(token_lists), len(text)).reshape(len(text), -1)


def _parse_tokens(tokens: pa.Array, row_count: int) -> np.ndarray:
    """Floats from strings, of which each of ``row_count`` rows has equally many."""
    try:
        return pc.cast(tokens, pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        codes, words = pd.factorize(tokens.to_pandas())
    values = np.empty(len(words))
    for index, word in enumerate(words.str.lower().str.replace("\N{MINUS SIGN}", "-").tolist()):
        try:
            values[index] = _WORD_VALUES[word] if word in _WORD_VALUES else float(word)
        except ValueError:
            raise InvalidCellError((codes == index).reshape(row_count, -1).any(axis=1)) from None
    return values[codes]
