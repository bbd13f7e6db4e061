"""`fp.nn` against PyTorch in float64, and against cases that broke other layers."""

import tracemalloc

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import fastphys as fp
from fastphys.nn._options import check_options, convolution
from fastphys.nn._phases import in_phases
from tests.layers import BOUNDS, random_layer, reference, relative_error

each_real = pytest.mark.parametrize("real", [np.float32, np.float64])


def assert_matches(x, weight, bias, method="auto", **options):
    output = fp.nn.conv(x, weight, bias, method=method, **options)
    gradient = np.random.default_rng(0).standard_normal(output.shape).astype(x.dtype)
    ours = output, *fp.nn.conv_backward(gradient, x, weight, method=method, **options)
    truth = reference(x, weight, bias, **options), *reference(x, weight, bias, gradient, **options)
    for values, expected in zip(ours, truth):
        assert values.dtype == x.dtype and values.flags.c_contiguous
        assert relative_error(values, expected) < BOUNDS[x.dtype.type]


def channels_last(x):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)


@each_real
@pytest.mark.parametrize("method", ["auto", "direct", "winograd", "fft"])
@pytest.mark.parametrize("seed", range(30))
def test_random_layers(seed, method, real):
    (x, weight, bias), options = random_layer(seed + 100 * len(method), method, real)
    with fp.threads((1, 2, 3, 16)[seed % 4]):
        assert_matches(x if seed % 3 else channels_last(x), weight, bias, method, **options)


@each_real
@pytest.mark.parametrize(
    ("shape", "weights", "options"),
    [
        ((3, 70, 37, 41), (50, 70, 3, 3), {"padding": 1}),
        ((1, 400, 5, 5), (40, 400, 3, 3), {"padding": 1}),
        ((2, 32, 13, 17, 19), (24, 32, 3, 3, 3), {"padding": "same", "padding_mode": "circular"}),
        ((2, 16, 9, 21, 21), (16, 16, 1, 3, 3), {}),
        ((5, 3, 30_011), (9, 3, 61), {"padding": 30}),
        ((2, 40, 33, 35), (40, 1, 7, 7), {"padding": 3, "groups": 40}),
        ((2, 1, 300, 311), (1, 1, 7, 7), {"padding": 3}),
        ((2, 50, 41, 43), (24, 50, 3, 3), {"stride": 2}),
        ((2, 3, 64, 64), (20, 3, 16, 16), {"stride": 16}),
        ((1, 9, 20, 20), (9, 9, 3, 3), {"padding": "same", "dilation": 50}),
        *(((3, 21, 1, width), (19, 21, 1, 1), {}) for width in (1, 15, 16, 17, 24, 25, 31, 2001)),
        ((2, 800, 7, 9), (34, 400, 1, 1), {"groups": 2}),
    ],
)
def test_layers_of_many_boxes(shape, weights, options, real, rng):
    assert_matches(
        *(rng.standard_normal(s).astype(real) for s in (shape, weights, weights[0])), **options
    )


@each_real
@pytest.mark.parametrize("seed", range(40))
def test_transposed_layers(seed, real):
    (x, weight, _), options = random_layer(seed, "direct", real)
    rng, ndim, groups = np.random.default_rng(seed), weight.ndim - 2, options["groups"]
    x = rng.standard_normal(
        (2, len(weight), *np.minimum(x.shape[2:], (200, 20, 6)[ndim - 1]))
    ).astype(real)
    bias = rng.standard_normal(weight.shape[1] * groups).astype(real)
    settings = {
        name: np.broadcast_to(options[name], ndim).tolist() for name in ("stride", "dilation")
    }
    settings["padding"] = [int(rng.integers((taps + 1) // 2)) for taps in weight.shape[2:]]
    settings["output_padding"] = rng.integers(
        np.maximum(settings["stride"], settings["dilation"])
    ).tolist()
    function = getattr(torch.nn.functional, f"conv_transpose{ndim}d")
    truth = function(
        *(torch.tensor(a).double() for a in (x, weight, bias)), groups=groups, **settings
    )
    ours = fp.nn.conv_transpose(x, weight, bias, groups=groups, **settings)
    assert relative_error(ours, truth.numpy()) < BOUNDS[real]


@pytest.mark.parametrize(
    ("x", "weight", "options", "expected"),
    [
        ([1, 2, 3, 4], [1, 10], {"padding": "same"}, [21, 32, 43, 4]),
        ([1, 2, 3, 4], [1, 10], {"padding": "VALID"}, [21, 32, 43]),
        ([1, 2, 3, 4, 5], [1, 1, 1], {"padding": "same", "stride": 2}, [3, 9, 9]),
        ([1, 2, 3], [1], {"padding": 4, "padding_mode": "circular"}, [3, *[1, 2, 3] * 3, 1]),
    ],
)
def test_small_cases_from_lists(x, weight, options, expected):
    assert_array_equal(
        fp.nn.conv([x], [[weight]], **options), np.array([expected], float), strict=True
    )


def test_padding_of_one_axis():
    output = fp.nn.conv(
        np.ones((1, 20, 10)), np.ones((1, 1, 3, 3)), padding=(0, 1), padding_mode="circular"
    )
    assert_array_equal(output, np.full((1, 18, 10), 9.0), strict=True)


def test_an_empty_batch():
    x, weight = np.ones((0, 4, 9, 9)), np.ones((6, 4, 3, 3))
    output = fp.nn.conv(x, weight, np.ones(6))
    assert output.shape == (0, 6, 7, 7)
    for found, like in zip(fp.nn.conv_backward(output, x, weight), (x, weight, np.ones(6))):
        assert_array_equal(found, 0 * like, strict=True)


GUARDED = [
    ("winograd", (2, 9, 23, 25), (10, 9, 3, 3)),
    ("winograd", (1, 4, 9, 10, 11), (6, 2, 3, 2, 5)),
    ("fft", (2, 3, 900), (4, 3, 31)),
    ("direct", (2, 2, 23, 25), (2, 2, 3, 3)),
    ("direct", (2, 9, 23, 25), (16, 9, 3, 3)),
]


def assert_clean_where_it_can_be(values, truth, clean):
    """`clean` is the truth without the outliers."""
    assert_array_equal(np.isfinite(values), np.isfinite(truth))
    missed, hit = np.isclose(truth, clean, rtol=1e-9), np.isfinite(truth)
    assert_allclose(values[missed], truth[missed], atol=1e-4 * clean.std())
    assert_allclose(values[hit], truth[hit], atol=1e-5 * np.abs(truth[hit]).max(initial=0))


@each_real
@pytest.mark.parametrize("mode", ["zeros", "circular", "reflect"])
@pytest.mark.parametrize(("outlier", "count"), [(1e7, 3), (np.nan, 3), (-np.inf, 1), (1e7, 200)])
@pytest.mark.parametrize(("method", "shape", "weights"), GUARDED)
def test_an_outlier_stays_in_its_window(method, shape, weights, outlier, count, mode, real, rng):
    x, weight, bias = (rng.standard_normal(s).astype(real) for s in (shape, weights, weights[0]))
    options = {
        "groups": shape[1] // weights[1],
        "padding_mode": mode,
        "padding": "same" if mode != "zeros" else 0,
    }
    gradient = rng.standard_normal(fp.nn.conv(x, weight, **options).shape).astype(real)
    spoilt, spoilt_gradient = x.copy(), gradient.copy()
    for clean, array in (x, spoilt), (gradient, spoilt_gradient):
        places = np.r_[-1, rng.integers(array.size // 3, size=count - 1)]
        array.flat[places], clean.flat[places] = outlier, 0

    ours = fp.nn.conv(spoilt, weight, bias, method=method, **options)
    assert_clean_where_it_can_be(
        ours, *(reference(a, weight, bias, **options) for a in (spoilt, x))
    )
    ours = fp.nn.conv_backward(spoilt_gradient, x, weight, method=method, **options)[0]
    truths = (reference(x, weight, bias, g, **options)[0] for g in (spoilt_gradient, gradient))
    assert_clean_where_it_can_be(ours, *truths)
    ours = fp.nn.conv_backward(gradient, spoilt, weight, method=method, **options)[1]
    truths = (reference(a, weight, bias, gradient, **options)[1] for a in (spoilt, x))
    assert_clean_where_it_can_be(ours, *truths)


@pytest.mark.parametrize(("method", "shape", "weights"), GUARDED[:3])
def test_a_star_on_nothing_leaves_exact_zeros(method, shape, weights, rng):
    x, weight = np.zeros(shape, np.float32), rng.standard_normal(weights)
    x.flat[x.size // 2 + 3] = 1e7
    outputs = (
        fp.nn.conv(x, weight, groups=shape[1] // weights[1], method=m) for m in (method, "direct")
    )
    assert_array_equal(*outputs)


@pytest.mark.parametrize("unit", [1e-30, 1e36])
@pytest.mark.parametrize(("method", "shape", "weights"), GUARDED[:3])
def test_any_units(method, shape, weights, unit, rng):
    x = rng.standard_normal(shape)
    weight = rng.standard_normal(weights)
    groups = shape[1] // weights[1]
    output = fp.nn.conv(np.float32(x * unit), weight, groups=groups, method=method)
    assert relative_error(output, fp.nn.conv(x, weight, groups=groups) * unit) < 1e-5


def test_only_what_is_needed_is_returned(rng):
    x, weight, gradient = rng.random((3, 9, 9)), rng.random((4, 3, 3, 3)), rng.random((4, 7, 7))
    every = fp.nn.conv_backward(gradient, x, weight)
    assert every[0].shape == x.shape
    for need in np.eye(3, dtype=bool):
        found = fp.nn.conv_backward(gradient, x, weight, need=need)
        assert [part is not None for part in found] == list(need)
        assert_allclose(found[need.argmax()], every[need.argmax()], rtol=1e-13)


def test_a_layer_keeps_its_input_and_follows_its_weights(rng):
    x, weight, bias = rng.random((2, 8, 9, 9)), rng.random((8, 8, 3, 3)), rng.random(8)
    layer, y = fp.nn.Conv(weight, bias, padding="same"), x.copy()
    y += layer.forward(y)
    found = layer.backward(y), layer.grad_weight, layer.grad_bias
    for values, truth in zip(found, reference(x, weight, bias, y, padding=1)):
        assert relative_error(values, truth) < 1e-12
    layer.weight *= 2
    assert_allclose(layer.forward(x), reference(x, 2 * weight, bias, padding=1), rtol=1e-12)


@pytest.mark.parametrize(
    ("shape", "weights", "options"),
    [
        ((2, 16, 600, 600), (16, 16, 3, 3), {}),
        ((1, 16, 700, 700), (16, 16, 5, 5), {"stride": 2}),
        ((1, 4, 2_000_000), (4, 4, 64), {}),
        ((1, 16, 64, 64), (16, 16, 3, 3), {"dilation": 10**6, "padding": "same"}),
    ],
)
def test_scratch_stays_small(shape, weights, options):
    x, weight = np.ones(shape, np.float32), np.ones(weights, np.float32)
    fp.nn.conv(x, weight, **options)
    fp.nn._passes._scratch._idle.clear()
    tracemalloc.start()
    with fp.threads(2):
        output = fp.nn.conv(x, weight, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < output.nbytes + 2**22


def test_a_new_shape_compiles_nothing(python):
    script = """
        from fastphys._core.cache import KernelCache
        rng, layers = np.random.default_rng(0), [(16, 16, 3, 3), (16, 16, 1, 1), (4, 4, 40)]
        def run(images, size):
            for shape in layers:
                layer = fp.nn.Conv(np.ones(shape), padding="same")
                x = rng.random((images, shape[1], *[size] * len(shape[2:])))
                layer.backward(layer.forward(x))
        run(2, 30)
        KernelCache.load_overload = None
        for sizes in (1, 1), (3, 7), (1, 200):
            run(*sizes)
        import sys
        print("torch" in sys.modules)
    """
    assert python(script) == "False"


X, W = np.ones((2, 4, 5, 5)), np.ones((6, 4, 3, 3))
BAD_CALLS = {
    r"x has shape \(2, 3, 5, 5\); expected \(N, 4, H, W\)": lambda: fp.nn.conv(X[:, 1:], W),
    r"x has shape \(5, 5\)": lambda: fp.nn.conv(X[0, 0], W),
    "at least the 7 that weight spans": lambda: fp.nn.conv(X, W, dilation=3),
    r"weight has shape \(3, 3\)": lambda: fp.nn.conv(X, W[0, 0]),
    "weight is complex": lambda: fp.nn.conv(X, W * 1j),
    r"bias has shape \(4,\)": lambda: fp.nn.conv(X, W, np.ones(4)),
    "stride is 0": lambda: fp.nn.conv(X, W, stride=0),
    "stride is 1.5": lambda: fp.nn.conv(X, W, stride=1.5),
    r"dilation is \(1, 1, 1\)": lambda: fp.nn.conv(X, W, dilation=(1, 1, 1)),
    "padding is -1": lambda: fp.nn.conv(X, W, padding=(0, -1)),
    "padding is 'full'": lambda: fp.nn.Conv(W, padding="full"),
    "padding_mode is 'wrap'": lambda: fp.nn.conv(X, W, padding_mode="wrap"),
    "groups is 4": lambda: fp.nn.conv(X, W, groups=4),
    "method is 'fft', which needs a 1-D": lambda: fp.nn.conv(X, W, method="fft"),
    "method is 'winograd', which needs stride 1": lambda: fp.nn.conv(
        X, W, stride=2, method="winograd"
    ),
    r"grad_output has shape \(2, 4, 5, 5\)": lambda: fp.nn.conv_backward(X, X, W),
    "need is True": lambda: fp.nn.conv_backward(X, X, W[:4], padding=1, need=True),
    "output_padding is": lambda: fp.nn.conv_transpose(X, W[:4], output_padding=1),
    "leaves no output": lambda: fp.nn.conv_transpose(X, W[:4], padding=4),
    "before any forward": lambda: fp.nn.Conv(W).backward(X),
    "'strides'": lambda: fp.nn.Conv(W, strides=2),
    r"needs [\d,.]+ GiB": lambda: fp.nn.conv(X, W, padding=10**7),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_arguments_are_named(message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        BAD_CALLS[message]()


@each_real
@pytest.mark.parametrize(
    ("shape", "taps", "options"),
    [
        ((2, 32, 41, 44), (3, 3), {"dilation": 2, "padding": 2}),
        ((2, 32, 44, 41), (3, 3), {"dilation": (2, 3), "padding": (1, 5)}),
        ((2, 32, 40, 43), (4, 4), {"dilation": 3, "padding": "same"}),
        ((3, 40, 37, 50), (3, 3), {"dilation": (3, 1), "padding": (6, 0)}),
        ((2, 32, 45, 47), (4, 3), {"dilation": (2, 4), "padding": (0, 4)}),
        ((1, 32, 13, 14, 15), (3, 3, 3), {"dilation": 2, "padding": "same"}),
    ],
)
def test_dilated_layers_in_phases(shape, taps, options, real, rng):
    x, weight = (rng.normal(size=n).astype(real) for n in (shape, (33, shape[1], *taps)))
    assert in_phases(convolution(shape, weight.shape, check_options(weight.shape, **options)), real)
    assert_matches(x, weight, rng.normal(size=33), **options)
    x[(0, 5, *[-2] * len(taps))] = np.nan
    output = fp.nn.conv(x, weight, **options)
    found = fp.nn.conv_backward(np.ones_like(output), x, weight, **options)[1]
    assert_array_equal(np.isnan(output), np.isnan(reference(x, weight, np.zeros(33), **options)))
    truth = reference(x, weight, np.zeros(33), np.ones_like(output), **options)[1]
    assert_array_equal(np.isnan(found), np.isnan(truth))


@pytest.mark.parametrize("extra", [0, 1, 2])
@pytest.mark.parametrize("padding", [3, (1, 5)])
def test_a_dilated_transposed_layer_in_phases(extra, padding, rng):
    x, weight = rng.normal(size=(2, 32, 40, 42)), rng.normal(size=(32, 40, 3, 3))
    options = {"dilation": 3, "padding": padding, "output_padding": extra}
    truth = torch.nn.functional.conv_transpose2d(torch.tensor(x), torch.tensor(weight), **options)
    assert relative_error(fp.nn.conv_transpose(x, weight, **options), truth.numpy()) < 1e-12
