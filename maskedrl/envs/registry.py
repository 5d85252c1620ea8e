"""Importing this module registers maskedrl's environments with Gymnasium."""

import gymnasium as gym

gym.register("maskedrl/AntDir-v0", "maskedrl.envs.ant_dir:AntDir", max_episode_steps=200)
gym.register("maskedrl/MetaWorld-v0", "maskedrl.envs.meta_world:MetaWorld", max_episode_steps=200)
