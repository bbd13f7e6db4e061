import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastphys._core.copies import copy_into, is_turned


@pytest.mark.parametrize("dtype", ["f4", "f8", ">f4", "i2"])
@pytest.mark.parametrize("shape", [(257, 301), (33, 2100), (41, 43, 47), (2, 35, 1, 33, 37)])
def test_a_copy_from_fortrans_order_into_padded_rows(shape, dtype, rng):
    source = np.asfortranarray(rng.integers(1, 999, shape).astype(dtype))
    room = np.zeros((*shape[:-1], shape[-1] + 3), np.float32)
    assert is_turned(source)
    copy_into(room[..., :-3], source)
    assert_array_equal(room[..., :-3], source)
    assert not room[..., -3:].any()
