import time

import numpy as np
import pytest

import fastphys as fp


@pytest.fixture
def race(benchmark):
    """Time one contender on one case. The report compares the contenders of each case."""

    def run(table, case, contender, call, *, target=None, once=False, **facts):
        """A slow `call` that is warm already is made `once`, and its result returned."""
        benchmark.group = f"{table}: {case}"
        benchmark.extra_info.update(table=table, case=case, contender=contender, target=target)
        benchmark.extra_info.update(facts)
        if once:
            return benchmark.pedantic(call, rounds=1)
        call()  # compiles, and fills caches
        began = time.perf_counter()
        call()
        rounds = int(np.clip(0.7 / (time.perf_counter() - began), 4, 20_000))
        benchmark.pedantic(call, rounds=rounds)

    return run


@pytest.fixture(scope="session")
def universe():
    """128³ float32 particles at z = 0 in a unit box: in their lattice's order, and shuffled."""
    run = fp.cosmology.simulation(fp.cosmology.Cosmology())
    run.run(1.0, steps=10, progress=False)
    clustered = np.minimum(run.particles.positions / 256, np.float32(0.9999999))
    return {"clustered": clustered, "shuffled": np.random.default_rng(0).permutation(clustered)}
