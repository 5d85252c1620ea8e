"""The penalty of elastic weight consolidation (Kirkpatrick et al., 2017), for any number of tasks."""

from collections.abc import Mapping

import torch
from torch import Tensor

from maskedrl.errors import UserError
from maskedrl.ops.adam import as_state

Penalty = Mapping[Tensor, tuple[Tensor, Tensor]]  # parameter: (importance, anchor)


def fold_penalty(
    penalty: Penalty | None, importances: Mapping[Tensor, Tensor]
) -> dict[Tensor, tuple[Tensor, Tensor]]:
    """`penalty` plus a term that holds each key of `importances` to the weights that it has now.

    Up to a constant, sum_i F_i (w - w_i)^2 / 2 = F (w - a)^2 / 2 for the importance F = sum_i F_i and the
    anchor a = sum_i F_i w_i / F. F_i is a task's Fisher information times the penalty's strength.
    `penalty` itself is not changed.
    """
    folded = dict(penalty or {})
    for param, importance in importances.items():
        added, weights = read_term(param, importance, param)
        before, anchor = (
            read_term(param, *folded[param]) if param in folded else (torch.zeros_like(added), weights)
        )
        total = before + added
        folded[param] = total, anchor.lerp(weights, torch.where(total > 0, added / total, 1))
    return folded


def read_term(param: Tensor, importance: Tensor, anchor: Tensor) -> tuple[Tensor, Tensor]:
    """Checked copies, held as the optimiser holds its state."""
    if not all(isinstance(tensor, Tensor) for tensor in (param, importance, anchor)):
        raise UserError("a penalty must map each parameter itself, not its name, to tensors")
    if not importance.shape == anchor.shape == param.shape:
        raise UserError(
            f"an importance of shape {tuple(importance.shape)} and an anchor of {tuple(anchor.shape)} need "
            f"their parameter's, {tuple(param.shape)}"
        )
    importance, anchor = as_state(importance, param), as_state(anchor, param)
    if not ((importance >= 0) & importance.isfinite() & anchor.isfinite()).all():
        raise UserError("a penalty needs finite importances of 0 or more, and finite anchors")
    return importance, anchor
