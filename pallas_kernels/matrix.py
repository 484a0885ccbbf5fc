"""The layouts of a weight that linear layers and experts both take."""

import jax

from pallas_kernels.fp8 import Fp8
from pallas_kernels.mixed_input import GroupQuantized

type Matrix = jax.Array | Fp8 | GroupQuantized
