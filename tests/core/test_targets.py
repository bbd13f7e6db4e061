"""The same kernels on other vector widths and instruction sets, and on many threads."""

import json
import platform

import pytest

CHECK = """
    from tests import references
    rng = np.random.default_rng(0)
    for real, bound in (np.float32, 3e-6), (np.float64, 2e-14):
        x, masses = rng.random((333, 3)).astype(real), rng.integers(0, 4, 333)
        field = fp.gravity.Direct(softening=0.02, kernel="spline").field(x, masses)
        for values, truth in zip(field, references.direct_field(x, masses, 0.02, "spline")):
            assert references.rms_error(values, truth) < bound
    single = x.astype(np.float32)
    for shape in (9, 9, 9), (3000, 2, 2):  # the second needs every bit of a place in its cell
        mesh = fp.mesh.deposit(single, shape=shape, box=1, scheme="tsc")
        assert np.allclose(mesh, references.deposit(single, 1, shape, 1, "tsc"), atol=1e-6)
    forces = fp.gravity.ParticleMesh(9, box=1, scheme="tsc").acceleration(single, 1)
    assert np.abs(forces.sum(0)).max() < 1e-6 * np.abs(forces).sum()
    import scipy.ndimage
    image, psf = rng.random((70, 90)), rng.random((9, 11))
    for real, method in (np.float32, "fft"), (np.float64, "fft"), (np.float32, "direct"):
        blurred = fp.imaging.convolve(image.astype(real), psf, boundary="wrap", method=method)
        assert np.allclose(blurred, scipy.ndimage.convolve(image, psf, mode="wrap"))
    from tests import layers
    for seed, method in enumerate(["winograd", "fft", "direct", "direct"] * 3):
        (x, weight, bias), options = layers.random_layer(seed, method, np.float32)
        y = fp.nn.conv(x, weight, bias, method=method, **options)
        found = y, *fp.nn.conv_backward(y, x, weight, method=method, **options)
        truths = layers.reference(x, weight, bias, y, **options)
        for pair in zip(found, (layers.reference(x, weight, bias, **options), *truths)):
            assert layers.relative_error(*pair) < 1e-5
    print(fp._core.target.VECTOR_BITS)
"""

COMPILE = """
    import numba, re
    from fastphys._core.cache import KernelCache
    from fastphys.gravity._pairs import Variant
    from fastphys.gravity._summation import sum_kernel
    KernelCache.load_overload = KernelCache.save_overload = lambda *_: None
    x, wide = np.ones((1, 3), np.float32), np.ones(1)
    run = sum_kernel(Variant(np.float32, "spline", False, True, False))
    run.compile(tuple(map(numba.typeof, (1, 1, 0, wide, x, wide, wide, x, 1.0, x, x[0]))))
    (code,) = run.inspect_asm().values()
    print(*sorted(set(re.findall(r"v(?:rsqrt\\w*|sqrt|div)p[sd](?=.*zmm)", code))))
"""


def test_without_vector_extensions(python):
    assert python(CHECK, NUMBA_CPU_NAME="generic") == "128"


def test_with_the_widest_vectors(python):
    assert python(CHECK, FASTPHYS_VECTOR_BITS="512") == "512"


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="compiles for x86")
def test_avx_512_is_used_and_float32_stays_float32(python):
    features = "+sse,+sse2,+avx,+avx2,+fma,+avx512f,+avx512vl,+avx512dq,+avx512bw"
    found = python(COMPILE, NUMBA_CPU_NAME="skylake-avx512", NUMBA_CPU_FEATURES=features)
    assert found == "vdivps vrsqrt14ps vsqrtps"


@pytest.mark.parametrize(
    ("target", "settings"),
    [("avx512", {"FASTPHYS_VECTOR_BITS": "512"}), ("aarch64", {"NUMBA_CPU_NAME": "generic"})],
    ids=["avx512", "aarch64"],
)
def test_a_kernel_of_each_area_is_vector_code(python, target, settings):
    counts = json.loads(
        python(f"from tests.core.assembly import main; main({target!r})", **settings)
    )
    on_vectors, on_numbers = counts.pop("operate")
    assert on_vectors > max(5, 2 * on_numbers)
    assert counts.pop("mesh._slab.scatter")[0] > 50  # it has loops over single cells too
    for name, (on_vectors, on_numbers) in counts.items():
        assert on_vectors > max(50, 2 * on_numbers), name


def test_sixteen_threads_agree_with_one_and_hold_no_copies_of_the_problem(python):
    script = "from tests.core.many_threads import main; main()"
    found = json.loads(python(script, NUMBA_NUM_THREADS="16", OMP_WAIT_POLICY="passive"))
    for name, (change, scratch_a_thread) in found.items():
        assert change < 1e-12, name
        assert scratch_a_thread < 0.4, name
