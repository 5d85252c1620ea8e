"""Saved tensors whose names and shapes are not known when a model is built."""

from typing import Any

import torch
from torch import Tensor, nn


class Elastic(nn.Module):
    """A dictionary of buffers. Loading a state makes it hold that state's entries, whatever they are."""

    _home: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("_home", torch.empty(0), persistent=False)  # follows the module's device

    def __getitem__(self, name: str) -> Tensor:
        return self.get_buffer(name)

    def __setitem__(self, name: str, tensor: Tensor) -> None:
        self.register_buffer(name, tensor)

    def names(self) -> list[str]:
        return sorted(self._buffers.keys() - {"_home"})

    def clear(self) -> None:
        for name in self.names():
            delattr(self, name)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        saved = {key[len(prefix) :]: tensor for key, tensor in state_dict.items() if key.startswith(prefix)}
        # An entry that fits is filled in place, since an optimiser may hold it.
        for name in self.names():
            if name not in saved or (saved[name].shape, saved[name].dtype) != (
                self[name].shape,
                self[name].dtype,
            ):
                delattr(self, name)
        for name in saved.keys() - self._buffers.keys():
            self[name] = torch.empty_like(saved[name], device=self._home.device)
        super()._load_from_state_dict(state_dict, prefix, *args)
