"""The server of the annotators' page: Voilà, cut down to one notebook behind one token."""

import asyncio
import errno
import hmac
import ipaddress
import logging
import os
import re
import secrets
import shutil
import signal
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tornado import httpserver, httputil, netutil, web
from traitlets.config import Config
from voila.app import Voila
from voila.configuration import VoilaConfiguration

from pipeline import bundled
from pipeline.console import say
from pipeline.errors import UserError

PAGE = Path(__file__).with_name("page")
NOTEBOOK = bundled.ROOT / "notebooks/collect_preferences.ipynb"
DEFAULT_PORT = 8866
OPEN_PAGES = 64  # each has a kernel of its own
TOKEN = re.compile(r"[A-Za-z0-9_-]{16,}")
ROUTES = (
    "/api/kernels/",
    "/voila/templates/",
    "/voila/static/",
    "/voila/labextensions/",
    "/voila/api/themes/",
    "/voila/api/shutdown/",
)
EXTENSIONS = ["anywidget", "@jupyter-widgets/jupyterlab-manager", "@voila-dashboards/widgets-manager8"]
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; script-src 'self' 'unsafe-inline' 'unsafe-eval' blob:; style-src 'self' 'unsafe-inline'; "
        "img-src 'self' data:; font-src 'self' data:; frame-ancestors 'none'; form-action 'none'"
    ),
    "Referrer-Policy": "same-origin",
}


class Refusal(web.RequestHandler):
    def initialize(self, status: int, text: str) -> None:
        self.answer = status, text

    def prepare(self) -> None:
        self.set_status(self.answer[0])
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        self.finish(self.answer[1])


class Gate(web.Application):
    """Checks every request before routing it, since several of Voilà's handlers check nothing."""

    def find_handler(self, request: httputil.HTTPServerRequest, **options: Any) -> Any:
        if not self.admits(request):
            return self.refuse(request, 403, "This page needs its whole link, with the token. Ask whoever sent it.")
        if request.path == "/" and len(self.settings["kernel_manager"]) >= OPEN_PAGES:
            return self.refuse(request, 503, f"{OPEN_PAGES} pages are open, which is the limit. Close some tabs.")
        if request.path != "/" and not request.path.startswith(ROUTES):
            return self.refuse(request, 404, "There is no such page.")
        return super().find_handler(request, **options)

    def admits(self, request: httputil.HTTPServerRequest) -> bool:
        identity = self.settings["identity_provider"]
        if hmac.compare_digest(request.query_arguments.get("token", [b""])[-1], identity.token.encode()):
            return True
        cookie = request.cookies.get(identity.cookie_name)
        return bool(cookie and web.decode_signed_value(self.settings["cookie_secret"], cookie.key, cookie.value))

    def refuse(self, request: httputil.HTTPServerRequest, status: int, text: str) -> Any:
        return self.get_handler_delegate(request, Refusal, {"status": status, "text": text})

    def log_request(self, handler: web.RequestHandler) -> None:
        """Log nothing. Tornado would log each URL, and with it the token."""


def set_xsrf_cookie(handler: web.RequestHandler, **_: Any) -> None:
    """Set the XSRF cookie, without which a closing tab's request to end its kernel is refused."""
    handler.xsrf_token  # noqa: B018


def application(folder: Path, token: str, port: int) -> Gate:
    """Set Voilà up by hand, because its usual start-up would run any voila.py in the current folder."""
    root = folder / "root"  # holds nothing but the notebook
    root.mkdir()
    config = Config(
        VoilaConfiguration=Config(
            allow_template_override="NO",
            allow_theme_override="NO",
            extension_allowlist=EXTENSIONS,
            prelaunch_hook=set_xsrf_cookie,
        ),
        # A closed tab ends its kernel. Culling ends the kernels of browsers that never sent that request.
        MappingKernelManager=Config(cull_idle_timeout=1800, cull_interval=60, root_dir=str(root)),
        # Sockets in a private folder, since any user of the machine could listen to a kernel on TCP.
        KernelManager=Config(transport="ipc" if os.name == "posix" else "tcp"),
        IdentityProvider=Config(cookie_name=f"align-{port}", cookie_options={"samesite": "Lax"}),
    )
    voila = Voila(config=config, token=token, root_dir=str(root), connection_dir=str(folder), log_level=logging.ERROR)
    voila.notebook_path = str(shutil.copy(NOTEBOOK, root))
    voila.voila_configuration = VoilaConfiguration(parent=voila)
    voila.setup_template_dirs()
    voila.template_paths = [str(PAGE), *voila.template_paths]
    settings = voila.init_settings()
    voila.kernel_spec_manager.kernel_dirs = []  # leaves this Python, whatever other kernels are installed
    return Gate(voila.init_handlers(), **settings, headers=HEADERS, websocket_max_message_size=4 << 20)


def listen(host: str, port: int | None) -> list[socket.socket]:
    try:
        return netutil.bind_sockets(DEFAULT_PORT if port is None else port, host)
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return listen(host, 0)
        where = host if port is None else f"{host}, port {port}"
        raise UserError(f"Cannot listen on {where}: {error.strerror}. Choose another --host or --port.") from None


def link(bound: socket.socket, token: str) -> str:
    host, port = bound.getsockname()[:2]
    address = ipaddress.ip_address(host)
    if not address.is_loopback:
        say("Other machines can connect, over plain HTTP. On a network that you do not trust, use an SSH tunnel.")
    name = socket.gethostname() if address.is_unspecified else f"[{host}]" if address.version == 6 else host
    return f"http://{name}:{port}/?token={token}"


async def serve(sockets: list[socket.socket], token: str, folder: Path) -> None:
    gate = application(folder, token, sockets[0].getsockname()[1])
    server = httpserver.HTTPServer(gate, max_body_size=1 << 20)
    server.add_sockets(sockets)
    stop = asyncio.Event()
    for name in (signal.SIGINT, signal.SIGTERM):
        with suppress(NotImplementedError, RuntimeError):  # Windows, and threads other than the main one
            asyncio.get_running_loop().add_signal_handler(name, stop.set)
    say("Send this link to the annotators. Whoever has it can vote under any name. Ctrl+C stops the page.")
    print(link(sockets[0], token), flush=True)
    try:
        await stop.wait()
    finally:
        server.stop()
        await gate.settings["kernel_manager"].shutdown_all(now=True)


def access_token() -> str:
    token = os.environ.get("ALIGN_TOKEN") or secrets.token_urlsafe(24)
    if not TOKEN.fullmatch(token):
        raise UserError("ALIGN_TOKEN must be at least 16 letters, digits, - or _. Unset it to get a random token.")
    return token


def refuse_in_notebook(sockets: list[socket.socket]) -> None:
    """The server needs its own event loop, and a notebook already runs one. A refusal closes the sockets."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return
    for bound in sockets:
        bound.close()
    raise UserError("In a notebook, show pipeline.preferences.widget.RankingWidget(STORE) instead of serving it.")


@contextmanager
def without_tornado_warnings() -> Iterator[None]:
    """Tornado warns of Jupyter's ping settings when a page connects."""
    logger = logging.getLogger("tornado.general")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def serve_until_stopped(sockets: list[socket.socket], token: str, store_address: str) -> None:
    # Kernels inherit the address from the environment, so that it appears in no file or command line.
    os.environ["ALIGN_STORE"] = store_address
    with tempfile.TemporaryDirectory(prefix="align-annotate-") as folder, without_tornado_warnings():
        asyncio.run(serve(sockets, token, Path(folder)))
