"""Every job beside its own neighbouring cases, its growth with size, and the machine's limits."""

import time
import tracemalloc

import numpy as np

import fastphys as fp
from bench import jobs
from fastphys._core.copies import copy_into
from fastphys._core.memory import load, store
from fastphys._core.simd import fma
from fastphys._core.target import CORES, lanes
from fastphys._core.threads import parallel

_SCALES = 1, 3.2, 10
_WIDTH, _ROUNDS = lanes(np.float32), 2**22


def _as_is(array):
    return array


def seconds(call):
    call()
    times = []
    while len(times) < 2 or (sum(times) < 0.3 and len(times) < 200):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return min(times)


def _cost(job, scale=1, real=np.float32, form=_as_is, **options):
    """Seconds for a unit of work."""
    call, work = job(scale, real, form, **options)
    return seconds(call) / work


def _peak_bytes(job, scale):
    tracemalloc.start()
    job(scale, np.float32, _as_is)[0]()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def _name(job):
    return job.__name__.replace("_", " ")


def _growth(job):
    """A row of the table of jobs."""
    call, work = job(1, np.float32, _as_is)
    usual = seconds(call)
    with fp.threads(1):
        alone = seconds(call)
    sized = (job(scale, np.float32, _as_is) for scale in _SCALES)
    times, works = zip(*((seconds(call), work) for call, work in sized))
    sizes = np.log(works) / (2 if job is jobs.direct else 1)
    peaks = [_peak_bytes(job, scale) for scale in _SCALES]
    exponents = (np.polyfit(sizes, np.log(values), 1)[0] for values in (times, peaks))
    ratios = alone, _cost(job, real=np.float64) * work, _cost(job, 0.01) * work
    return [
        _name(job),
        f"{1e3 * usual:.3g} ms",
        *(f"{ratio / usual:.1f}×" for ratio in ratios),
        *(f"{exponent:.2f}" for exponent in exponents),
    ]


def _neighbours():
    for job, changes in jobs.JOBS.items():
        usual = _cost(job)
        for options in changes:
            label = ", ".join(
                f"{name}={value}".removesuffix("=True") for name, value in options.items()
            )
            yield _cost(job, **options) / usual, _name(job), label
        for label, form in jobs.FORMS.items():
            yield _cost(job, form=form) / usual, _name(job), label


@parallel
def _multiply_and_add(start, stop, values):
    """Twelve chains at once hide an instruction's latency."""
    for item in range(start, stop):
        x = load(values, item * _WIDTH, _WIDTH)
        a, b, c, d, e, f = x + 1, x + 2, x + 3, x + 4, x + 5, x + 6
        g, h, i, j, k, m = x + 7, x + 8, x + 9, x + 10, x + 11, x + 12
        for _ in range(_ROUNDS):
            a, b, c, d = fma(x, x, a), fma(x, x, b), fma(x, x, c), fma(x, x, d)
            e, f, g, h = fma(x, x, e), fma(x, x, f), fma(x, x, g), fma(x, x, h)
            i, j, k, m = fma(x, x, i), fma(x, x, j), fma(x, x, k), fma(x, x, m)
        store(values, item * _WIDTH, (a + b + c + d + e + f + g + h + i + j + k + m) * 0)


def _floors():
    values, (source, target) = np.zeros(CORES * _WIDTH, np.float32), np.ones((2, 2**26))
    peak = 12 * _ROUNDS * len(values) / seconds(lambda: _multiply_and_add(CORES, 0.01, values))
    bandwidth = 2 * source.nbytes / seconds(lambda: copy_into(target, source))
    limits = {"multiplications": (peak, "FMA peak"), "bytes": (bandwidth, "copy bandwidth")}
    yield ["the machine", f"{peak / 1e9:.0f}e9 FMAs and {bandwidth / 1e9:.0f} GB a second", ""]
    for name, count, kind, unit, cost in [
        ("`Direct`", 15, "multiplications", "a pair", 2 * _cost(jobs.direct, 4)),
        ("`ParticleMesh`, 256³", 8 * 4 + 36 / 8, "bytes", "a cell", _cost(jobs.mesh_force, 8)),
        ("`power_spectrum`, 256³", 12, "bytes", "a cell", _cost(jobs.spectrum, 8)),
        ("`Gas`, 256³", 80, "bytes", "a cell", 3 * _cost(jobs.gas, 64)),
        ("`PSF` of 9 px", 81, "multiplications", "a pixel", _cost(jobs.blur, method="direct")),
        ("`conv` of 3×3", 1, "multiplications", "a term", _cost(jobs.layer, method="direct")),
    ]:
        limit, label = limits[kind]
        yield [
            name,
            f"{kind} {unit}: {count:g}",
            f"{100 * count / cost / limit:.0f}% of the {label}",
        ]


def measure():
    """Tables, each of a header and its rows."""
    worst = sorted(_neighbours(), reverse=True)[:10]
    header = ["job", "time", "one thread", "float64", "a hundredth the size"]
    return {
        "jobs": [[*header, "exponent of time", "of memory"], *map(_growth, jobs.JOBS)],
        "neighbours": [
            ["job", "change", "cost"],
            *([name, label, f"{ratio:.1f}×"] for ratio, name, label in worst),
        ],
        "floors": [["kernel, float32", "work", "share"], *_floors()],
    }
