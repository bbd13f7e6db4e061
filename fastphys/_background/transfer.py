"""The matter transfer function of Eisenstein & Hu (1998, ApJ 496, 605), with baryon wiggles."""

import math

import numpy as np

from fastphys._core.arrays import Array

_THETA = 2.7255 / 2.7  # the CMB's temperature


def eisenstein_hu(k: Array, matter: float, baryons: float) -> Array:
    """T(k) for k > 0 in 1/Mpc, where `matter` and `baryons` are Ω h². Names follow the paper."""
    f_b = baryons / matter
    f_c = 1 - f_b
    k_eq = 7.46e-2 * matter / _THETA**2
    q = k / (13.41 * k_eq)

    def pressureless(alpha: float, beta: float) -> Array:
        logarithm = np.log(math.e + 1.8 * beta * q)
        return logarithm / (logarithm + (14.2 / alpha + 386 / (1 + 69.9 * q**1.08)) * q**2)

    if baryons == 0:
        return pressureless(1, 1)

    z_eq = 2.50e4 * matter / _THETA**4
    b1 = 0.313 * matter**-0.419 * (1 + 0.607 * matter**0.674)
    z_drag = 1291 * matter**0.251 / (1 + 0.659 * matter**0.828)
    z_drag *= 1 + b1 * baryons ** (0.238 * matter**0.223)
    r_drag, r_eq = (31.5e3 * baryons / _THETA**4 / z for z in (z_drag, z_eq))
    ratio = (math.sqrt(1 + r_drag) + math.sqrt(r_drag + r_eq)) / (1 + math.sqrt(r_eq))
    ks = k * 2 / (3 * k_eq) * math.sqrt(6 / r_eq) * math.log(ratio)  # k times the sound horizon

    a1 = (46.9 * matter) ** 0.670 * (1 + (32.1 * matter) ** -0.532)
    a2 = (12.0 * matter) ** 0.424 * (1 + (45.0 * matter) ** -0.582)
    alpha_c = a1**-f_b * a2 ** -(f_b**3)
    suppression = 0.944 / (1 + (458 * matter) ** -0.708)
    beta_c = 1 / (1 + suppression * (f_c ** ((0.395 * matter) ** -0.0266) - 1))
    blend = 1 / (1 + (ks / 5.4) ** 4)
    cold = blend * pressureless(1, beta_c) + (1 - blend) * pressureless(alpha_c, beta_c)

    y = (1 + z_eq) / (1 + z_drag)
    root = math.sqrt(1 + y)
    growth = y * (-6 * root + (2 + 3 * y) * math.log((root + 1) / (root - 1)))
    alpha_b = 2.07 * 2 / 3 * math.sqrt(6 / r_eq) * math.log(ratio) * (1 + r_drag) ** -0.75 * growth
    beta_b = 0.5 + f_b + (3 - 2 * f_b) * math.sqrt((17.2 * matter) ** 2 + 1)
    k_silk = 1.6 * baryons**0.52 * matter**0.73 * (1 + (10.4 * matter) ** -0.95)
    envelope = pressureless(1, 1) / (1 + (ks / 5.2) ** 2)
    envelope += alpha_b * ks**3 / (ks**3 + beta_b**3) * np.exp(-((k / k_silk) ** 1.4))
    phase = ks**2 / np.cbrt(ks**3 + (8.41 * matter**0.435) ** 3)
    return f_c * cold + f_b * envelope * np.sinc(phase / np.pi)
