"""An FFT for compiled code that transforms one signal in each lane, and so needs no shuffles.

The modes come in no useful order, which convolution doesn't need. The inverse takes them as they
lie, and `frequencies` says which is which.

Unless its plan is `cyclic`, it evaluates a polynomial at the roots of x^n = i, not of x^n = 1, so a
product wraps round with a factor of i. In return, 2n real numbers are transformed as they are, the
first half as the real parts and the second as the imaginary ones, with no pass to untangle them
(Crandall's right-angle convolution).

A correlation with a real kernel is the product with the conjugate of its modes. A round trip
multiplies by n.
"""

import math
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numpy as np

from fastphys._core.arrays import Array, Real
from fastphys._core.jit import jitable, subroutine
from fastphys._core.memory import Pointer, load, pointer, stack, store
from fastphys._core.simd import Lanes, fma, like
from fastphys._core.target import lanes

#: Cycles that a stage takes both ways for a vector of real numbers, by radix: a fit to timings.
STAGE_CYCLES = {2: 2.9, 3: 2.4, 4: 1.9, 5: 3.0, 8: 3.3}
#: Numbers in a plan: the size, the count of stages, their radices, and the end of the twiddles.
PLAN = 32
#: A stage takes a time in proportion to its radix, and at this one is still quicker than FFTW's.
LARGEST_PRIME = 521
Complex = tuple[Lanes, Lanes]


def radices(size: int) -> list[int]:
    """The stages of a size, which leave out any prime factor above `LARGEST_PRIME`."""
    twos = (size & -size).bit_length() - 1
    stages = [8] * (twos % 2 if twos > 1 else 0) + [2] * (twos == 1)
    rest = size // math.prod(stages)
    for radix in 7, 5, 3, 4, *range(11, min(size, LARGEST_PRIME) + 1, 2):
        while rest % radix == 0:
            stages.append(radix)
            rest //= radix
    return stages


@cache
def sizes(most: int) -> tuple[Array, Array]:
    """Every size up to `most`, and the `STAGE_CYCLES` of all its stages."""
    powers = [base ** np.arange(int(np.log(most) / np.log(base)) + 2.0) for base in (2, 3, 5)]
    every = np.sort(np.einsum("i,j,k->ijk", *powers), axis=None)
    every = every[every <= most].astype(np.intp)
    return every, np.array([sum(map(STAGE_CYCLES.__getitem__, radices(int(n)))) for n in every])


def _angles(size: int, first: float) -> list[Array]:
    """Each stage splits x^m = exp(i angle) into `radix` such factors: the angles between stages."""
    angles = [np.array([first])]
    for radix in radices(size):
        angles.append(((angles[-1][:, None] - 2 * np.pi * np.arange(radix)) / radix).ravel())
    return angles


def frequencies(size: int) -> Array:
    """The frequency of the mode that a cyclic plan leaves in each place."""
    return np.rint(_angles(size, 0.0)[-1] * size / (-2 * np.pi)).astype(np.intp) % size


@lru_cache(maxsize=64)
def plan(size: int, real: Real, cyclic: bool = False) -> tuple[Array, Array]:
    """The plan and the twiddles of a size."""
    stages, twiddles = radices(size), [np.empty(0, complex)]
    for radix, angles in zip(stages, _angles(size, 0.0 if cyclic else np.pi / 2)):
        twiddles.append(np.exp(1j * np.outer(angles / radix, np.arange(1, radix))).ravel())
        if radix > 8:
            twiddles.append(np.exp(2j * np.pi * np.arange(radix) / radix))
    table = np.concatenate(twiddles).view(np.float64).astype(real)
    numbers = np.zeros(PLAN, np.intp)
    numbers[: 2 + len(stages)], numbers[-1] = (size, len(stages), *stages), len(table)
    return numbers, table


@jitable
def _sum_and_gap(a: Complex, b: Complex) -> tuple[Complex, Complex]:
    return (a[0] + b[0], a[1] + b[1]), (a[0] - b[0], a[1] - b[1])


@jitable
def _turned(z: Complex) -> Complex:
    """Times -i."""
    return z[1], -z[0]


@jitable
def times(z: Complex, real: Lanes, imaginary: Lanes) -> Complex:
    return fma(z[0], real, -(z[1] * imaginary)), fma(z[0], imaginary, z[1] * real)


@jitable
def _four(a: Complex, b: Complex, c: Complex, d: Complex) -> tuple[Complex, ...]:
    (even, first), (odd, second) = _sum_and_gap(a, c), _sum_and_gap(b, d)
    (y0, y2), (y1, y3) = _sum_and_gap(even, odd), _sum_and_gap(first, _turned(second))
    return y0, y1, y2, y3


def _butterfly(radix: int, width: int) -> tuple[Callable[..., Any], ...]:
    """``get``, ``put`` and ``transform``, for `radix` complex vectors that stay in registers."""
    angles = 2 * np.pi * np.outer(np.arange(radix), np.arange(radix)) / radix
    cosines, sines, half = np.cos(angles), np.sin(angles), radix // 2

    @jitable
    def get(z: Pointer, k: int) -> Complex:
        return load(z, 2 * k * width, width), load(z, (2 * k + 1) * width, width)

    @jitable
    def put(z: Pointer, k: int, value: Complex) -> None:
        store(z, 2 * k * width, value[0])
        store(z, (2 * k + 1) * width, value[1])

    @jitable
    def two(z: Pointer, out: Pointer) -> None:
        total, gap = _sum_and_gap(get(z, 0), get(z, 1))
        put(out, 0, total)
        put(out, 1, gap)

    @jitable
    def four(z: Pointer, out: Pointer) -> None:
        modes = _four(get(z, 0), get(z, 1), get(z, 2), get(z, 3))
        for k in range(4):
            put(out, k, modes[k])

    @jitable
    def eight(z: Pointer, out: Pointer) -> None:
        even = _four(get(z, 0), get(z, 2), get(z, 4), get(z, 6))
        odd = _four(get(z, 1), get(z, 3), get(z, 5), get(z, 7))
        for k in range(4):
            term = _turned(odd[k]) if k > 1 else odd[k]
            if k % 2:
                term = (term[0] + term[1]) * 0.5**0.5, (term[1] - term[0]) * 0.5**0.5
            total, gap = _sum_and_gap(even[k], term)
            put(out, k, total)
            put(out, k + 4, gap)

    @jitable
    def prime(z: Pointer, out: Pointer) -> None:
        mean = get(z, 0)
        for j in range(1, half + 1):
            total, gap = _sum_and_gap(get(z, j), get(z, radix - j))
            put(z, j, total)
            put(z, radix - j, gap)
            mean = mean[0] + total[0], mean[1] + total[1]
        put(out, 0, mean)
        for k in range(1, half + 1):
            even, odd = get(z, 0), get(z, radix - 1)
            odd = odd[0] * sines[k, 1], odd[1] * sines[k, 1]
            for j in range(1, half + 1):
                total, gap = get(z, j), get(z, radix - j)
                even = fma(total[0], cosines[k, j], even[0]), fma(total[1], cosines[k, j], even[1])
                if j > 1:
                    odd = fma(gap[0], sines[k, j], odd[0]), fma(gap[1], sines[k, j], odd[1])
            ahead, back = _sum_and_gap(even, _turned(odd))
            put(out, k, ahead)
            put(out, radix - k, back)

    return get, put, {2: two, 4: four, 8: eight}.get(radix, prime)


def _stage(radix: int, real: Real, forward: bool) -> Callable[..., None]:
    width = lanes(real)
    (get, put, transform), room = _butterfly(radix, width), 2 * radix * width

    @jitable
    def stage(parts: Any, step: int, blocks: int, span: int, twiddles: Pointer) -> None:
        """Each of `blocks` runs of `radix` times `span` points has its own twiddles."""
        z, out, reach = stack(real, room), stack(real, room), span * step
        at = left = 0
        twiddles = pointer(twiddles, -2 * radix)
        for _ in range(blocks * span):  # one flat loop, because late stages have a span of one
            twiddles = pointer(twiddles, 0 if left else 2 * radix - 2)
            left = left - 1 if left else span - 1
            re, im = pointer(parts[0], at), pointer(parts[1], at)
            for k in range(radix):
                value = load(re, k * reach, width), load(im, k * reach, width)
                if forward and k:
                    value = times(value, twiddles[2 * k], twiddles[2 * k + 1])
                put(z, k, value)
            transform(z, out)
            for k in range(radix):
                value = get(out, k)
                if k and not forward:
                    value = times(value, twiddles[2 * k], twiddles[2 * k + 1])
                store(re, k * reach, value[0])
                store(im, k * reach, value[1])
            at += step if left else step + (radix - 1) * reach

    return stage


def _large_stage(real: Real, forward: bool) -> Callable[..., None]:
    """As `_stage`, for any prime. Its roots of unity follow its twiddles."""
    width = lanes(real)
    (get, put, _), room = _butterfly(2, width), 2 * (LARGEST_PRIME + 1) * width

    @jitable
    def twiddled(value: Complex, twiddles: Pointer, k: int) -> Complex:
        return times(value, twiddles[2 * k - 2], twiddles[2 * k - 1])

    @jitable
    def read(parts: Any, at: int, twiddles: Pointer, k: int) -> Complex:
        value = load(parts[0], at, width), load(parts[1], at, width)
        return twiddled(value, twiddles, k) if forward else value

    @jitable
    def write(parts: Any, at: int, twiddles: Pointer, k: int, value: Complex) -> None:
        value = value if forward else twiddled(value, twiddles, k)
        store(parts[0], at, value[0])
        store(parts[1], at, value[1])

    @jitable
    def add_term(sums: Any, z: Pointer, j: int, root: Pointer) -> Any:
        (even, odd), total, gap = sums, get(z, 2 * j), get(z, 2 * j + 1)
        even = fma(total[0], root[0], even[0]), fma(total[1], root[0], even[1])
        return even, (fma(gap[0], root[1], odd[0]), fma(gap[1], root[1], odd[1]))

    @subroutine
    def stage(parts: Any, step: int, blocks: int, span: int, twiddles: Pointer, radix: int) -> None:
        z, reach, half = stack(real, room), span * step, radix >> 1
        roots = pointer(twiddles, 2 * (radix - 1) * blocks)
        for block in range(blocks):
            own = pointer(twiddles, 2 * (radix - 1) * block)
            for place in range(span):
                at = block * radix * reach + place * step
                first = mean = load(parts[0], at, width), load(parts[1], at, width)
                for j in range(1, half + 1):
                    mirrored = read(parts, at + (radix - j) * reach, own, radix - j)
                    total, gap = _sum_and_gap(read(parts, at + j * reach, own, j), mirrored)
                    put(z, 2 * j, total)
                    put(z, 2 * j + 1, gap)
                    mean = mean[0] + total[0], mean[1] + total[1]
                store(parts[0], at, mean[0])
                store(parts[1], at, mean[1])
                for k in range(1, half + 1, 2):  # two modes share each load
                    ours = theirs = first, (like(first[0], 0), like(first[0], 0))
                    other, turn, other_turn = min(k + 1, half), 0, 0
                    for j in range(1, half + 1):
                        turn, other_turn = turn + k, other_turn + other
                        turn -= radix if turn >= radix else 0
                        other_turn -= radix if other_turn >= radix else 0
                        ours = add_term(ours, z, j, pointer(roots, 2 * turn))
                        theirs = add_term(theirs, z, j, pointer(roots, 2 * other_turn))
                    for mode, (even, odd) in (k, ours), (other, theirs):
                        ahead, back = _sum_and_gap(even, _turned(odd))
                        write(parts, at + mode * reach, own, mode, ahead)
                        write(parts, at + (radix - mode) * reach, own, radix - mode, back)

    return stage


@cache
def transformer(
    real: Real, forward: bool, any_size: bool = False
) -> Callable[[Pointer, Pointer, int, Pointer, Pointer], None]:
    """``transform(real_parts, imaginary_parts, step, plan, twiddles)``, in place.

    Sizes with a prime factor above five need `any_size`, which is slower to compile.
    """
    two, three, four, five, eight = (_stage(radix, real, forward) for radix in STAGE_CYCLES)
    seven, large = _stage(7, real, forward), _large_stage(real, forward)

    @subroutine
    def transform(re: Pointer, im: Pointer, step: int, plan: Pointer, twiddles: Pointer) -> None:
        size, count = np.uint32(plan[0]), plan[1]
        # With its parts exchanged, a number meets the conjugates of the same factors.
        parts, done = (re, im) if forward else (im, re), 1
        twiddles = pointer(twiddles, 0 if forward else plan[PLAN - 1])
        for number in range(count):
            radix = plan[2 + number] if forward else plan[1 + count - number]
            rest = np.intp(size // np.uint32(done * radix))
            blocks, span = (done, rest) if forward else (rest, done)
            used = 2 * (radix - 1) * blocks + (2 * radix if any_size and radix > 8 else 0)
            factors = twiddles if forward else pointer(twiddles, -used)
            if radix == 4:
                four(parts, step, blocks, span, factors)
            elif radix == 8:
                eight(parts, step, blocks, span, factors)
            elif radix == 3:
                three(parts, step, blocks, span, factors)
            elif radix == 5:
                five(parts, step, blocks, span, factors)
            elif any_size and radix > 8:
                large(parts, step, blocks, span, factors, radix)
            elif any_size and radix == 7:
                seven(parts, step, blocks, span, factors)
            else:
                two(parts, step, blocks, span, factors)
            twiddles, done = pointer(twiddles, used if forward else -used), done * radix

    return transform
