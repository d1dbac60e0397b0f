"""Spare a process the parts of setting up TLS that buy it nothing."""

import ssl
from functools import partial
from typing import Any

from distributed import Security
from tornado import tcpserver
from tornado.iostream import SSLIOStream


def skip_system_authorities() -> None:
    """tornado loads them for a context that an accepted socket, which has its own, never uses."""
    unused = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    vars(tcpserver).update(SSLIOStream=partial(SSLIOStream, ssl_options=unused))


def share_contexts() -> None:
    """Each nanny and worker would build the same contexts, several times over."""
    build: Any = Security._get_tls_context
    contexts = {}

    def get_tls_context(security: Any, tls: dict[str, Any], purpose: Any) -> Any:
        key = (*tls.values(), purpose, security.tls_min_version, security.tls_max_version)
        if key not in contexts:
            contexts[key] = build(security, tls, purpose)
        return contexts[key]

    Security._get_tls_context = get_tls_context  # type: ignore[method-assign]
