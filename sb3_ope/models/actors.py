"""Runs a policy on a batch of simulated episodes."""

import numpy as np

from sb3_ope.policies.custom import wrap_policy
from sb3_ope.policies.protocol import Policy


class PolicyActor:
    """Holds the policy's recurrent state for the episodes that are still running."""

    def __init__(self, policy: Policy, episode_count: int, rng: np.random.Generator) -> None:
        self.policy, self.rng = wrap_policy(policy), rng
        self.state = self.policy.create_state(episode_count)

    def sample_actions(self, observations: np.ndarray, masks: np.ndarray | None, step: int) -> np.ndarray:
        observations = self.policy.pad_frame_stack(observations, step)
        distribution, self.state = self.policy.compute_distribution(observations, self.state, masks)
        return distribution.sample(self.rng)

    def keep_episodes(self, is_running: np.ndarray) -> None:
        self.state = self.state[is_running]
