import pytest
import torch
from torch import nn

import maskedrl
from maskedrl.errors import UserError
from maskedrl.nn import MaskedLinear
from tests.nn.models import CASES, Doubled, fit, mlp, outputs


def kinds(model):
    return {name: row.kind for row in maskedrl.summary(model).rows for name in row.names}


def test_every_tensor_is_accounted_for(capsys):
    model = nn.Sequential(
        nn.Embedding(10, 8),
        nn.MultiheadAttention(8, 2, bias=False),
        nn.Linear(2, 8),
        nn.Conv2d(4, 4, 1, bias=False),
        nn.InstanceNorm1d(8, track_running_stats=True),
        nn.Linear(8, 8, bias=False),
    )
    model[2].bias.requires_grad_(False)
    assert kinds(maskedrl.convert(model, 4, shared="5")) == {
        **dict.fromkeys(["0.weight", "1.in_proj_weight", "1.out_proj.weight", "3.weight"], "masked"),
        **dict.fromkeys(["2.weight", "4.running_mean", "4.running_var", "4.num_batches_tracked"], "per task"),
        "2.bias": "shared, frozen",
        "5.weight": "shared, can forget",
    }
    assert "1.in_proj_weight" in capsys.readouterr().out


def test_summary_counts_capacity_and_bytes():
    model = maskedrl.convert(nn.Linear(40, 10), 2, density=[0.5, 0.25])
    report = maskedrl.summary(model)
    assert (report.used, report.free) == (300, 100)
    assert report.bytes == sum(tensor.nbytes for tensor in model.state_dict().values())
    assert report.rows[0].backend == maskedrl.ops.backend.select("conv1d", torch.device("cpu"))
    owners = maskedrl.assemble(model)[1]["weight"]
    assert [(owners == task).sum(1).unique().tolist() for task in (0, 1)] == [[20], [10]]


def test_gpt2_has_its_projections_and_tied_embedding_masked():
    model = maskedrl.convert(CASES["gpt2"].build(), 4)
    weights, owners = maskedrl.assemble(model)
    assert (owners["transformer.h.0.attn.c_attn.weight"] == 1).sum(0).unique().tolist() == [4]
    assert weights["lm_head.weight"] is weights["transformer.wte.weight"]
    plain = maskedrl.export(model)
    assert plain.lm_head.weight is plain.transformer.wte.weight


def test_pretrained_embeddings_are_frozen_unless_named():
    def convert(**options):
        return kinds(maskedrl.convert(CASES["gpt2"].build(), 2, pretrained=True, **options))

    default, named = convert(), convert(include=["*.wte", "*.attn"])
    assert default["lm_head.weight"] == named["transformer.h.0.mlp.c_fc.weight"] == "shared, frozen"
    assert named["lm_head.weight"] == default["transformer.h.0.mlp.c_fc.weight"] == "masked delta"
    assert named["transformer.h.0.mlp.c_fc.bias"] == "per task"


def test_pretrained_deltas_may_be_thin_or_overlap():
    thin = maskedrl.convert(nn.Linear(20, 50), 2, pretrained=True, density=0.01)
    dense = maskedrl.convert(nn.Linear(20, 50), 5, pretrained=True, density=0.5)
    assert len(maskedrl.task_parameters(thin, 1)[0]) == 10
    assert len(maskedrl.task_parameters(dense, 4)[0]) == 500
    with pytest.raises(UserError, match="frozen"):
        nn.init.zeros_(thin.weight)
    assert thin.weight.all()


def test_layers_left_out_of_include_are_kept_per_task():
    found = kinds(maskedrl.convert(mlp(), 2, include="3"))
    assert (found["0.weight"], found["3.weight"]) == ("per task", "masked")


def test_the_users_masks_are_kept_with_the_weights_under_them():
    stock, masks = mlp(), torch.rand(2, 32, 12) < 0.6
    weight, owners = stock[0].weight.clone(), torch.randint(-1, 2, (4, 32))
    model = maskedrl.convert(stock, 2, masks={"0": masks, "3.weight": owners})
    for task in range(2):
        plain = maskedrl.export(model, task)
        assert torch.equal(plain[0].weight, weight * masks[task])
        assert torch.equal(plain[3].weight != 0, owners == task)
    with pytest.raises(UserError, match="overlaps"):
        maskedrl.assemble(model)


def test_a_task_reads_earlier_weights_as_they_are_now():
    model = maskedrl.convert(nn.Linear(12, 4), 3, read_earlier=True)
    maskedrl.set_task(model, 1)
    with torch.no_grad():
        maskedrl.task_parameters(model, 0)[0].add_(1)
    weights, owners = maskedrl.assemble(model)
    assert torch.equal(model.weight, weights["weight"] * (owners["weight"] <= 1))


def test_hooks_references_and_subclasses_survive():
    model = nn.Sequential(nn.Linear(8, 8), Doubled(8, 8))
    first, seen, x = model[0], [], torch.randn(2, 8)
    first.register_forward_hook(lambda *_: seen.append(1))
    maskedrl.convert(model, 2)
    assert type(first) is MaskedLinear
    assert isinstance(model[1], Doubled)
    torch.testing.assert_close(model(x), 2 * (first(x) @ model[1].weight.T + model[1].bias))
    assert len(seen) == 2


def test_masks_differ_between_layers_and_use_no_global_randomness():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
    state = torch.get_rng_state()
    owners = maskedrl.assemble(maskedrl.convert(model, 4))[1]
    assert not torch.equal(owners["0.weight"], owners["1.weight"])
    assert torch.equal(torch.get_rng_state(), state)


def test_each_output_of_a_grouped_transposed_convolution_has_inputs():
    model = maskedrl.convert(nn.ConvTranspose1d(24, 8, 1, groups=8), 3)
    assert (maskedrl.assemble(model)[1]["weight"].view(8, 3).sort().values == torch.arange(3)).all()


def test_masked_layers_mix_with_converted_ones():
    model = nn.Sequential(MaskedLinear(12, 8, num_tasks=2), nn.LayerNorm(8), nn.Linear(8, 4))
    maskedrl.convert(model, 2)
    before = outputs(model, 1)
    maskedrl.set_task(model, 0)
    fit(model, torch.optim.AdamW(model.parameters()))
    assert torch.equal(outputs(model, 1), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_tasks": 0}, "num_tasks"),
        ({"seed": "a"}, "seed"),
        ({"density": 0.6}, "add up to 1.2"),
        ({"density": [0.5]}, "density"),
        ({"density": float("nan")}, "density"),
        ({"include": ["0", "encoder"]}, "'encoder' matches no"),
        ({"include": "1"}, "matches no trainable weight"),
        ({"shared": "head"}, "'head' matches no"),
        ({"shared": "*"}, "nothing to convert"),
        ({"shared": "0", "per_task": "*.bias"}, "both"),
        ({"masks": {"9": []}}, "'9'"),
        ({"masks": {"3": torch.ones(4, 32, dtype=torch.bool)}}, "2 bool masks"),
        ({"masks": {"3": torch.ones(2, 4, 32)}}, "2 bool masks"),
        ({"masks": {"3": torch.full((4, 32), 2)}}, "owners"),
    ],
)
def test_bad_options_raise_and_change_nothing(options, message):
    model = mlp()
    before = dict(model.named_parameters())
    with pytest.raises(UserError, match=message):
        maskedrl.convert(model, **{"num_tasks": 2, **options})
    assert type(model[0]) is nn.Linear
    assert dict(model.named_parameters()) == before


def clashing():
    layer = nn.Linear(4, 4)
    layer.task0_bias = 1
    return layer


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.LazyLinear(4), "run the model once"),
        (lambda: maskedrl.convert(mlp(), 2), "converted already"),
        (lambda: maskedrl.convert(mlp(), 3), "already holds 3"),
        (lambda: mlp().requires_grad_(False), "frozen"),
        (clashing, "task0_bias"),
    ],
)
def test_models_that_cannot_be_converted_raise(build, message):
    with pytest.raises(UserError, match=message):
        maskedrl.convert(build(), 2)


def test_an_optimiser_made_before_conversion_raises():
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    with pytest.raises(UserError, match="before convert"):
        fit(maskedrl.convert(model, 2), optimizer)


def test_a_stock_model_has_no_tasks():
    with pytest.raises(UserError, match="convert"):
        maskedrl.set_task(mlp(), 0)


def test_converting_again_takes_in_a_new_module_and_leaves_shared_ones():
    model = maskedrl.convert(mlp(), 2, shared="0")
    before = [outputs(model, task) for task in range(2)]
    maskedrl.convert(model.append(nn.Linear(4, 4)), 2)
    assert [kinds(model)[name] for name in ("0.weight", "4.weight")] == ["shared, can forget", "masked"]
    assert all(torch.equal(outputs(model[:4], task), before[task]) for task in range(2))
    assert type(maskedrl.export(model)[0]) is nn.Linear


def test_tags_on_a_parameter_reach_every_task():
    layer = nn.Linear(4, 4)
    layer.bias._no_weight_decay = True
    maskedrl.add_task(maskedrl.convert(layer, 2))
    tagged = [name for name, parameter in layer.named_parameters() if hasattr(parameter, "_no_weight_decay")]
    assert tagged == ["task0_bias", "task1_bias", "task2_bias"]
