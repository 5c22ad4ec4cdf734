"""The CPU's tests again, but for those on memory, on aliasing and on very large arrays."""

import pytest
import test_conformance
import test_fusion
import test_gradients
import test_mxnet_faults
import test_operators
import test_optimizers
import test_random_formulas

pytestmark = pytest.mark.usefixtures("staged")

x = test_mxnet_faults.x  # a fixture

LEFT_OUT = [
    *("million", "2_to_the_40", "needs_no_buffer", "allocates", "no_temporaries"),
    *("unbiased", "kernel_counts", "one_launch", "compiles", "fused_equals_eager", "bad_arguments"),
]
for module in (
    test_conformance,
    test_fusion,
    test_gradients,
    test_mxnet_faults,
    test_operators,
    test_optimizers,
):
    for name, test in vars(module).items():
        if name.startswith("test_") and not any(word in name for word in LEFT_OUT):
            globals()[f"{module.__name__}_{name.removeprefix('test_')}"] = test


@pytest.mark.parametrize("seed", range(40))
def test_random_formulas_fused_and_eager(seed):
    test_fusion.test_fused_equals_eager_equals_dense(1170 + seed)
    test_random_formulas.test_gradients_of_a_broadcast_head(330 + seed)
