import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from maskedrl.errors import UserError
from maskedrl.nn import VectorQuantizer, add_task, per_task, set_task
from maskedrl.optim import MaskedAdam


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def train(vq, draw, steps, forward=None):
    opt = MaskedAdam(vq.parameters(), lr=1e-3)
    for _ in range(steps):
        (vq if forward is None else forward)(draw().to(vq.codebook.device).requires_grad_())[2].backward()
        opt.step()
        opt.zero_grad()
        vq.project_()
    return vq


def share_in_use(vq, z):
    return len(vq.eval()(z.to(vq.codebook.device))[1].unique()) / vq.num_codes


def assert_same_state(a, b):
    assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)


def test_values_and_gradients_are_those_of_the_formula(device):
    vq = VectorQuantizer(16, 3, commitment=0.4).to(device)
    z = torch.randn(7, 9, 3, device=device, requires_grad=True)
    quantized, index, loss = vq(z)
    codes, pull = vq.codebook[index], torch.randn_like(z)
    assert torch.equal(index, (z[..., None, :].double() - vq.codebook).norm(dim=-1).argmin(-1))
    assert torch.equal(quantized, codes)
    expected = F.mse_loss(codes, z.detach()) + 0.4 * F.mse_loss(z, codes.detach())
    assert_close(loss, expected)
    assert_close(
        torch.autograd.grad(loss + (quantized * pull).sum(), [z, vq.codebook]),
        torch.autograd.grad(expected + (z * pull).sum(), [z, vq.codebook]),
    )


@pytest.mark.parametrize(("centre", "spread", "batch"), [(0, 1, 2560), (50, 0.1, 2560), (50, 0.1, 32)])
def test_nearly_all_codes_are_used_on_and_off_centre(device, centre, spread, batch):
    vq = train(VectorQuantizer(512, 2).to(device), lambda: centre + spread * torch.randn(batch, 2), 20)
    assert share_in_use(vq, centre + spread * torch.randn(20_000, 2)) >= 0.95


def test_dead_codes_follow_data_that_moves_away(device):
    vq = train(VectorQuantizer(512, 2).to(device), lambda: torch.randn(2560, 2), 3)
    train(vq, lambda: 30 + torch.randn(2560, 2), 30)
    assert share_in_use(vq, 30 + torch.randn(20_000, 2)) >= 0.95


def test_autocast_changes_no_choice_and_keeps_the_input_dtype(device):
    z = 20 + torch.randn(600, 2, device=device)
    vq = train(VectorQuantizer(512, 2).to(device), z.clone, 1).eval()
    with torch.autocast(device, torch.bfloat16):
        index, (quantized, _, loss) = vq(z)[1], vq(z.bfloat16())
    assert torch.equal(index, vq(z)[1])
    assert (quantized.dtype, loss.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_non_finite_row_spares_the_codebook_and_shows_in_the_output(device, bad):
    z = torch.randn(40, 2, device=device)
    z[5, 0] = bad
    vq = train(VectorQuantizer(64, 2, max_sq_norm=3).to(device), z.clone, 5)
    assert all(tensor.isfinite().all() for tensor in vq.state_dict().values())
    quantized, index, loss = vq.eval()(z)
    assert (index == -1).nonzero().tolist() == quantized.isnan().any(1).nonzero().tolist() == [[5]]
    assert_close(loss, vq(z[index >= 0])[2])


def test_projection_moves_only_the_codes_outside_the_ball():
    vq = VectorQuantizer(3, 2, max_sq_norm=4)
    vq.codebook.data = torch.tensor([[0, 0], [1, -1], [6.0, 8]])
    assert_close(vq.project_().codebook, torch.tensor([[0, 0], [1, -1], [1.2, 1.6]]))
    vq(100 + torch.randn(9, 2))
    assert_close(vq.codebook.square().sum(1), torch.full((3,), 4.0))


@pytest.mark.parametrize("how", ["freeze", "load", "deepcopy"])
def test_a_frozen_codebook_stays_fixed_in_train_mode(device, how):
    finished = train(VectorQuantizer(8, 2, max_sq_norm=3).to(device), lambda: torch.randn(99, 2), 3).freeze()
    vq, before = finished, copy.deepcopy(finished)
    if how == "load":
        vq = train(VectorQuantizer(8, 2, max_sq_norm=3).to(device), lambda: torch.randn(99, 2), 1)
        vq.load_state_dict(finished.state_dict())
    elif how == "deepcopy":
        vq = copy.deepcopy(finished)
    assert_same_state(train(vq.train(), lambda: 9 + torch.randn(999, 2), 3), before)


def test_loading_an_unfrozen_state_resumes_training_to_the_bit():
    z = torch.randn(900, 2)
    vq, resumed = train(VectorQuantizer(8, 2), z.clone, 2), VectorQuantizer(8, 2, seed=1).freeze()
    resumed.load_state_dict(vq.state_dict())
    assert_same_state(train(resumed, lambda: z + 9, 4), train(vq, lambda: z + 9, 4))


def test_evaluation_and_empty_batches_change_nothing():
    vq = VectorQuantizer(8, 2)
    assert vq(torch.zeros(0, 2))[2] == 0
    with torch.no_grad():
        vq(torch.randn(50, 2))
    vq.eval()(torch.randn(50, 2))
    assert_same_state(vq, VectorQuantizer(8, 2))


def test_the_global_generator_is_neither_read_nor_moved():
    z, state = torch.randn(100, 2), torch.get_rng_state()
    first = train(VectorQuantizer(8, 2), z.clone, 2)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(1)
    assert_same_state(first, train(VectorQuantizer(8, 2), z.clone, 2))
    assert not torch.equal(first.codebook, train(VectorQuantizer(8, 2, seed=1), z.clone, 2).codebook)


def test_ranks_agree_on_the_codebook_once_buffers_are_broadcast():
    ranks = VectorQuantizer(8, 2), VectorQuantizer(8, 2)
    for _ in range(2):
        for source, target in zip(ranks[0].buffers(), ranks[1].buffers(), strict=True):
            target.copy_(source)
        for vq in ranks:
            vq(torch.randn(50, 2))
    assert torch.equal(ranks[0].codebook, ranks[1].codebook)


def test_activation_checkpointing_changes_nothing():
    z, vq = torch.randn(50, 2), VectorQuantizer(8, 2)
    train(vq, z.clone, 3, lambda z: checkpoint(vq, z, use_reentrant=False))
    assert_same_state(vq, train(VectorQuantizer(8, 2), z.clone, 3))


def test_each_task_has_a_codebook_and_a_freeze_of_its_own():
    def draw():
        return torch.randn(99, 2)

    z, vq = draw(), per_task(VectorQuantizer(8, 2), 2)
    before = train(vq, draw, 3).freeze()(z)
    set_task(vq, 1)
    train(vq, draw, 3).freeze()
    set_task(vq, add_task(vq))
    assert train(vq, lambda: 50 + draw(), 3).codebook.min() > 40
    loaded = per_task(VectorQuantizer(8, 2), 3)
    loaded.load_state_dict(vq.state_dict())
    set_task(loaded, 0)
    assert_close(train(loaded, lambda: 9 + draw(), 12)(z), before, rtol=0, atol=0)


def test_training_reads_no_value_on_the_host():
    # Meta tensors have no values, so anything that would wait for a GPU raises.
    train(VectorQuantizer(8, 2, max_sq_norm=3).to("meta"), lambda: torch.randn(20, 2), 2)


def test_compiles_whole_and_stays_frozen_under_weight_decay():
    z, vq = torch.randn(50, 2), VectorQuantizer(8, 2)
    compiled = torch.compile(vq, fullgraph=True, backend="aot_eager")
    train(vq, z.clone, 3, compiled)
    assert_close(vq.state_dict(), train(VectorQuantizer(8, 2), z.clone, 3).state_dict())
    before = vq.freeze()(z)
    assert_close(train(vq, lambda: z + 9, 20, compiled)(z), before, rtol=0, atol=0)


def test_bad_input_is_refused():
    for arguments in [(0, 2), (4, 0), (4, 2, -1), (4, 2, 0.25, 0)]:
        with pytest.raises(UserError):
            VectorQuantizer(*arguments)
    with pytest.raises(UserError, match=r"\(\.\.\., 2\)"):
        VectorQuantizer(4, 2)(torch.zeros(6, 4))
