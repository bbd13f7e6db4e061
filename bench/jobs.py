"""A job for each public function, whose size, dtype, input and options can be varied one by one.

``job(scale, real, form, **options)`` gives a call and its units of work. `scale` multiplies the
amount of data, and `form` recasts the main array.
"""

import io
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import scipy.sparse.linalg
import scipy.spatial
import torch

import fastphys as fp
import fastphys.torch
from fastphys import cli
from tests.snapshots import plummer

_rng = np.random.default_rng(0)


def _points(count, real, clustered=False):
    if clustered:
        return (0.5 + plummer(count, _rng)[0].clip(-49, 49) / 100).astype(real)
    return _rng.random((count, 3)).astype(real)


def _side(side, scale, ndim, prime=False):
    """A size of only small factors, or a prime, near ``side * scale ** (1 / ndim)``."""
    size = scipy.fft.next_fast_len(round(side * scale ** (1 / ndim)), real=True)
    while prime and any(size % k == 0 for k in range(2, size)):
        size += 1
    return size


def _field_job(solver, x, method, masses, probes):
    weights = 1.0 if masses == "equal" else _rng.random(len(x))
    at = _points(len(x), x.dtype) if probes else None
    return lambda: getattr(solver, method)(x, weights, at=at)


def direct(scale, real, form, method="acceleration", probes=False, varied=False, **options):
    x = form(_points(count := int(6000 * scale), real))
    softening = 0.01 * _rng.random(count) if varied else 0.01
    solver = fp.gravity.Direct(softening=softening, **options)
    return _field_job(solver, x, method, "equal", probes), count**2


def tree(scale, real, form, method="acceleration", probes=False, clustered=False, **options):
    x = form(_points(count := int(100_000 * scale), real, clustered))
    if options.pop("varied", False):
        options["softening"] = 0.002 * _rng.random(count)
    if options.pop("adaptive", False):
        options["softening"] = scipy.spatial.KDTree(x).query(x, [16])[0][:, 0] / 2
    return _field_job(fp.gravity.Tree(**options), x, method, "equal", probes), count


def mesh_force(scale, real, form, method="acceleration", masses="equal", probes=False, **options):
    n = _side(128, scale, 3, options.pop("prime", False))
    x = form(_points(n**3 // 8, real, options.pop("clustered", False)))
    kind = fp.gravity.TreePM if "softening" in options else fp.gravity.ParticleMesh
    return _field_job(kind(n, box=1, **options), x, method, masses, probes), n**3


def tree_pm(scale, real, form, **options):
    return mesh_force(scale, real, form, softening=5e-4, **options)


def deposit(scale, real, form, prime=False, clustered=False, ndim=3, weights=(), **options):
    shape = (_side(2 ** (21 / ndim), scale, ndim, prime),) * ndim
    x = form(_points(count := int(10**6 * scale), real, clustered)[:, :ndim].copy())
    table = _rng.random((count, *weights)).astype(real) if weights else 1.0
    return lambda: fp.mesh.deposit(x, table, shape=shape, box=1, **options), count * max(
        (1, *weights)
    )


def interpolate(scale, real, form, prime=False, clustered=False, ndim=3, **options):
    field = form(_rng.random((_side(2 ** (21 / ndim), scale, ndim, prime),) * ndim).astype(real))
    x = _points(count := int(10**6 * scale), real, clustered)[:, :ndim].copy()
    return lambda: fp.mesh.interpolate(field, x, box=1, **options), count


def spectrum(scale, real, form, prime=False, ndim=3, **options):
    field = form(_rng.random((_side(2 ** (21 / ndim), scale, ndim, prime),) * ndim).astype(real))
    return lambda: fp.mesh.power_spectrum(field, box=1, **options), field.size


def particle_spectrum(scale, real, form, prime=False, clustered=False, **options):
    n = _side(128, scale, 3, prime)
    x = form(_points(n**3 // 8, real, clustered))
    return lambda: fp.mesh.particle_power_spectrum(x, shape=n, box=1, **options), n**3


def halos(scale, real, form, clustered=False):
    x = form(_points(count := int(250_000 * scale), real, clustered))
    particles = fp.Particles(x, x, 1.0, box=1)
    return lambda: fp.cosmology.find_halos(particles), count


def universe(scale, real, form, prime=False, **options):
    n, cosmology = _side(64, scale, 3, prime), fp.cosmology.Cosmology()
    return lambda: fp.cosmology.simulation(cosmology, n=n, mesh=n, dtype=real, **options), n**3


def whole_run(scale, real, form, way="Python"):
    """Twenty steps, with a checkpoint and a snapshot."""
    n, dtype = _side(64, scale, 3), np.dtype(real).name

    def in_python(folder):
        run = fp.cosmology.simulation(fp.cosmology.Cosmology(), n=n, mesh=2 * n, dtype=dtype)
        run.run(1.0, steps=20, checkpoint=folder / "checkpoint.hdf5", progress=False)
        run.save(folder / "snapshot.hdf5")

    def by_command(folder):
        (path := folder / "run.toml").write_text(
            f"initial_conditions = {{n = {n}, mesh = {2 * n}, dtype = '{dtype}'}}\nrun.steps = 20\n"
            "output = {spectra = false, halos = false, pictures = false}"
        )
        cli.main(["run", str(path), "--output", str(folder / "out")], standalone_mode=False)

    def call():
        with TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
            (in_python if way == "Python" else by_command)(Path(folder))

    return call, n**3


def gas(scale, real, form, prime=False, ndim=3, speed=0.1, **options):
    shape = (_side(2 ** (18 / ndim), scale, ndim, prime),) * ndim
    wave = np.sin(2 * np.pi * np.indices(shape).sum(axis=0) / shape[0])
    flow = fp.hydro.Gas(form((2 + wave).astype(real)), [speed * wave] * ndim, 1, box=1, **options)
    return flow.step, wave.size * ndim


def _image(scale, real, form, prime, ndim):
    return form(_rng.random((_side(2 ** (20 / ndim), scale, ndim, prime),) * ndim).astype(real))


def blur(scale, real, form, way="apply", prime=False, ndim=2, missing=False, **options):
    image, psf = (
        _image(scale, real, form, prime, ndim),
        _rng.random((round(81 ** (1 / ndim)),) * ndim),
    )
    image[(0,) * ndim] = np.nan if missing else 1
    op = fp.imaging.PSF(psf, image.shape, **options)
    calls = {
        "apply": lambda: op.apply(image),
        "adjoint": lambda: op.apply_adjoint(image),
        "LinearOperator": lambda: scipy.sparse.linalg.aslinearoperator(op) @ image.ravel(),
        "convolve": lambda: fp.imaging.convolve(image, psf, **options),
    }
    return calls[way], image.size


def restore(scale, real, form, solver="richardson_lucy", prime=False, missing=False, **options):
    image, psf = _image(scale / 4, real, form, prime, 2), _rng.random((9, 9))
    image[0, 0] = np.nan if missing else 1
    return lambda: getattr(fp.imaging, solver)(image, psf, iterations=10, **options), image.size


def wiener(scale, real, form, prime=False, symmetric=True, **options):
    bell = np.exp(-(np.linspace(-2, 2 if symmetric else 3, 9) ** 2))
    image = fp.imaging.convolve(
        _image(scale / 4, real, form, prime, 2), psf := np.outer(bell, bell)
    )
    return lambda: fp.imaging.wiener(image, psf, **options), image.size


def phase(scale, real, form, prime=False, **options):
    stack = 1 + np.stack([_image(scale / 16, real, form, prime, 2)] * 3) / 20
    optics = {"wavelength": 0.5, "pixel_size": 0.3, "numerical_aperture": 0.6, "iterations": 5}
    return lambda: fp.imaging.retrieve_phase(stack, [-2, 0, 2], **optics, **options), stack.size


def layer(scale, real, form, way="conv", prime=False, channels=64, **options):
    n, options = _side(64, scale, 2, prime), {"padding": 1} | options
    x = form(_rng.normal(size=(2, channels, n, n)).astype(real))
    weight = _rng.normal(size=(channels, channels, 3, 3)).astype(real)
    module = torch.nn.Conv2d(channels, channels, 3, padding=1, dtype=torch.asarray(weight).dtype)
    module, tensor = fastphys.torch.accelerate(module), torch.asarray(np.array(x, real))
    calls = {
        "conv": lambda: fp.nn.conv(x, weight, **options),
        "conv_transpose": lambda: fp.nn.conv_transpose(x, weight, **options),
        "input's gradient": lambda: fp.nn.conv_backward(x, x, weight, need=(1, 0, 0), **options),
        "weight's gradient": lambda: fp.nn.conv_backward(x, x, weight, need=(0, 1, 0), **options),
        "PyTorch": lambda: module(tensor),
    }
    return calls[way], x.size * weight[0].size


def _each(**choices):
    return [{name: value} for name, values in choices.items() for value in values]


_YES, _FIELD, _SCHEMES = [True], ["potential", "field"], ["ngp", "tsc", "pcs"]
#: Each job, and the options that are varied from its defaults.
JOBS = {
    direct: _each(method=_FIELD, probes=_YES, varied=_YES, kernel=["spline"]),
    tree: _each(method=_FIELD, probes=_YES, clustered=_YES, varied=_YES, softening=[0.002])
    + [{"clustered": True, "adaptive": True, "kernel": law} for law in ("plummer", "spline")],
    mesh_force: _each(method=_FIELD, masses=["unequal"], probes=_YES, prime=_YES, clustered=_YES)
    + _each(scheme=_SCHEMES),
    tree_pm: _each(method=_FIELD, prime=_YES, clustered=_YES, kernel=["plummer"]),
    deposit: _each(prime=_YES, clustered=_YES, ndim=[1, 2], weights=[(1,), (3,)], contrast=_YES)
    + _each(scheme=_SCHEMES),
    interpolate: _each(prime=_YES, clustered=_YES, ndim=[1, 2], scheme=_SCHEMES),
    spectrum: _each(prime=_YES, ndim=[1, 2], scheme=["tsc"]),
    particle_spectrum: _each(prime=_YES, clustered=_YES, multipoles=[(0, 2, 4)]),
    halos: _each(clustered=_YES),
    universe: _each(prime=_YES, fixed=_YES, gas=_YES),
    whole_run: _each(way=["command line"]),
    gas: _each(prime=_YES, ndim=[1, 2], speed=[100], riemann=["hll"], boundary=["reflect"])
    + _each(scalars=[[0.5, 0.5]]),
    blur: _each(way=["adjoint", "LinearOperator", "convolve"], prime=_YES, ndim=[1, 3])
    + _each(missing=_YES, boundary=["reflect", "wrap"]),
    restore: _each(prime=_YES, missing=_YES, accelerate=_YES, solver=["deconvolve"]),
    wiener: _each(prime=_YES, symmetric=[False], boundary=["wrap", "zero"]),
    phase: _each(prime=_YES, pure_phase=_YES, zernike=[5]),
    layer: _each(way=["conv_transpose", "input's gradient", "weight's gradient", "PyTorch"])
    + _each(prime=_YES, channels=[17, 200], padding_mode=["circular"], dilation=[2]),
}
FORMS = {
    "strided": lambda x: x.repeat(2, axis=-1)[..., ::2],
    "in Fortran order": np.asfortranarray,
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
}
