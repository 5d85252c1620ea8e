"""Elastic weight consolidation (Kirkpatrick et al., 2017), which is P2DT's Equations 4 and 5."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from maskedrl.optim import fold_penalty
from maskedrl.training.core.config import Count, NonNegative, Section
from maskedrl.training.core.examples import Examples
from maskedrl.training.core.method import Phase
from maskedrl.training.core.seeds import derive_seed
from maskedrl.training.strategies.base import Strategy

if TYPE_CHECKING:
    from maskedrl.training.learners.continual import Continual

# Draws a batch of windows, and gives the network's outputs (B, K, A) and `valid` (B, K).
Predictor = Callable[[torch.Generator], tuple[Tensor, Tensor]]

# P2DT's own values, by preset.
TRANSFORMER: Mapping[str, Mapping[str, Any]] = {
    "small": {"penalty": 5.0},
    "paper": {"penalty": 0.5, "fisher_batches": 100},
}


class EWCSettings(Section):
    penalty: NonNegative = 100.0
    fisher_batches: Count = 50


class EWC(Strategy):
    """Adds `penalty` / 2 times the sum of F (w - w*)^2 over the earlier tasks and the shared weights."""

    Settings = EWCSettings

    @classmethod
    def defaults(cls, method: str, preset: str) -> Mapping[str, Any]:
        return TRANSFORMER.get(preset, {}) if method in ("p2dt", "dt") else {}

    def build(self, learner: "Continual") -> None:
        super().build(learner)
        self.consolidation = Consolidation(learner.shared_parameters())

    def learn(self, learner: "Continual", examples: Examples, steps: int) -> Iterator[Phase]:
        phase, shared, task = learner.phase(steps, [examples]), learner.shared_parameters(), examples.task
        if set(shared).isdisjoint(phase.parameters):  # they are frozen, which protects them already
            yield phase
            return
        strength = self.settings.penalty if task else 0
        yield replace(phase, penalty=self.consolidation.penalty(shared, strength) if strength else {})

        def predict(generator: torch.Generator) -> tuple[Tensor, Tensor]:
            return learner.predict(task, examples.sample(learner.config.batch_size, generator), generator)

        # After the last task too, since a run can be given more.
        seed = derive_seed(learner.config.seed, learner.tasks[task].name, "fisher")
        fisher = estimate_fisher(learner, shared, predict, self.settings.fisher_batches, seed)
        self.consolidation.add(shared, fisher)


def estimate_fisher(
    network: nn.Module, parameters: Sequence[Tensor], predict: Predictor, batches: int, seed: int
) -> Tensor:
    """The diagonal Fisher information of `parameters`, end to end: the mean of (d output / d weight)^2.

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
                predicted, valid = predict(generator)
            residuals = torch.randn(predicted.shape, generator=generator, device=predicted.device)
            gradients = torch.autograd.grad(predicted, parameters, residuals * valid[..., None])
            squares = torch.cat([gradient.flatten() for gradient in gradients]).square()
            total += squares / (valid.sum().clamp(min=1) * predicted.shape[2])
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
