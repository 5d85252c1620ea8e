"""One update of P2DT at the paper's size (batch 64, context 20, width 128) on its third task."""

import pytest
import torch

import maskedrl
from benchmarks.stock_transformer import StockTransformer
from benchmarks.stock_unet import times_mask
from benchmarks.test_update import assert_same_losses
from benchmarks.workloads import task_masks
from maskedrl.models import DecisionTransformer
from maskedrl.optim import MaskedAdam, fold_penalty

OBS_DIMS, ACT_DIMS, BATCH, CONTEXT, CLIP = (17, 11, 17), (6, 3, 6), 64, 20, 0.25
ADAM = {"lr": 1e-4, "weight_decay": 1e-4}


def random_batch():
    """One window in eight starts with padding."""
    steps = torch.arange(CONTEXT)
    padding = torch.randint(CONTEXT, (BATCH, 1)) * (torch.arange(BATCH)[:, None] % 8 == 0)
    states, actions = (torch.randn(BATCH, CONTEXT, dims[-1]) for dims in (OBS_DIMS, ACT_DIMS))
    return (
        torch.rand(BATCH, CONTEXT),
        states,
        actions,
        torch.randint(980, (BATCH, 1)) + steps,
        steps >= padding,
    )


def action_loss(predicted, batch):
    actions, valid = batch[2], batch[4]
    return ((predicted - actions).square().mean(2) * valid).sum() / valid.sum()


def past_tasks(net):
    """Two tasks' Fisher information and weights by name, and the same folded into one penalty."""
    shared = set(net.shared_parameters())
    named = {name: p for name, p in net.named_parameters() if p in shared}
    past, penalty = [], None
    for _ in range(2):
        fisher = {name: torch.rand_like(p) for name, p in named.items()}
        past += [(name, fisher[name], p.detach().clone()) for name, p in named.items()]
        penalty = fold_penalty(penalty, {p: fisher[name] for name, p in named.items()})
        for p in shared:
            p.data += 0.002 * torch.randn_like(p)
    return past, penalty


def our_updater(net, penalty, batch):
    optimizer = MaskedAdam(net.parameters(), penalty=penalty, max_grad_norm=CLIP, **ADAM)
    generator = torch.Generator().manual_seed(0)

    def update():
        optimizer.zero_grad()
        loss = action_loss(net(*batch, generator), batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return update


def stock_updater(net, past, batch, compiled):
    optimizer = torch.optim.AdamW(net.parameters(), fused=True, **ADAM)
    terms = [(net.get_parameter(name), fisher, then) for name, fisher, then in past]

    @torch.compile(disable=not compiled)
    def losses():
        penalty = sum((fisher * (p - then).square()).sum() for p, fisher, then in terms) / 2
        return action_loss(net(*batch), batch), penalty

    def update():
        optimizer.zero_grad()
        loss, penalty = losses()
        (loss + penalty).backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), CLIP, foreach=True)
        optimizer.step()
        return loss.detach()

    return update


@pytest.mark.parametrize("case", ["paper", "no_dropout", "compiled"])
@pytest.mark.parametrize("masked", [False, True], ids=["penalty", "masks"])
def test_p2dt_update(compare, masked, case):
    net = DecisionTransformer(OBS_DIMS, ACT_DIMS, dropout=0 if case == "no_dropout" else 0.1, masked=masked)
    maskedrl.set_task(net, 2)
    batch, (past, penalty) = random_batch(), past_tasks(net)
    stock = times_mask(StockTransformer(net), task_masks(net, 2) if masked else {})
    ours = our_updater(net, penalty, batch)
    baseline = stock_updater(stock, past, batch, compiled=case == "compiled")
    net.eval(), stock.eval()  # the two sides draw different dropout masks
    with torch.compiler.set_stance("force_eager"):
        assert_same_losses([ours, baseline])
    net.train(), stock.train()
    name = ("mask * weight" if masked else "autograd penalty") + ", SDPA, fused AdamW"
    target = (2.2 if masked else 1.5) if case == "paper" else None
    compare(ours, {name + ", compiled" * (case == "compiled"): baseline}, target, turn=0.2)
