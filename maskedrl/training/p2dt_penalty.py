"""P2DT's penalty (Equations 4 and 5): how much finished tasks depend on each shared weight."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from maskedrl.optim import fold_penalty

# Draws a batch of windows, and gives the predicted and recorded actions (B, K, A) and `valid` (B, K).
Predictor = Callable[[torch.Generator], tuple[Tensor, Tensor, Tensor]]


def estimate_fisher(
    network: nn.Module, parameters: Sequence[Tensor], predict: Predictor, batches: int, seed: int
) -> Tensor:
    """The diagonal Fisher information of `parameters`, end to end: the mean of (d action / d weight)^2.

    That is the Fisher information of a unit Gaussian around each predicted number. Residuals drawn from that
    Gaussian are independent, so the square of a batch's gradient is on average the sum of its samples'
    squares, and one backward pass serves a batch. Dropout is off. Weights and `.grad` are not touched.
    """
    generator = torch.Generator(parameters[0].device).manual_seed(seed)
    total = torch.zeros_like(parameters_to_vector(parameters))
    training = network.training
    network.eval()
    try:
        for _ in range(batches):
            with torch.enable_grad():
                predicted, _, valid = predict(generator)
            residuals = torch.randn(predicted.shape, generator=generator, device=predicted.device)
            gradients = torch.autograd.grad(predicted, parameters, residuals * valid[..., None])
            squares = torch.cat([gradient.flatten() for gradient in gradients]).square()
            total += squares / (valid.sum() * predicted.shape[2])
    finally:
        network.train(training)
    return total / batches


class Consolidation(nn.Module):
    """All finished tasks' penalties as one: the sum of importance * (weight - anchor)^2 / 2."""

    importance: Tensor
    anchor: Tensor

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        super().__init__()
        for name in ("importance", "anchor"):
            self.register_buffer(name, torch.zeros(sum(parameter.numel() for parameter in parameters)))

    @torch.no_grad()
    def add(self, parameters: Sequence[Tensor], fisher: Tensor) -> None:
        """Also hold `parameters` to their present values, as firmly as `fisher` says."""
        weights = parameters_to_vector(parameters)
        folded = fold_penalty({weights: (self.importance, self.anchor)}, {weights: fisher})
        self.importance, self.anchor = folded[weights]

    def penalty(self, parameters: Sequence[Tensor], strength: float) -> dict[Tensor, tuple[Tensor, Tensor]]:
        """The penalty times `strength`, as MaskedAdam takes it."""
        sizes = [parameter.numel() for parameter in parameters]
        terms = zip(parameters, self.importance.split(sizes), self.anchor.split(sizes), strict=True)
        return {p: (strength * importance.view_as(p), anchor.view_as(p)) for p, importance, anchor in terms}
