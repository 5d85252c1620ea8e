"""Small models of many families, each with a batch and a way to call it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

import maskedrl
from benchmarks.stock_unet import StockUNet


@dataclass
class Case:
    build: Callable
    inputs: Callable
    call: Callable = lambda model, inputs: model(*inputs)


def normal(*shapes):
    return lambda: [torch.randn(shape) for shape in shapes]


def mlp():
    return nn.Sequential(nn.Linear(12, 32), nn.LayerNorm(32), nn.Tanh(), nn.Linear(32, 4))


def normed_mlp():
    return nn.Sequential(nn.Linear(12, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 4))


def conv_norm(inputs, outputs, **options):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, **options), nn.BatchNorm2d(outputs))


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = conv_norm(3, 8, stride=2, bias=False)
        self.blocks = nn.ModuleList(
            nn.Sequential(conv_norm(8, 8), nn.ReLU(inplace=True), conv_norm(8, 8, groups=groups))
            for groups in (1, 8)
        )
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = F.relu(x + block(x))
        return self.head(x.mean((2, 3)))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(6, 8, bidirectional=True), nn.GRU(16, 8)
        self.attention = nn.MultiheadAttention(8, 2, kdim=16, vdim=16, add_bias_kv=True)

    def forward(self, x):
        memory = self.lstm(x)[0]
        return self.attention(self.gru(memory)[0], memory, memory)[0]


class TiedAutoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Conv1d(6, 9, 3), nn.ConvTranspose1d(9, 6, 3)
        self.decode.weight = self.encode.weight
        self.again = self.encode

    def forward(self, x):
        return self.again(self.decode(self.encode(x).tanh()))


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Oddities(nn.Sequential):
    """A container with tensors of its own, buffers rebound or filled in late, and wrapped weights."""

    def __init__(self):
        super().__init__(
            parametrizations.weight_norm(nn.Linear(12, 16)),
            nn.PReLU(),
            parametrizations.spectral_norm(nn.Linear(16, 16)),
            nn.utils.spectral_norm(nn.Linear(16, 16)),
            Doubled(16, 4),
        )
        self.gain = nn.Parameter(torch.ones(4))
        self.register_buffer("mean", torch.zeros(12))
        self.register_buffer("initial_mean", torch.zeros(12))
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("last", None, persistent=False)
        self.num_tasks = "the model's own attribute"

    def forward(self, x):
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
            self.count += 1
            self.last = x
        return self.gain * super().forward(x - self.mean) + self.count / 1000


class Lists(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrices = nn.ParameterList([torch.randn(12, 12) / 3, torch.randn(12, 8) / 3])
        self.shifts = nn.ParameterDict({"first": torch.zeros(12)})
        self.pair, self.volume = nn.Bilinear(8, 8, 8), nn.Conv3d(8, 4, 1)
        self.up = nn.ConvTranspose2d(4, 2, 2)

    def forward(self, x):
        x = x + self.shifts["first"]
        for matrix in self.matrices:
            x = (x @ matrix).tanh()
        return self.up(self.volume(self.pair(x, x)[..., None, None, None])[..., 0])


def hugging_face(name, config, **settings):
    transformers = pytest.importorskip("transformers")
    return getattr(transformers, name)(getattr(transformers, config)(**settings))


def hugging_face_case(name, config, inputs, output=0, **settings):
    build = partial(hugging_face, name, config, **settings)
    return Case(build, inputs, lambda model, inputs: model(**inputs)[output])


def tokens(*names):
    return lambda: {name: torch.randint(3, 30, (2, 6)) for name in ("input_ids", *names)}


def images():
    return {"pixel_values": torch.randn(2, 3, 16, 16)}


def trajectories():
    states, actions, returns = normal((2, 4, 5), (2, 4, 3), (2, 4, 1))()
    steps = torch.arange(4).repeat(2, 1)
    return {"states": states, "actions": actions, "returns_to_go": returns, "timesteps": steps}


def call_transformer(model, inputs):
    # With padding, evaluation takes the fast path on nested tensors.
    return model(*inputs, src_key_padding_mask=torch.arange(5) >= torch.tensor([[5], [3]]))


GPT = {"n_layer": 1, "n_head": 2, "vocab_size": 30, "bos_token_id": 0, "eos_token_id": 0}
ENCODER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}

CASES = {
    "mlp": Case(mlp, normal((8, 12))),
    "unet": Case(
        lambda: StockUNet(6, 16, (1, 2)), lambda: [torch.randn(4, 6, 8), torch.arange(4), torch.rand(4, 1)]
    ),
    "transformer": Case(
        lambda: nn.Transformer(16, 2, 1, 1, 32, batch_first=True),
        normal((2, 5, 16), (2, 4, 16)),
        call_transformer,
    ),
    "resnet": Case(ResNet, normal((4, 3, 8, 8))),
    "gpt2": hugging_face_case("GPT2LMHeadModel", "GPT2Config", tokens(), n_embd=16, n_positions=8, **GPT),
    "decision_transformer": hugging_face_case(
        "DecisionTransformerModel",
        "DecisionTransformerConfig",
        trajectories,
        1,
        state_dim=5,
        act_dim=3,
        hidden_size=16,
        max_ep_len=8,
        n_positions=16,
        **GPT,
    ),
    "recurrent": Case(Recurrent, normal((5, 2, 6))),
    "tied_autoencoder": Case(TiedAutoencoder, normal((2, 6, 7))),
    "oddities": Case(Oddities, normal((8, 12))),
    "lists": Case(Lists, normal((8, 12))),
    "bert": hugging_face_case("BertForMaskedLM", "BertConfig", tokens(), vocab_size=30, **ENCODER),
    "llama": hugging_face_case("LlamaForCausalLM", "LlamaConfig", tokens(), vocab_size=30, **ENCODER),
    "t5": hugging_face_case(
        "T5ForConditionalGeneration",
        "T5Config",
        tokens("decoder_input_ids"),
        vocab_size=30,
        d_model=16,
        d_kv=8,
        d_ff=32,
        num_layers=1,
        num_heads=2,
    ),
    "vit": hugging_face_case(
        "ViTForImageClassification", "ViTConfig", images, image_size=16, patch_size=8, **ENCODER
    ),
    "convnext": hugging_face_case(
        "ConvNextForImageClassification",
        "ConvNextConfig",
        images,
        num_stages=2,
        hidden_sizes=[8, 16],
        depths=[1, 1],
    ),
    "mamba": hugging_face_case(
        "MambaForCausalLM",
        "MambaConfig",
        tokens(),
        vocab_size=30,
        hidden_size=16,
        state_size=4,
        num_hidden_layers=1,
    ),
    "wav2vec2": hugging_face_case(
        "Wav2Vec2Model",
        "Wav2Vec2Config",
        lambda: {"input_values": torch.randn(2, 64)},
        conv_dim=(8, 8),
        conv_stride=(2, 2),
        conv_kernel=(4, 3),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        mask_time_prob=0.0,
        layerdrop=0.0,
        **ENCODER,
    ),
}


def fit(model, optimizer, steps=3, x=None, **zero_grad):
    """Train an MLP on a new random task."""
    parameter = next(model.parameters())
    x, y = (torch.randn(16, 12) if x is None else x).to(parameter), torch.randn(16, 4).to(parameter)

    def closure():
        optimizer.zero_grad(**zero_grad)
        loss = F.mse_loss(model(x), y)
        loss.backward()
        return loss

    model.train()
    return [optimizer.step(closure) for _ in range(steps)]


def outputs(model, task):
    """An MLP's outputs on a fixed batch."""
    maskedrl.set_task(model, task)
    with torch.no_grad():
        return model.eval()(torch.linspace(-2, 2, 60).view(5, 12).to(next(model.parameters())))
