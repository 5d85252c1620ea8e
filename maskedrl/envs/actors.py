"""Pretrained actors, read from .npz files."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from maskedrl.data.columns import reading
from maskedrl.errors import UserError
from maskedrl.paths import reachable

ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "none": lambda x: x,
}
LAYOUT = "docs/suites.md gives the layout of an actor file and names public sources"


class Actor:
    """A multilayer perceptron, sampled from its own Gaussian if given a generator.

    h = clip((observation - obs_mean) / obs_std, -obs_clip, obs_clip)
    h = activation(w_i h + b_i), for every layer but the last
    u = w_last h + b_last + exp(clip(log_std + log_std_w h, -20, 2)) N(0, 1)
    action = tanh(u) if output is "tanh", else clip(u, -1, 1)
    """

    def __init__(self, path: Path, rng: np.random.Generator | None = None) -> None:
        if not reachable(path).is_file():
            raise UserError(f"{path} does not exist. Pretrained actors are not shipped: {LAYOUT}.")
        with reading(str(path)), path.open("rb") as file:
            arrays = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
        self.path, self.rng = path, rng
        try:
            self.mean, self.std, self.limit = (arrays[key] for key in ("obs_mean", "obs_std", "obs_clip"))
            self.layers = [(arrays[f"w{i}"], arrays[f"b{i}"]) for i in range(arrays["n_layers"])]
            self.activation = ACTIVATIONS[str(arrays["activation"])]
            self.squash = {"tanh": True, "clip": False}[str(arrays["output"])]
            if rng:
                self.log_std, self.log_std_w = arrays["log_std"], arrays.get("log_std_w")
            self._act(self.mean, rng and np.random.default_rng(0))
        except KeyError as error:
            raise UserError(f"{path}: {error} is missing or unknown; {LAYOUT}.") from error
        except (IndexError, TypeError, ValueError) as error:
            raise UserError(f"{path}: its arrays do not fit together ({error}); {LAYOUT}.") from error

    def __call__(self, observation: np.ndarray) -> np.ndarray:
        if np.shape(observation) != self.mean.shape:
            raise UserError(
                f"{self.path} takes {self.mean.size} observations, not shape {np.shape(observation)}. "
                "Check the environment's id and arguments."
            )
        return self._act(observation, self.rng)

    def _act(self, observation: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        hidden = ((observation.astype(np.float32) - self.mean) / self.std).clip(-self.limit, self.limit)
        for weight, bias in self.layers[:-1]:
            hidden = self.activation(weight @ hidden + bias)
        weight, bias = self.layers[-1]
        action = weight @ hidden + bias
        if rng:
            log_std = self.log_std + (0 if self.log_std_w is None else self.log_std_w @ hidden)
            action = rng.normal(action, np.exp(np.clip(log_std, -20, 2)))
        return np.tanh(action) if self.squash else action.clip(-1, 1)
