"""Progress bars."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fastphys._core.inputs import as_flag

_FORMAT = "{percentage:3.0f}%|{bar}| {desc} [{elapsed}<{remaining}]"


@contextmanager
def progress_bar(show: bool | None) -> Iterator[Callable[[float, str], None] | None]:
    """Yield ``report(fraction, label)``, or None if there is no bar.

    By default a bar appears on a terminal or in a notebook, once the work has taken a moment.
    """
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not (watched if show is None else as_flag(show, "progress")):
        yield None
        return
    from tqdm import tqdm

    with tqdm(total=1.0, bar_format=_FORMAT, delay=0.0 if show else 0.5, miniters=0) as bar:

        def report(fraction: float, label: str) -> None:
            bar.set_description_str(label, refresh=False)
            bar.update(fraction - bar.n)

        yield report
