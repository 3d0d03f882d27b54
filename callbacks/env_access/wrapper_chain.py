"""Inspection of the wrappers around a VecEnv or a Gymnasium env."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_ope.callbacks.recording.episode_checks import get_common_time_limit


def list_vec_wrappers(env: VecEnv) -> list[VecEnv]:
    """``env`` and the VecEnvs inside it, outermost first. The last can be an adapter around another library's envs."""
    chain = [env]
    while isinstance(inner := vars(chain[-1]).get("venv"), VecEnv):
        chain.append(inner)
    return chain


def list_gym_wrappers(env: gym.Env) -> list[gym.Env]:
    """``env`` and the envs inside it, outermost first."""
    chain = [env]
    while isinstance(outer := chain[-1], gym.Wrapper):
        chain.append(outer.env)
    return chain


def list_local_envs(base: VecEnv) -> list[gym.Env]:
    """The envs of a VecEnv that runs them in this process; none for any other."""
    return base.envs if isinstance(base, DummyVecEnv) else []


def has_env_attribute(base: VecEnv, name: str) -> bool:
    try:
        return base.has_attr(name)
    except (AttributeError, NotImplementedError, TypeError):  # adapters often implement only what learn() calls
        return False


def get_env_attribute(base: VecEnv, name: str) -> list[Any] | None:
    """Each env's value of the attribute; None unless all have it."""
    return base.get_attr(name) if has_env_attribute(base, name) else None


def is_wrapped(env: VecEnv, wrapper_class: type[gym.Wrapper]) -> bool:
    try:
        return any(env.env_is_wrapped(wrapper_class))
    except (AttributeError, NotImplementedError, TypeError):
        return False


def get_time_limit(env: gym.Env) -> int | None:
    """The smallest limit of the env's ``TimeLimit`` wrappers, or else the one in its spec."""
    limits = [layer._max_episode_steps for layer in list_gym_wrappers(env) if isinstance(layer, gym.wrappers.TimeLimit)]
    return get_common_time_limit([min(limits) if limits else getattr(env.spec, "max_episode_steps", None)])


def get_vec_time_limit(base: VecEnv) -> int | None:
    if local_envs := list_local_envs(base):
        return get_common_time_limit(map(get_time_limit, local_envs))
    # Never request a worker's spec: the worker dies if the spec holds something that pickle rejects, like a lambda.
    if isinstance(base, SubprocVecEnv):
        return get_common_time_limit(get_env_attribute(base, "_max_episode_steps") or [])
    specs = [getattr(vars(base).get("venv"), "spec", None)]
    return get_common_time_limit(getattr(spec, "max_episode_steps", None) for spec in specs)


class StepObserver:
    """Replaces one VecEnv's ``step_wait``, to copy parts of its result before outer wrappers modify them.

    An extra ``VecEnvWrapper`` cannot do this: ``EvalCallback`` requires both of its envs to have the same wrappers.
    The result is returned unchanged, and the observer stays installed, because several recorders can share it.
    """

    def __init__(self, env: VecEnv) -> None:
        self.rewards = np.zeros(env.num_envs)
        self.final_observations: dict[int, Any] = {}  # by env index
        self.next_starts: dict[int, Any] = {}
        self._step_wait = env.step_wait

    @classmethod
    def attach_to(cls, env: VecEnv) -> "StepObserver":
        if not isinstance(vars(env).get("step_wait"), cls):
            vars(env)["step_wait"] = cls(env)
        return vars(env)["step_wait"]

    def __call__(self) -> VecEnvStepReturn:
        result = observations, rewards, dones, infos = self._step_wait()
        self.rewards = rewards.copy()
        self.final_observations = {}
        if True in dones.tolist():
            for index in dones.nonzero()[0].tolist():
                if "terminal_observation" in infos[index]:
                    self.final_observations[index] = copy.deepcopy(infos[index]["terminal_observation"])
                    self.next_starts[index] = copy.deepcopy(select_env(observations, index))
        return result


def select_env(observations: Any, env_index: int) -> Any:
    """One env's observation from a VecEnv's batch."""
    if isinstance(observations, dict):
        return {key: field[env_index] for key, field in observations.items()}
    return observations[env_index]
