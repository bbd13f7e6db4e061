"""Cosmological units: comoving Mpc/h, km/s and 1e10 Msun/h."""

MPC_IN_CM = 3.0856775814913673e24
MASS_IN_G = 1.988409870698051e43
KM_IN_CM = 1e5

#: Newton's constant, and the Hubble constant, in these units.
G = 6.6743e-8 * MASS_IN_G / (MPC_IN_CM * KM_IN_CM**2)
H0 = 100.0
