"""Recorders and callbacks, which run inside a training or control loop."""

from sb3_ope.callbacks.collection import collect
from sb3_ope.callbacks.env_access.masks import FinalMask
from sb3_ope.callbacks.eval_callback import OffPolicyEvalCallback
from sb3_ope.callbacks.record_callback import RecordCallback
from sb3_ope.callbacks.record_episodes import RecordEpisodes
from sb3_ope.callbacks.sequential_trial import collect_until_verdict

__all__ = ["FinalMask", "OffPolicyEvalCallback", "RecordCallback", "RecordEpisodes", "collect", "collect_until_verdict"]
