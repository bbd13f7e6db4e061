"""An accelerated model is the same model."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fastphys.torch import accelerate
from tests.layers import relative_error
from tests.networks import NETWORKS, UNet

OURS = "_ConvolutionBackward"


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def models():
    """A model, its accelerated copy, and an input."""
    layers = nn.Conv2d(8, 16, 3, padding=1), nn.Tanh(), nn.ConvTranspose2d(16, 8, 3, 2)
    model = nn.Sequential(*layers).double()
    return model, accelerate(copy.deepcopy(model)), torch.randn(2, 8, 24, 25).double()


def loss_and_gradients(model, x):
    x = x.detach().requires_grad_()
    loss = model(x).square().mean()
    return loss, *torch.autograd.grad(loss, (x, *model.parameters()))


def assert_same(found, truth, bound=1e-12):
    for values, expected in zip(found, truth, strict=True):
        assert relative_error(values.detach().numpy(), expected.detach().numpy()) < bound


@pytest.mark.parametrize("name", NETWORKS)
def test_networks_have_the_same_loss_and_gradients(name):
    make, shape = NETWORKS[name]
    model, x = make().double(), torch.randn(1, *shape[1:]).double()
    parameters = list(model.parameters())
    keys = list(model.state_dict())
    truth = loss_and_gradients(model, x)
    assert accelerate(accelerate(model)) is model
    assert list(model.state_dict()) == keys
    assert all(a is b for a, b in zip(model.parameters(), parameters))
    assert_same(loss_and_gradients(model, x), truth)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("last", ["", "x", "weight", "x and weight"])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv2d(16, 24, 3, padding="same", padding_mode="reflect"), (3, 16, 33, 30)),
        (lambda: nn.Conv2d(3, 24, 5, 2, bias=False), (3, 3, 70, 70)),
        (lambda: nn.Conv2d(24, 24, 7, groups=24), (3, 24, 40, 40)),
        (lambda: nn.Conv3d(16, 16, 3, padding=1, padding_mode="replicate"), (1, 16, 9, 10, 11)),
        (lambda: nn.ConvTranspose2d(32, 4, 4, 2, 1, 1), (3, 32, 30, 31)),
        (lambda: nn.ConvTranspose3d(32, 32, 3, groups=2), (1, 32, 9, 10, 11)),
    ],
)
def test_layouts_are_kept(make, shape, last, dtype):
    layer, x = make().to(dtype), torch.randn(shape, dtype=dtype)
    x[0, 0, 5, 5] = 3e3  # an outlier
    layout = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    x = x.contiguous(memory_format=layout) if "x" in last else x
    layer = layer.to(memory_format=layout) if "weight" in last else layer
    truth = loss_and_gradients(copy.deepcopy(layer).double(), x.double())
    output = accelerate(layer)(x)
    assert output.grad_fn.name() == OURS
    assert output.is_contiguous(memory_format=layout if last else torch.contiguous_format)
    assert_same(loss_and_gradients(layer, x), truth, 1e-5 if dtype is torch.float32 else 1e-12)


def test_without_gradients_and_without_a_batch(models):
    model, fast, x = models
    for mode in torch.no_grad, torch.inference_mode, torch.enable_grad:
        with mode():
            assert_close(fast(x[0]).relu_(), model(x[0]).relu_())
    assert fast(x[:0]).shape == model(x[:0]).shape
    assert_close(
        fast[2](fast[0](x), output_size=(50, 52)), model[2](model[0](x), output_size=(50, 52))
    )


@pytest.mark.parametrize("value", [float("nan"), 1e200, 1e-300])
def test_an_extreme_pixel_does_what_it_does_in_pytorch(models, value):
    (model, fast), x = (both[::2] for both in models[:2]), models[2]
    x[1, 2, 11, 13] = value
    assert_close(fast(x), model(x), equal_nan=True)


def test_frozen_parameters_and_expanded_gradients(models):
    *pair, x = models
    for model in pair:
        model[0].weight.requires_grad_(False)
        model[2].bias.requires_grad_(False)
        model(x).sum().backward()
    assert_close(*([p.grad for p in model.parameters()] for model in pair))


def saved(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, saved, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_copies_are_accelerated_and_independent(models, duplicate):
    model, fast, x = models
    twin = duplicate(fast)
    fast[0].weight.data.zero_()
    fast[0].stride = 2, 2
    assert twin(x).grad_fn.name() == twin[0](x).grad_fn.name() == OURS
    assert_close(twin(x), model(x))


def test_double_backward(models):
    *pair, x = models
    found = []
    for model in pair:
        (slope,) = torch.autograd.grad(
            model(x.requires_grad_()).square().sum(), x, create_graph=True
        )
        found.append(torch.autograd.grad(slope.square().sum(), list(model.parameters())))
    assert_same(*found)


def under_autocast(model, x):
    with torch.autocast("cpu"):
        return model.float()(x.float())


def batched_backward(model, x):
    output = model(x.requires_grad_())
    return torch.autograd.grad(
        output, x, torch.stack([output, -output]).detach(), is_grads_batched=True
    )


def forward_mode(model, x):
    with torch.autograd.forward_ad.dual_level():
        return torch.autograd.forward_ad.unpack_dual(
            model(torch.autograd.forward_ad.make_dual(x, x))
        ).tangent


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "use",
    [
        under_autocast,
        batched_backward,
        forward_mode,
        lambda model, x: loss_and_gradients(
            torch.compile(model, backend="aot_eager", fullgraph=True), x
        ),
        lambda model, x: torch.export.export(model, (x,)).module()(x),
        lambda model, x: torch.jit.trace(model, x)(2 * x),
        lambda model, x: torch.fx.symbolic_trace(model)(x),
        lambda model, x: torch.vmap(torch.func.grad(lambda one: model(one).sum()))(x),
        lambda model, x: model.bfloat16()(x.bfloat16()),
        lambda model, x: model.to("meta")(x.to("meta")).shape,
    ],
)
def test_other_ways_to_run_a_model(models, use):
    model, fast, x = models
    assert_close(use(fast, x), use(model, x))


def test_subclasses_lazy_layers_and_parametrisations(models):
    class Doubled(nn.Conv2d):
        def forward(self, x):
            return self._conv_forward(x, 2 * self.weight, self.bias)

    x, normed = models[2], nn.utils.parametrizations.weight_norm(nn.Conv2d(8, 8, 3))
    for layer in Doubled(8, 8, 3), nn.LazyConv2d(8, 3), normed:
        output = accelerate(layer.double())(x)
        assert output.grad_fn.name() == OURS
        assert_close(
            output,
            nn.functional.conv2d(x, layer.weight * (1 + isinstance(layer, Doubled)), layer.bias),
        )


def test_errors_are_pytorchs(models):
    _, fast, x = models
    for bad, message in (x[:, 1:], "channels"), (x.float(), "type"), (x[0, 0], "3D"):
        with pytest.raises(RuntimeError, match=message):
            fast(bad)
    with pytest.raises(TypeError, match="model is a function"):
        accelerate(saved)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_in_data_loader_workers():
    model, images = accelerate(UNet()).requires_grad_(False), torch.randn(4, 1, 48, 48)
    expected = model(images)
    loader = torch.utils.data.DataLoader(
        images,
        2,
        num_workers=2,
        collate_fn=lambda b: model(torch.stack(b)),
        timeout=120,
        multiprocessing_context="fork",
    )
    assert_close(torch.cat(list(loader)), expected)


def test_pytorch_keeps_its_thread_count(python):
    script = """
        import torch, fastphys.torch
        torch.set_num_threads(1)
        fp.nn.conv(np.ones((8, 16, 40, 40)), np.ones((16, 16, 3, 3)))
        fastphys.torch.accelerate(torch.nn.Conv2d(16, 16, 3))(torch.ones(8, 16, 40, 40))
        print(torch.get_num_threads())
    """
    assert python(script) == "1"
