"""The members of a zip written by ``model.save``, read without torch."""

import base64
import io
import json
import pickle
import zipfile
import zlib
from pathlib import Path
from typing import Any

from sb3_ope.common.errors import InputError
from sb3_ope.sb3_files.unpickle import unpickle_file

# SB3 does not compress its zips, and trained weights barely shrink if another tool does.
_MAX_COMPRESSION_RATIO = 100


def read_member(path: Path, name: str) -> bytes:
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.getinfo(name).file_size <= _MAX_COMPRESSION_RATIO * path.stat().st_size:
                return archive.read(name)
        cause = f"its {name!r} claims an absurd size"
    except KeyError:
        cause = f"it holds no {name!r}"
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        cause = f"it is damaged, cut short or not a zip: {error}"
    raise InputError(f"{path} is not a readable SB3 checkpoint ({cause}). Pass a zip written by model.save().")


class SavedAttributes:
    """The attributes of a saved model. Each is decoded only on request, and most never are."""

    def __init__(self, path: Path) -> None:
        self._path = path
        text = read_member(path, "data")
        try:
            self._fields = dict(json.loads(text))
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"The attributes in {path} are damaged ({error}). Save or copy it again.") from error

    def get(self, name: str, *, trust: bool = False) -> Any:
        """The attribute, or None. Only with ``trust`` is it passed to ``pickle.loads``, which can run any code."""
        field = self._fields.get(name)
        if not isinstance(field, dict) or ":serialized:" not in field:
            return field
        try:
            content = base64.b64decode(field[":serialized:"])
            if trust:
                return pickle.loads(content)
        except Exception as error:  # the file's own code can raise anything
            raise InputError(
                f"The {name} of {self._path} cannot be restored ({error!r}). "
                "Make the modules that it was trained with importable, or save it again."
            ) from error
        return unpickle_file(io.BytesIO(content), f"The {name} of {self._path}")
