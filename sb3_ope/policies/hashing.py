"""64-bit fingerprints of a policy's parameters or, where its code decides its actions, of its object identity."""

import hashlib
import inspect
import secrets
import weakref
from typing import NamedTuple

import numpy as np

_OBJECT_TOKENS: dict[int, int] = {}  # by id(), until the object is garbage-collected


class Fingerprint(NamedTuple):
    """
    :param value: 0 if the policy has no fingerprint.
    :param requires_replay: the value does not cover everything that determines the actions, so a match must be
        confirmed on the logged steps.
    """

    value: int
    requires_replay: bool


def hash_values(*values: object) -> int:
    """A nonzero hash of arrays and of values with a stable ``repr``. It is equal in every process."""
    digest = hashlib.blake2b(digest_size=8)
    for value in values:
        if isinstance(value, np.ndarray):
            digest.update(f"{value.dtype.str}{value.shape}".encode() + value.tobytes())
        else:
            digest.update(f"{value!r}\0".encode())
    return int.from_bytes(digest.digest()) or 1


def get_object_fingerprint(policy: object) -> Fingerprint:
    """A random value that lasts as long as the object. The object may be modified, so a match requires replay."""
    # Each attribute access creates a new bound method.
    owners = (policy.__self__, policy.__func__) if inspect.ismethod(policy) else (policy,)
    for owner in owners:
        if id(owner) not in _OBJECT_TOKENS:
            try:
                weakref.finalize(owner, _OBJECT_TOKENS.pop, id(owner), None)
            except TypeError:  # without a weak reference, a later object could inherit the id
                return Fingerprint(0, requires_replay=True)
            _OBJECT_TOKENS[id(owner)] = secrets.randbits(64)
    return Fingerprint(hash_values(*(_OBJECT_TOKENS[id(owner)] for owner in owners)), requires_replay=True)
