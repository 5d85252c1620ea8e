import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Normal, kl_divergence

from maskedrl.models import Autoencoder, QuantizedAutoencoder, VariationalAutoencoder


@given(dim=st.integers(1, 40), latents=st.integers(1, 6), code_dim=st.integers(1, 3))
def test_any_space_becomes_a_row_of_codes(dim, latents, code_dim):
    autoencoder = QuantizedAutoencoder(dim, latents, code_dim=code_dim, codes=8, hidden=8).eval()
    z = autoencoder.encode(torch.randn(5, dim))
    assert z.shape == (5, latents * code_dim)
    gaps = (z.view(-1, 1, code_dim) - autoencoder.quantizer.codebook).abs().amax(-1)
    assert gaps.amin(1).max() < 1e-6
    assert autoencoder.decode(z).shape == (5, dim)


def test_learns_to_reconstruct_within_the_constraint():
    autoencoder = QuantizedAutoencoder(3, 3, codes=64, hidden=32, max_sq_norm=0.2)
    optimizer = torch.optim.Adam(autoencoder.parameters(), lr=3e-3)
    for _ in range(300):
        optimizer.zero_grad()
        autoencoder.loss(torch.randn(64, 3)).backward()
        optimizer.step()
        autoencoder.constrain()
    x = torch.randn(500, 3)
    z = autoencoder.eval().encode(x)
    assert (autoencoder.decode(z) - x).square().mean() < 0.1
    assert z.view(-1, 2).square().sum(1).max() <= 0.2 + 1e-5


@pytest.mark.parametrize("kind", [Autoencoder, VariationalAutoencoder])
def test_the_plainer_autoencoders_learn_to_reconstruct(kind):
    autoencoder = kind(3, 6, hidden=32)
    optimizer = torch.optim.Adam(autoencoder.parameters(), lr=3e-3)
    for _ in range(300):
        optimizer.zero_grad()
        autoencoder.loss(torch.randn(64, 3)).backward()
        optimizer.step()
    x = torch.randn(500, 3)
    z = autoencoder.encode(x)
    assert z.shape == (500, 6)
    assert torch.equal(z, autoencoder.encode(x))
    assert (autoencoder.decode(z) - x).square().mean() < 0.03


def test_the_variational_loss_is_the_error_of_a_sample_plus_the_divergence():
    autoencoder, x = VariationalAutoencoder(3, 4, hidden=8, kl_weight=0.7), torch.randn(16, 3)
    mean, log_std = autoencoder.encoder(x).chunk(2, 1)
    sample = mean + log_std.exp() * torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
    divergence = kl_divergence(Normal(mean, log_std.exp()), Normal(0, 1)).mean()
    expected = (autoencoder.decode(sample) - x).square().mean() + 0.7 * divergence
    torch.testing.assert_close(autoencoder.loss(x, torch.Generator().manual_seed(0)), expected)
    assert autoencoder.loss(1e4 * x).isfinite()
