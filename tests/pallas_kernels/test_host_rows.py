import jax
import numpy as np
import pytest

from pallas_kernels.host_rows import HostRows
from tests.pallas_kernels.support import KERNEL


@pytest.mark.parametrize(("width", "dtype"), [(90, np.uint8), (32, np.uint8), (4400, np.uint32)])
def test_rows_of_any_width_are_those_of_the_array(width, dtype):
    rng = np.random.default_rng(0)
    array, numbers = rng.integers(256, size=(40, width)).astype(dtype), rng.integers(40, size=(8, 5))
    rows = jax.jit(HostRows.__getitem__)(HostRows(array, KERNEL), numbers)
    np.testing.assert_array_equal(rows, array[numbers])
