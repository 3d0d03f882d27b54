"""Observe an env's resets: the seeds that they use, and resets that the training loop did not make."""

from collections.abc import Iterable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv

from sb3_ope.callbacks.env_access.wrapper_chain import (
    get_env_attribute,
    list_gym_wrappers,
    list_local_envs,
    list_vec_wrappers,
)

_SEED_LIMIT = 2**63  # the segment table stores int64. A generator that nobody seeded has a 128-bit seed
# Heuristic: each query of a worker is a round trip, so stop after this many consecutive resets without a seed.
_MAX_UNSEEDED_QUERIES = 3
_SINGLE_STEP_METHODS = (Monitor.step, gym.ObservationWrapper.step, gym.RewardWrapper.step, gym.ActionWrapper.step)
_FINAL_OBSERVATION_KEYS = ("final_obs", "final_observation")  # Gymnasium 1.x and 0.29


def get_generator_seed(generator: Any) -> int:
    """The integer from which a NumPy generator was created, or -1."""
    sequence = getattr(getattr(generator, "bit_generator", None), "seed_seq", None)
    if not isinstance(sequence, np.random.SeedSequence) or sequence.spawn_key:
        return -1
    seed = sequence.entropy
    return int(seed) if isinstance(seed, int | np.integer) and seed < _SEED_LIMIT else -1


class SeedTracker:
    """``reset(seed=...)`` replaces the env's ``np_random``, which also reveals a seed that an inner wrapper passes."""

    def __init__(self, env: gym.Env) -> None:
        self._attributes = vars(env.unwrapped)
        self._generator = self._attributes.get("_np_random")

    def read_seed(self, requested_seed: int | None = None) -> int:
        """Call it after each reset. Returns the seed of that reset, or -1."""
        previous, self._generator = self._generator, self._attributes.get("_np_random")
        seed = -1 if self._generator is previous else get_generator_seed(self._generator)
        return int(requested_seed) % _SEED_LIMIT if seed < 0 and requested_seed is not None else seed

    def get_current_seed(self) -> int:
        return get_generator_seed(self._generator)


class WorkerSeedTracker:
    """The same for an env in a ``SubprocVecEnv`` worker, where only copies of the generator are available.

    A reset was seeded if the generator has a new seed, or if every reset since then has drawn the same numbers.
    """

    def __init__(self, base: SubprocVecEnv, env_index: int) -> None:
        self._base, self._env_index = base, env_index
        self._seed = self._query_generator()[0]
        self._reset_state: Any = None  # the generator's state after the first observed reset with this seed
        self._may_be_constant, self._unseeded_count = True, 0

    def read_seed(self, requested_seed: int | None = None) -> int:
        if self._unseeded_count >= _MAX_UNSEEDED_QUERIES and requested_seed is None:
            return -1
        seed, state = self._query_generator()
        is_seeded = seed != self._seed or requested_seed is not None
        if is_seeded or self._reset_state is None:
            self._seed, self._reset_state = seed, state
            self._may_be_constant = seed >= 0 and state != np.random.default_rng(seed).bit_generator.state
        else:
            is_seeded = self._may_be_constant = self._may_be_constant and state == self._reset_state
        if seed < 0 and requested_seed is not None:
            return int(requested_seed) % _SEED_LIMIT
        self._unseeded_count = 0 if is_seeded and seed >= 0 else self._unseeded_count + 1
        return seed if is_seeded else -1

    def get_current_seed(self) -> int:
        """Call it after the env's first reset."""
        self._seed = -1
        return self.read_seed()

    def _query_generator(self) -> tuple[int, Any]:
        (generator,) = self._base.get_attr("_np_random", self._env_index)
        is_default = isinstance(getattr(generator, "bit_generator", None), np.random.PCG64)
        return (get_generator_seed(generator), generator.bit_generator.state) if is_default else (-1, None)


def create_seed_trackers(base: VecEnv) -> list[SeedTracker | WorkerSeedTracker]:
    """One for each env; none if the envs are not accessible."""
    if isinstance(base, SubprocVecEnv) and get_env_attribute(base, "_np_random") is not None:
        return [WorkerSeedTracker(base, index) for index in range(base.num_envs)]
    return [SeedTracker(env) for env in list_local_envs(base)]


class AutoresetDetector:
    """Recognizes the resets that an inner wrapper makes inside ``step``."""

    def __init__(self, env: gym.Env) -> None:
        layers = list_gym_wrappers(env)
        self._has_autoreset = any(isinstance(layer, gym.wrappers.Autoreset) for layer in layers)
        self._time_limits = [layer for layer in layers if isinstance(layer, gym.wrappers.TimeLimit)]

    def has_just_reset(self) -> bool:
        """Whether the step that followed an episode's end was a reset."""
        return self._has_autoreset or self._is_at_start()

    def has_reset_in_same_step(self, info: Mapping[str, Any]) -> bool:
        """Whether the step that ended an episode returned the next episode's first observation."""
        return any(key in info for key in _FINAL_OBSERVATION_KEYS) or self._is_at_start()

    def get_final_observation(self, info: Mapping[str, Any]) -> Any:
        return next((info[key] for key in (*_FINAL_OBSERVATION_KEYS, "terminal_observation") if key in info), None)

    def _is_at_start(self) -> bool:
        return any(time_limit._elapsed_steps == 0 for time_limit in self._time_limits)


class ExternalResetDetector:
    """Detects that something other than the training loop has reset the training envs, usually for an evaluation.

    :param other_envs: VecEnvs that may wrap the same Gymnasium envs, such as an ``EvalCallback``'s.
    """

    def __init__(self, base: VecEnv, other_envs: Iterable[VecEnv] = ()) -> None:
        local_envs = list_local_envs(base)
        env_ids = {id(env.unwrapped) for env in local_envs}
        other_bases = [list_vec_wrappers(env)[-1] for env in other_envs]
        sharing_bases = [
            other for other in other_bases if any(id(env.unwrapped) in env_ids for env in list_local_envs(other))
        ]
        # VecEnv.reset replaces its `_seeds` list.
        self._seed_lists = [(vars(env), vars(env).get("_seeds")) for env in (base, *sharing_bases)]
        self._time_limit = _find_time_limit(local_envs[0]) if local_envs else None
        self._elapsed_steps = self._time_limit._elapsed_steps if self._time_limit else None

    def was_reset(self, has_stepped: bool, is_done: bool = False) -> bool:
        """Whether there was such a reset since the last call. ``is_done`` is the first env's flag at this step."""
        was_reset = False
        for attributes, seeds in self._seed_lists:
            if attributes.get("_seeds") is not seeds:
                was_reset = True
                self._seed_lists = [(other, other.get("_seeds")) for other, _ in self._seed_lists]
        # evaluate_policy(model, gym_env) builds a temporary VecEnv, so only the env's step counter shows its reset.
        if self._time_limit is not None:
            previous, self._elapsed_steps = self._elapsed_steps, self._time_limit._elapsed_steps
            if not is_done and previous is not None:
                was_reset |= self._elapsed_steps <= previous if has_stepped else self._elapsed_steps != previous
        return was_reset


def _find_time_limit(env: gym.Env) -> Any:
    """The outermost ``TimeLimit``, if only wrappers that are known to pass on each step and reset are outside it."""
    for layer in list_gym_wrappers(env):
        if type(layer) is gym.wrappers.TimeLimit:
            return layer
        if type(layer).step not in _SINGLE_STEP_METHODS:
            break
    return None
