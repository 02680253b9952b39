"""The life of the process: claim the port, load, warm up, listen, drain."""

import ipaddress
import logging
import signal
import socket
from collections.abc import Callable

import uvicorn

from logitpack.errors import Error
from logitpack.model import Model
from logitpack.serving.app import create_app
from logitpack.serving.limits import Limits

_KEEP_ALIVE_SECONDS = 75  # longer than clients keep theirs, so that none writes to a closing socket
_log = logging.getLogger(__name__)


def serve(
    load: Callable[[], Model], host: str, port: int, limits: Limits, api_key: str | None
) -> None:
    """Return after SIGTERM, once every request in flight has its answer."""
    with _bind(host, port) as listener, load() as model:  # a busy port shows before a long compile
        _warm_up(model)
        config = uvicorn.Config(
            create_app(model, limits, api_key),
            log_level="warning",
            access_log=False,
            lifespan="on",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        server = uvicorn.Server(config)
        # uvicorn raises the signal again after draining, which by default would skip `close`.
        signal.signal(signal.SIGTERM, server.handle_exit)
        listener.listen(config.backlog)
        address, port = listener.getsockname()[:2]
        if api_key is None and not ipaddress.ip_address(address).is_loopback:
            _log.warning("anyone who can reach this port can use the model; see --api-key")
        _log.info("listening at http://%s:%d", f"[{address}]" if ":" in address else address, port)
        server.run([listener])


def _warm_up(model: Model) -> None:
    """Compile every graph, and pay for the first use of each kind of call."""
    model.warm_up(generate=True)
    model.score([([0], [0])], top_logprobs=1)
    model.generate([[0]], max_new_tokens=1)


def _bind(host: str, port: int) -> socket.socket:
    """Until it listens, connections are refused."""
    try:
        *kind, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(*kind)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise Error(
            f"cannot listen on {host} port {port} ({error}); choose another --host or --port"
        ) from None
    return listener
