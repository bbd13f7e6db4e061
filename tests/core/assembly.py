"""The vector code that a kernel of each area becomes on another processor.

The kernels are built at that processor's vector width and run here. Their optimised LLVM code then
goes through its back end, as far as assembly.
"""

import json
import re

import numpy as np
from llvmlite import binding

import fastphys as fp
from fastphys._core import memory, simd
from fastphys._core.cache import KernelCache
from fastphys._core.jit import kernel
from fastphys._core.target import lanes

#: The triple, the processor, arithmetic on whole vectors of floats, and that on single ones.
TARGETS = {
    "avx512": (
        "x86_64-unknown-linux-gnu",
        "skylake-avx512",
        r"\tv(?:add|sub|mul|fn?m(?:add|sub)\d+)p[sd]\t.*zmm",
        r"\tv(?:add|sub|mul|fn?m(?:add|sub)\d+)s[sd]\t",
    ),
    "aarch64": (
        "aarch64-unknown-linux-gnu",
        "generic",
        r"\tf(?:add|sub|mul|mla|mls)\tv\d+\.(?:4s|2d)",
        r"\tfn?(?:add|sub|mul|madd|msub)\t[sd]\d",
    ),
}


def every_operation(real):
    width = lanes(real)

    def operate(square, out):
        memory.prefetch(memory.pointer(square, 0), 0)
        memory.transpose(memory.pointer(square, 0), width, memory.pointer(out, 0), width, width)
        x, y = memory.load(square, 0, width), memory.load(out, 0, width)
        mask = simd.lanes_of(x, simd.lane_bits((x > 2) & ~(y >= 3 * width)))
        rows = (
            simd.fma(x, y, simd.product(x, x)) - simd.sqrt(x) / y,
            simd.floor(-x / 3) + simd.absolute(simd.like(x, 2) - x) * simd.lane_numbers(x),
            simd.minimum(x, 2) * simd.maximum(y, 9) + simd.greater_size(-x, simd.like(x, 2)),
            simd.select(mask, simd.reversed_pairs(x), simd.swapped_pairs(y)),
            x * simd.lane_sum(x) + y * simd.lane_max(y) + simd.any_lane(mask) * 1.0,
            simd.convert(simd.rsqrt_estimate(x), real),
        )
        for i, row in enumerate(rows):
            memory.store(out, (width + i) * width, row)

    return kernel(operate)


def check_the_simd_layer(real):
    width = lanes(real)
    square = np.arange(1, width**2 + 1, dtype=real).reshape(width, width)
    out = np.empty((width + 6, width), real)
    every_operation(real)(square, out)
    x, y, lane = square[0], square[:, 0], np.arange(width)
    mask = (x > 2) & (y < 3 * width)
    rows = [
        x * y + x * x - np.sqrt(x) / y,
        np.floor(-x / 3) + np.abs(2 - x) * lane,
        np.minimum(x, 2) * np.maximum(y, 9) + np.maximum(x, 2),
        np.where(mask, x[::-1][lane ^ 1], y[lane ^ 1]),
        x * x.sum() + y * y.max() + mask.any(),
    ]
    np.testing.assert_allclose(out[:-1], [*square.T, *rows], rtol=1e-6)
    np.testing.assert_allclose(out[-1], x**-0.5, rtol=3.7e-4)


def check_a_shock_tube():
    states = (1, 0, 1), (0.125, 0, 0.1)
    speeds = (np.arange(200) - 99.5) / 40
    density, velocity, pressure = np.float32(np.where(speeds < 0, *np.reshape(states, (2, 3, 1))))
    gas = fp.hydro.Gas(density, velocity[None], pressure, box=5, gamma=1.4, boundary="outflow")
    gas.advance(1)
    exact = fp.hydro.exact_riemann(*states, speeds, gamma=1.4)[0]
    assert np.abs(gas.density - exact).mean() < 3e-3


_X = np.random.default_rng(0).random((333, 3), np.float32)
_CUBE = np.ones((16, 16, 3, 3), np.float32)
#: By the end of a kernel's name, a call that uses it.
CALLS = {
    "operate": lambda: [check_the_simd_layer(real) for real in (np.float32, np.float64)],
    "gravity._summation.direct_sum": lambda: fp.gravity.Direct(
        softening=0.02, kernel="spline"
    ).field(_X, np.arange(333)),
    "mesh._slab.scatter": lambda: fp.mesh.deposit(_X, shape=9, box=1, scheme="tsc"),
    "hydro._driver.drive": check_a_shock_tube,
    "imaging._driver.run_tiles": lambda: fp.imaging.convolve(_X, _X[:9], method="fft"),
    "nn._driver.convolve": lambda: fp.nn.conv(_CUBE, _CUBE, method="winograd"),
}


def _watch(libraries):
    """Collect the name and the library of each kernel that is loaded or compiled."""
    load, save = KernelCache.load_overload, KernelCache.save_overload

    def load_and_note(cache, *args):
        if compiled := load(cache, *args):
            libraries.append((cache._name, compiled.library))
        return compiled

    def save_and_note(cache, signature, compiled):
        libraries.append((cache._name, compiled.library))
        save(cache, signature, compiled)

    KernelCache.load_overload, KernelCache.save_overload = load_and_note, save_and_note


def _assembly(library, triple, processor):
    machine = binding.Target.from_triple(triple).create_target_machine(processor, opt=1)
    module = library._get_module_for_linking().clone()
    module.triple, module.data_layout = triple, str(machine.target_data)
    return machine.emit_assembly(module)


def main(target):
    """Print the counts of instructions on vectors and on single numbers, in that function of each
    kernel that has most of the former. Others pack input, a number at a time.
    """
    triple, processor, *patterns = TARGETS[target]
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    libraries, counts = [], {}
    _watch(libraries)
    for name, call in CALLS.items():
        call()
        chosen = [library for found, library in libraries if found.endswith(name)]
        code = "".join(_assembly(library, triple, processor) for library in chosen)
        functions = code.split("@function")
        counts[name] = max([len(re.findall(p, part)) for p in patterns] for part in functions)
    print(json.dumps(counts))
