"""The GPU that kernels are compiled for, which need not be present."""

from dataclasses import dataclass

MIN_COMPUTE_CAPABILITY = 80
# Mosaic GPU kernels gain on long prompts, which come in large steps. A bucket slows a cold start.
MOSAIC_TOKENS = 4096


@dataclass(frozen=True)
class Gpu:
    """A GPU to compile for. Entry points take `Gpu | None`, where None is the XLA reference."""

    compute_capability: int  # 90 for sm_90
    multiprocessors: int
    mosaic: bool = False  # Hopper only: use Mosaic GPU kernels for the shapes that they take

    @property
    def roomy(self) -> bool:
        """Whether a block may use 160 KiB of shared memory. The others stop at 99 KiB."""
        return self.compute_capability in (80, 90, 100, 103)

    @property
    def has_fp8(self) -> bool:
        return self.compute_capability >= 89
