import numpy as np
import pytest
import scipy.optimize
import scipy.special
from numpy.testing import assert_allclose

from fastphys.imaging import retrieve_phase, widefield_psf
from fastphys.imaging._descent import minimised
from fastphys.imaging.optics import zernike
from tests import scenes

OPTICS = {"wavelength": 0.5, "numerical_aperture": 0.3, "refractive_index": 1.33}


@pytest.mark.parametrize("shape", [(41, 30), (300, 301)])
def test_the_focal_plane_is_airys(shape):
    psf, (y, x) = widefield_psf(shape, spacing=(0.1, 0.13), **OPTICS), np.indices(shape)
    v = (
        2 * np.pi * 0.3 / 0.5 * np.hypot(0.1 * (y - shape[0] // 2), 0.13 * (x - shape[1] // 2))
        + 1e-12
    )
    assert_allclose(psf / psf.max(), (2 * scipy.special.j1(v) / v) ** 2, atol=1e-4)
    assert psf.sum() == pytest.approx(1)


def test_the_axis_darkens_where_the_pupils_edge_lags_by_a_wave():
    first_zero = 0.5 / (1.33 - np.sqrt(1.33**2 - 0.3**2))
    psf = widefield_psf((24, 129, 129), spacing=(first_zero / 8, 0.4, 0.4), **OPTICS)
    assert_allclose(psf[:, 64, 64] / psf.max(), np.sinc(np.arange(-12, 12) / 8) ** 2, atol=1e-3)
    assert_allclose(psf.sum(axis=(1, 2)), 1 / 24, rtol=0.01)


def test_zernike_terms_are_in_nolls_order():
    r, t = 0.7, 0.4
    table = [
        3**0.5 * (2 * r * r - 1),
        6**0.5 * r * r * np.sin(2 * t),
        6**0.5 * r * r * np.cos(2 * t),
    ]
    table += [8**0.5 * (3 * r**3 - 2 * r) * f(t) for f in (np.sin, np.cos)]
    table += [8**0.5 * r**3 * f(3 * t) for f in (np.sin, np.cos)]
    table += [5**0.5 * (6 * r**4 - 6 * r * r + 1), 10**0.5 * (4 * r**4 - 3 * r * r) * np.cos(2 * t)]
    assert_allclose([zernike(j, r * np.sin(t), r * np.cos(t)) for j in range(4, 13)], table)


def test_the_phase_of_a_cell():
    phase, stack, optics = scenes.defocused_cell()
    found = retrieve_phase(stack, **optics)
    assert found.phase.dtype == np.float32 and abs(found.phase.mean()) < 1e-6
    assert (found.phase - phase).std() < 0.015
    assert found.amplitude.mean() == pytest.approx(100, rel=1e-3)
    assert found.misfit == pytest.approx(0.005, rel=0.1)


def test_l_bfgs_finds_the_end_of_rosenbrocks_valley():
    def objective(x):
        return scipy.optimize.rosen(x), scipy.optimize.rosen_der(x)

    assert_allclose(minimised(objective, np.zeros(20), 300, list), 1, atol=1e-6)


def smooth(rng, width):
    field = scipy.ndimage.gaussian_filter(rng.normal(size=(96, 110)), width, mode="wrap")
    return (field - field.mean()) / field.std()


def test_an_absorbing_sample_with_missing_pixels_and_defocus_on_one_side(rng):
    sample, optics = (
        np.exp(0.2 * smooth(rng, 4) + 0.8j * smooth(rng, 6)),
        {"wavelength": 0.5, "pixel_size": 0.4},
    )
    stack = scenes.defocused(sample, [0, 2, 6, 20], **optics)
    stack[rng.random(stack.shape) < 0.01] = np.nan
    found = retrieve_phase(stack, [0, 2, 6, 20], iterations=150, **optics)
    assert np.abs(found.transmission - sample).std() < 0.01


@pytest.mark.parametrize("pure_phase", [True, False])
def test_aberrations(pure_phase, rng):
    phase, terms, defocus = (
        0.3 * smooth(rng, 1.5),
        [0.3, -0.2, 0.1, 0, 0.15, 0, 0, -0.1],
        [-8, -2, 0, 2, 8],
    )
    y, x = np.meshgrid(*(np.fft.fftfreq(n, 0.25) * 0.5 / 0.6 for n in phase.shape), indexing="ij")
    pupil = (y * y + x * x <= 1) * np.exp(
        1j * sum(c * zernike(j, y, x) for j, c in enumerate(terms, 4))
    )
    stack = scenes.defocused(np.exp(1j * phase), defocus, 0.5, 0.25, pupil)
    options = {"numerical_aperture": 0.6, "zernike": 8, "pure_phase": pure_phase}
    found = retrieve_phase(stack, defocus, wavelength=0.5, pixel_size=0.25, **options)
    assert_allclose(found.aberrations, terms, atol=0.02)
    assert (found.phase - phase).std() < 0.02


STACK, LIGHT = np.ones((2, 4, 4)), {"wavelength": 0.5, "pixel_size": 1}
BAD_CALLS = {
    "at most refractive_index": lambda: widefield_psf(
        9, spacing=1, **OPTICS | {"numerical_aperture": 2}
    ),
    "one unit for both": lambda: widefield_psf(99, spacing=300, **OPTICS),
    r"defocus \(3,\)": lambda: retrieve_phase(STACK, [0, 1, 2], **LIGHT),
    "two distances": lambda: retrieve_phase(STACK, [1, 1], **LIGHT),
    "a numerical_aperture": lambda: retrieve_phase(STACK, [0, 1], zernike=3, **LIGHT),
    "shows no phase": lambda: retrieve_phase(STACK, [0, 9], wavelength=5e-7, pixel_size=6.5),
    "no positive pixel": lambda: retrieve_phase(0 * STACK, [0, 1], **LIGHT),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_arguments_are_named(message):
    with pytest.raises((ValueError, TypeError), match=message):
        BAD_CALLS[message]()
