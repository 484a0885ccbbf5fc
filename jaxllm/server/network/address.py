"""Turns a host and a port into addresses that can be listened on, or says why not."""

import errno
import ipaddress
import socket

from jaxllm.progress import log
from jaxllm.server.options import ServerOptions
from jaxllm.types.errors import ConfigError


def join_host_port(ip: str, port: int) -> str:
    return f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}"


def is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_loopback


def log_listening(
    protocol: str, addresses: list[str], options: ServerOptions, scheme: str = ""
) -> None:
    listens = f"{protocol} listens on {' and '.join(scheme + each for each in addresses)}"
    guards = {"key": options.api_key, "TLS": options.ssl_certfile}
    if all(is_loopback(address.rpartition(":")[0].strip("[]")) for address in addresses):
        log.info("%s, for this machine only (--host changes that)", listens)
    elif missing := [name for name, given in guards.items() if not given]:
        log.warning("%s, open to other machines with no %s", listens, " or ".join(missing))
    else:
        log.info("%s, open to other machines", listens)


def free_addresses(host: str, port: int, port_flag: str) -> list[str]:
    """Return this machine's IP addresses for `host`, or raise if `port` is busy on any.

    A name may stand for several addresses. If another server had the port on just one of them,
    clients would reach one server or the other by chance.
    """
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"--host {host!r} is not an address or a known name ({error}). "
            f"Give one such as 127.0.0.1 or ::1; the port goes in {port_flag}."
        ) from None
    addresses = []
    for family, kind, _, _, address in dict.fromkeys(found):
        try:
            with socket.socket(family, kind) as probe:
                # Connections that linger from an earlier server do not make the port busy.
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(address)
                addresses.append(socket.getnameinfo(address, socket.NI_NUMERICHOST)[0])
        except OSError as error:
            if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                raise ConfigError(
                    f"Cannot listen on {join_host_port(str(address[0]), port)}: {error.strerror}. "
                    f"Choose another port with {port_flag}; 0 picks a free one."
                ) from None
    if not addresses:
        raise ConfigError(
            f"--host {host!r} is not an address of this machine. "
            "Use 127.0.0.1 for local clients, or 0.0.0.0 for all."
        )
    return addresses
