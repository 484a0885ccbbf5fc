"""The layouts of a weight that linear layers and experts both take."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import jax

from pallas_kernels.fp8 import Fp8
from pallas_kernels.mixed_input import GroupQuantized

type Matrix = jax.Array | Fp8 | GroupQuantized
type Product = Callable[[jax.Array, Matrix], jax.Array]


class Composite(ABC):
    """A weight that the caller makes of other ones. What follows its product is not fused."""

    @abstractmethod
    def multiply(self, x: jax.Array, product: Product) -> jax.Array:
        """Returns x [rows, in] times this weight, by calling `product` on those that it holds."""
