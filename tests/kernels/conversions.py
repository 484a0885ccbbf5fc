"""A kernel that runs only the FP8 conversions, so that tests can check them."""

import triton
import triton.language as tl

from pallas_kernels.triton_fp8 import narrow, widen


@triton.jit
def there_and_back(x, narrowed, widened, SIZE: tl.constexpr, NATIVE: tl.constexpr):
    lanes = tl.arange(0, SIZE)
    values = narrow(tl.load(x + lanes), NATIVE)
    tl.store(narrowed + lanes, values)
    tl.store(widened + lanes, widen(values, widened.dtype.element_ty, NATIVE))
