"""Listening on a port, and running the web application until it is stopped."""

import asyncio
import errno
import ipaddress
import socket
from collections.abc import Callable
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from pipeline.errors import UserError

DEFAULT_PORT = 8866


def refuse_in_notebook() -> None:
    """The server needs its own event loop, and a notebook already runs one."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return
    raise UserError("In a notebook, show pipeline.preferences.widget.RankingWidget(STORE) instead of serving it.")


def listen(host: str, port: int, or_any: bool = False) -> socket.socket:
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        if or_any and getattr(error, "errno", None) == errno.EADDRINUSE:
            return listen(host, 0)
        cause = (getattr(error, "strerror", None) or str(error)).partition(" (")[0]
        raise UserError(f"Cannot listen on {host}, port {port}: {cause}. Choose another --host or --port.") from None
    # Connections inherit this. Without it, a reply's body waits about 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def is_public(listener: socket.socket) -> bool:
    return not ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(host: str, port: int) -> str:
    if host in ("0.0.0.0", "::"):
        host = socket.gethostname()
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"


class Server(uvicorn.Server):
    """Ctrl+C and SIGTERM are how serving ends, so they are not raised again afterwards."""

    def __init__(self, app: ASGIApp, announce: Callable[[], None]) -> None:
        # There is no access log, since it would hold the tokens.
        config = uvicorn.Config(
            app,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=5,
        )
        super().__init__(config)
        self.announce = announce

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self.announce()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.should_exit = True
