"""Off-policy evaluation for Stable-Baselines3: how good is a checkpoint, judged from data you already have?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sb3_ope.api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    # The public names load on first use, so that importing the package and `sb3-ope --help` stay instant.
    if name in ("theory", "callbacks", "estimators"):
        return import_module(f"sb3_ope.{name}")
    if name == "__all__" or not name.startswith("_"):
        api = import_module("sb3_ope.api")
        if name == "__all__" or name in api.__all__:
            return getattr(api, name)
    raise AttributeError(f"module 'sb3_ope' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(import_module("sb3_ope.api").__all__)
