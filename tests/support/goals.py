"""A toy environment with goals, for HER."""

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from toys import SpriteEnv, image_space

_PICTURE, _POINT = image_space(1, 20, 20), spaces.Box(-1, 1, (3,))

# The observation, the achieved goal and the desired goal of each toy.
GOAL_TOYS = {
    "pictures": (_PICTURE, _PICTURE, _PICTURE),
    "points": (spaces.Box(-1, 1, (5,)), _POINT, _POINT),
    "camera": (_PICTURE, _POINT, _POINT),
    "mixed dtypes": (spaces.Discrete(5), spaces.Box(-1, 1, (3,), np.float64), _POINT),
    "normalized": (_PICTURE, *[spaces.Box(-1, 1, (40,), np.float64)] * 2),
}


class GoalEnv(SpriteEnv):
    """The reward depends on both goals and, if it is given them, on the infos."""

    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"bonus": [int(self.time)]}

    def compute_reward(self, achieved_goal, desired_goal, infos):
        distance = np.abs(achieved_goal.astype(float) - desired_goal)
        bonus = np.array([info.get("bonus", [0])[0] for info in infos])
        return bonus / 100 - distance.mean(axis=tuple(range(1, distance.ndim)))


def goal_env(name, n_envs=2, continuous=False, longest=6):
    keys = "observation", "achieved_goal", "desired_goal"
    space = spaces.Dict(dict(zip(keys, GOAL_TOYS[name], strict=True)))
    env = DummyVecEnv([lambda: GoalEnv(space, continuous, longest)] * n_envs)
    env.seed(0)
    return VecNormalize(env, norm_obs_keys=list(keys[1:])) if name == "normalized" else env
