"""Run the benchmarks, and write the tables and plots of docs/performance.md.

``python -m bench.report`` takes about an hour. Name areas, such as ``mesh costs``, to redo
only their tables.
"""

import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from importlib import metadata
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from bench import chart, costs, ranks, sweep
from fastphys._core import target

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "bench/results"
AREAS = (
    "gravity",
    "tree",
    "mesh",
    "cosmology",
    "hydro",
    "imaging",
    "nn",
    "ranks",
    "sweep",
    "costs",
)
PAGE, PLOT = ROOT / "docs/performance.md", ROOT / "docs/images/scaling.png"
INFERENCE = "ONNX Runtime", "ncnn"
#: Freed memory stays with the process, or else page faults would slow PyTorch by up to three times.
KEEP_PAGES = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**32)}
PACKAGES = (
    "numba",
    "numpy",
    "scipy",
    "pyfftw",
    "pytreegrav",
    "fmm3dpy",
    "rebound",
    "pysco-nbody",
    "abacusutils",
    "astronomix",
    "jax",
    "jaxpm",
    "opencv-python-headless",
    "torch",
    "onnxruntime",
    "ncnn",
    "scikit-image",
)


def markdown(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def duration(seconds):
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def against_best_peer(cases):
    """For each case: ours, and the quickest other contender."""
    for case, runs in cases.items():
        ours = next(run for run in runs if run["contender"] == "fastphys")
        others = [run for run in runs if run is not ours]
        if not others:
            sys.exit(f"no peer ran for {case}: see docs/performance.md for how to install them")
        yield case, ours, min(others, key=lambda run: run["seconds"])


def ratio_table(cases):
    rows = []
    for case, ours, peer in against_best_peer(cases):
        ratio, goal = peer["seconds"] / ours["seconds"], ours["target"]
        verdict = "" if goal is None else f"{goal:g}×" + (" (missed)" if ratio < goal else "")
        shown = [peer, *(run for run in cases[case] if run.get("is_shown") and run is not peer)]
        theirs = "; ".join(f"{duration(run['seconds'])} ({run['contender']})" for run in shown)
        rows.append(
            [
                case,
                duration(ours["seconds"]),
                theirs,
                f"**{ratio:.{2 + (ratio < 0.5)}f}×**",
                verdict,
            ]
        )
    return markdown(["case", "fastphys", "quickest peer", "ratio", "target"], rows)


def rate_table(cases):
    rows = [
        [case, *(f"{run['updates'] / run['seconds'] / 1e6:.3g}" for run in runs)]
        for case, runs in cases.items()
    ]
    return markdown(["cells", "float64", "float32"], rows)


def layer_table(cases, cap):
    """Ratios against PyTorch in its better layout, and forwards against engines for inference."""
    rows, ratios = [], []
    for case, runs in cases.items():
        times = {(run["passes"], run["contender"]): run["seconds"] for run in runs}
        ours = [times.pop((passes, "fastphys")) for passes in ("forward", "both")]
        layouts = "PyTorch", "PyTorch, channels last"
        theirs = [min(times[passes, name] for name in layouts) for passes in ("forward", "both")]
        ratios.append(np.divide(theirs, ours))
        others = (times.get(("forward", name)) for name in INFERENCE)
        rows.append([case, duration(ours[0]), *(f"**{ratio:.2f}×**" for ratio in ratios[-1])])
        rows[-1] += [f"{time / ours[0]:.2f}×" if time else "" for time in others]
    means = np.exp(np.log(np.minimum(ratios, cap)).mean(axis=0))
    rows.append(
        [f"geometric mean, each up to {cap}×", "", *(f"**{m:.2f}×**" for m in means), "", ""]
    )
    header = ["taps, channels, input", "forward", "PyTorch, forward", "with backward", *INFERENCE]
    width = len(header) if any(row[4] for row in rows) else 4
    return markdown(header[:width], [row[:width] for row in rows])


def scaling(cases, axes):
    """Draw time against N, and describe the fitted exponents and the crossover."""
    curves, exponents = {}, {}
    for name in "Direct", "ParticleMesh", "Tree", "TreePM":
        runs = [run for runs in cases.values() for run in runs if run["contender"] == name]
        counts, seconds = np.array([(run["count"], run["seconds"]) for run in runs]).T
        curves[name] = np.log(counts), np.log(seconds)
        exponents[name] = np.polyfit(*(values[-4:] for values in curves[name]), 1)[0]
        axes.loglog(counts, seconds, "o-", label=f"{name}: $N^{{{exponents[name]:.2f}}}$")
    sizes, direct = curves["Direct"]
    lead = direct - np.interp(sizes, *curves["ParticleMesh"])
    crossover = float(f"{np.exp(np.interp(0, np.maximum.accumulate(lead), sizes)):.2g}")
    axes.axvline(crossover, color="0.6", linestyle=":", label=f"crossover: {crossover:,.0f}")
    axes.set(xlabel="particles", ylabel="seconds a force", title="Uniform particles, float32")
    axes.legend(frameon=False)
    return (
        "Over the four largest sizes of each, time grows as\n"
        + ", ".join(f"N^{exponent:.2f} for `{name}`" for name, exponent in exponents.items())
        + f".\nThe mesh is quicker than the direct sum from about {crossover:,.0f} particles."
    )


def draw_pair_rates(cases, axes):
    for dtype, colour in ("float32", "C2"), ("float64", "C3"):
        chosen = {case: runs for case, runs in cases.items() if case.startswith(dtype)}
        _, *contenders = zip(*against_best_peer(chosen))
        for runs, style, name in zip(contenders, ("o-", "x--"), ("fastphys", "Numba loop")):
            counts, seconds = np.array([(run["count"], run["seconds"]) for run in runs]).T
            axes.semilogx(
                counts, counts**2 / seconds / 1e9, style, color=colour, label=f"{name}, {dtype}"
            )
    axes.set(xlabel="particles", ylabel="N² / time [10⁹ / s]", title="Direct sum", ylim=0)
    axes.legend(frameon=False)


def draw_errors(cases):
    figure = Figure(figsize=(5.5, 4), layout="constrained")
    axes, runs = figure.subplots(), [run for runs in cases.values() for run in runs]
    for name in dict.fromkeys(run["contender"] for run in runs):
        points = [(run["error"], run["seconds"]) for run in runs if run["contender"] == name]
        axes.loglog(*np.transpose(points), "o-", label=name)
    axes.set(
        xlabel="rms of |δa| / |a|",
        ylabel="seconds a force",
        title="200,000 particles in halos, float32",
    )
    axes.legend(frameon=False)
    figure.savefig(PLOT.with_name("errors.png"), dpi=100)


def machine(results):
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in PACKAGES)
    facts = results["machine_info"]
    return (
        f"{facts['cpu']['brand_raw']}, {target.CORES} cores, {target.VECTOR_BITS}-bit vectors, "
        f"{facts['system']}, Python {facts['python_version']};\n{versions}."
    )


def sections_of(area):
    """Measure an area, and return the text of its marked sections."""
    if area == "costs":
        return {"costs": markdown(["what", "measured", "target: under"], costs.measure())}
    if area in ("ranks", "sweep"):
        tables = {"ranks": ranks, "sweep": sweep}[area].measure()
        return {name: markdown(header, rows) for name, (header, *rows) in tables.items()}
    RESULTS.mkdir(exist_ok=True)
    options = [f"bench/test_{area}.py", "-q", "--benchmark-quiet", "--benchmark-json"]
    file = RESULTS / f"{area}.json"
    environment = os.environ | (KEEP_PAGES if area == "nn" else {})
    subprocess.run(
        [sys.executable, "-m", "pytest", *options, file], cwd=ROOT, env=environment, check=True
    )
    results, tables = json.loads(file.read_text()), defaultdict(lambda: defaultdict(list))
    for benchmark in results["benchmarks"]:
        run = benchmark["extra_info"] | {"seconds": benchmark["stats"]["min"]}
        tables[run["table"]][run["case"]].append(run)

    sections = {"machine": machine(results)}
    if "scaling" in tables:
        figure = Figure(figsize=(10, 4), layout="constrained")
        left, right = figure.subplots(1, 2)
        sections["scaling"] = scaling(tables.pop("scaling"), left)
        draw_pair_rates(tables["direct"], right)
        figure.savefig(PLOT, dpi=100)
    if "errors" in tables:
        draw_errors(tables.pop("errors"))
    for name, cap in ("layers float32", 5), ("layers float64", 8):
        if name in tables:
            sections[name] = layer_table(tables.pop(name), cap)
    for name, cases in tables.items():
        sections[name] = (rate_table if name == "rates" else ratio_table)(cases)
    return sections


def fill(path, sections):
    page = path.read_text("utf-8")
    for name, text in sections.items():
        marked = f"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)"
        page = re.sub(marked, lambda _, text=text: text + "\n", page, count=1, flags=re.DOTALL)
    path.write_text(page, "utf-8")


def main():
    for area in sys.argv[1:] or AREAS:
        if area not in AREAS:
            sys.exit(f"no area is called {area!r}; expected some of {', '.join(AREAS)}")
        sections = sections_of(area)
        for path in PAGE, PAGE.with_name("distributed.md"):
            fill(path, sections)
    chart.draw_speedups()


if __name__ == "__main__":
    main()
