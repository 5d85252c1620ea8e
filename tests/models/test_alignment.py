import torch
from hypothesis import given
from hypothesis import strategies as st

from maskedrl.models import QuantizedAutoencoder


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
        autoencoder.quantizer.project_()
    x = torch.randn(500, 3)
    z = autoencoder.eval().encode(x)
    assert (autoencoder.decode(z) - x).square().mean() < 0.1
    assert z.view(-1, 2).square().sum(1).max() <= 0.2 + 1e-5
