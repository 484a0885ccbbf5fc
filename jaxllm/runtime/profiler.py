"""Starts and stops JAX's profiler in an engine's process."""

from pathlib import Path

import jax

from jaxllm.progress import phase
from jaxllm.types.errors import RequestError


def profile(folder: str | None) -> None:
    """Start a trace that will go to `folder`, or with None end it and write it."""
    try:
        if folder is None:
            with phase("Writing the profile"):  # which tells the watchdog that this is no hang
                jax.profiler.stop_trace()
            return
        Path(folder).mkdir(parents=True, exist_ok=True)
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # tracing each Python call would distort the steps
        jax.profiler.start_trace(folder, profiler_options=options)
    except (RuntimeError, OSError) as error:
        raise RequestError(
            f"The profiler could not {'start' if folder else 'stop'}: {error}"
        ) from None
