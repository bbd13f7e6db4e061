"""Draw the pictures of docs/imaging.md: ``python -m bench.imaging_pictures``.

The real frames are read from imaging/ in the folder that FASTPHYS_TEST_DATA names.
"""

import os
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from fastphys import imaging
from tests import scenes

IMAGES = Path(__file__).parent.parent / "docs/images"
DATA = Path(os.environ.get("FASTPHYS_TEST_DATA", "none"), "imaging")


def lensless():
    capture, psf = scenes.diffusercam(DATA)
    return {"PSF": psf, "raw frame": capture, "deconvolve": imaging.deconvolve(capture, psf)}


def microscope():
    stack, psf = scenes.dapi(DATA)
    sharp = imaging.richardson_lucy(stack, psf, iterations=20, accelerate=True)
    return {"widefield stack": scenes.two_cuts(stack), "richardson_lucy": scenes.two_cuts(sharp)}


def survey():
    sky, op, seen = scenes.deep_field(DATA)
    sharp, part = (
        imaging.richardson_lucy(seen, op, iterations=15, accelerate=True),
        np.s_[300:520, 420:640],
    )
    panels = {"Hubble deep field": sky, "under DECam's PSFs": seen, "richardson_lucy": sharp}
    return {name: np.sqrt(image[part].clip(0, sky.max())) for name, image in panels.items()}


def beads():
    volume, op, seen = scenes.beads()
    found = imaging.richardson_lucy(seen, op, iterations=150, accelerate=True, background=1)
    return {
        "one image": seen,
        "true depths": scenes.by_depth(volume),
        "found": scenes.by_depth(found),
    }


def cell():
    phase, stack, optics = scenes.defocused_cell()
    found = imaging.retrieve_phase(stack, **optics).phase
    return {"one of 7 images": stack[0], "retrieve_phase": found, "error": found - phase}


if __name__ == "__main__":
    for make in lensless, microscope, survey, beads, cell:
        panels = make()
        first = next(iter(panels.values()))
        height = 9.6 / len(panels) * first.shape[0] / first.shape[1] + 0.35
        figure = Figure(figsize=(9.6, height), layout="constrained")
        for plot, (name, image) in zip(figure.subplots(1, len(panels)), panels.items()):
            shown = plot.imshow(image, "gray", vmax=np.percentile(image, 99.9))
            plot.set(title=name, xticks=[], yticks=[])
            if make is cell and name != "one of 7 images":
                figure.colorbar(shown, label="radians", shrink=0.7)
        figure.savefig(IMAGES / f"{make.__name__}.jpg", dpi=90)
