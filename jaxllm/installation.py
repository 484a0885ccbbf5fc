"""What is installed here, to tell whether another process runs the same code."""

import hashlib
from importlib import metadata
from pathlib import Path


def source_digest() -> str:
    """Return a hash of the source files as they are now. A checkout's version would not change."""
    digest = hashlib.sha256()
    for package in ("jaxllm", "pallas_kernels"):
        for source in sorted((Path(__file__).parents[1] / package).rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()


def version_of(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
