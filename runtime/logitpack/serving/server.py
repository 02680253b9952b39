"""The life of the process: claim the port, load, warm up, listen, drain."""

import asyncio
import ipaddress
import logging
import signal
import socket
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvicorn

from logitpack.errors import Error
from logitpack.model import Model
from logitpack.serving.app import LOOPBACK_HOSTS, Access, create_app
from logitpack.serving.limits import Limits

_KEEP_ALIVE_SECONDS = 75  # longer than clients keep theirs, so that none writes to a closing socket
# A client that reads none of its reply for this long is dropped. The second applies after SIGTERM.
_UNREAD_SECONDS, _UNREAD_SECONDS_AT_EXIT = 60.0, 5.0
_log = logging.getLogger(__name__)


class Server(uvicorn.Server):
    """uvicorn alone would wait for ever on a client that does not read its reply."""

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        watch = asyncio.create_task(self._drop_stalled_clients())
        try:
            await super().serve(sockets)
        finally:
            watch.cancel()

    async def _drop_stalled_clients(self) -> None:
        since: dict[tuple[Any, int], float] = {}  # by transport, and its count of unsent bytes
        while True:
            await asyncio.sleep(_UNREAD_SECONDS_AT_EXIT / 5)
            now = time.monotonic()
            transports = [connection.transport for connection in self.server_state.connections]
            states = [(each, each.get_write_buffer_size()) for each in transports]
            since = {state: since.get(state, now) for state in states if state[1]}
            patience = _UNREAD_SECONDS_AT_EXIT if self.should_exit else _UNREAD_SECONDS
            for (transport, _), start in since.items():
                if now - start >= patience:
                    transport.abort()


def serve(
    load: Callable[[], Model],
    host: str,
    port: int,
    limits: Limits,
    api_key: str | None,
    allowed_hosts: Sequence[str],
) -> None:
    """Return after SIGTERM, once every request in flight has its answer."""
    with _bind(host, port) as listener, load() as model:  # a busy port shows before a long compile
        _warm_up(model)
        address, port = listener.getsockname()[:2]
        is_local = ipaddress.ip_address(address).is_loopback
        shown = f"[{address}]" if ":" in address else address
        hosts = [name.lower() for name in (*LOOPBACK_HOSTS, host, shown, *allowed_hosts)]
        access = Access(api_key, hosts, bool(allowed_hosts) or (is_local and api_key is None))
        config = uvicorn.Config(
            create_app(model, limits, access),
            log_level="warning",
            access_log=False,
            lifespan="off",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        server, signals = Server(config), list[int]()

        def on_signal(number: int, frame: Any) -> None:
            signals.append(number)
            server.handle_exit(number, frame)

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, on_signal)
        listener.listen(config.backlog)
        if api_key is None and not is_local:
            _log.warning("anyone who can reach this port can use the model; see --api-key")
        _log.info("listening at http://%s:%d", shown, port)
        # The thread that loaded the model also steps it. Another would start a second team of
        # OpenMP threads, and with more of them than cores, they sleep between kernels.
        with ThreadPoolExecutor(1, "logitpack-http") as thread:
            serving = thread.submit(server.run, [listener])
            try:
                model.step_until(serving)
            except BaseException:
                server.should_exit = server.force_exit = True
                raise
            serving.result()
        if signal.SIGINT in signals:
            raise KeyboardInterrupt


def _warm_up(model: Model) -> None:
    """Compile every graph, and pay for the first use of each kind of call."""
    model.warm_up(generate=True)
    if model.info["has_lm_head"]:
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
