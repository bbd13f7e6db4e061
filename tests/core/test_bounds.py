"""With NUMBA_BOUNDSCHECK=1, every way to reach memory is checked, on any thread."""

import os
import signal

import pytest

from tests.core.overruns import WAYS

SCRIPT = """
    import os, resource
    from fastphys._core import arrays, threads
    from tests.core.overruns import WAYS, reach
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    room = arrays.aligned_empty((5, 16), np.float32)  # so that no overrun does harm
    room[...] = 0
    for way, name in enumerate(WAYS):
        reach(2, 0.0, way, 0, room[1], room[3])
        if not (child := os.fork()):
            os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT), 2)
            threads._forked = False  # this pool starts afresh after a fork
            reach(2, 1e-3, way, 1, room[1], room[3])
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_one_element_too_far_ends_the_process(python, tmp_path):
    settings = {"NUMBA_NUM_THREADS": "2", "NUMBA_THREADING_LAYER": "workqueue"}
    codes = python(SCRIPT, NUMBA_BOUNDSCHECK="1", **settings).split()
    assert dict(zip(WAYS, map(int, codes))) == dict.fromkeys(WAYS, -signal.SIGABRT)
    for way in WAYS:
        assert "fastphys: out of bounds in" in (tmp_path / way).read_text()
