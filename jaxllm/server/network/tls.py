"""Loads the certificate of --ssl-certfile for aiohttp and for gRPC."""

import ssl
from pathlib import Path
from typing import NoReturn

import grpc

from jaxllm.server.options import ServerOptions
from jaxllm.types.errors import ConfigError


def ssl_context(options: ServerOptions) -> ssl.SSLContext | None:
    if not options.ssl_certfile:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(options.ssl_certfile, options.ssl_keyfile, _refuse_passphrase)
    except OSError as error:
        raise ConfigError(
            f"Cannot use --ssl-certfile {options.ssl_certfile!r} with the key in "
            f"{options.ssl_keyfile or options.ssl_certfile!r}: {error.strerror}. Give a PEM "
            "certificate, and its own PEM key in that file or in --ssl-keyfile."
        ) from None
    return context


def grpc_credentials(options: ServerOptions) -> grpc.ServerCredentials | None:
    if not options.ssl_certfile:
        return None
    ssl_context(options)  # gRPC would report a bad file as a port that it cannot bind
    key = Path(options.ssl_keyfile or options.ssl_certfile).read_bytes()
    return grpc.ssl_server_credentials([(key, Path(options.ssl_certfile).read_bytes())])


def _refuse_passphrase() -> NoReturn:
    raise ConfigError("The TLS key has a passphrase. Remove that with `openssl pkey`.")
