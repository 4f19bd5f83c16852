"""The lead's view on the server. These routes check no token, so they belong behind the guard of the lead's link."""

import json

from anyio import CapacityLimiter, to_thread
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import BaseRoute, Route

from pipeline.errors import UserError
from pipeline.preferences.annotation.assets import content_policy, shell
from pipeline.preferences.review import assets
from pipeline.preferences.review.session import ReviewSession
from pipeline.preferences.store.store import Store


def review_routes(store: Store) -> list[BaseRoute]:
    session, script = ReviewSession(store), assets.script("served.js")
    threads = CapacityLimiter(20)  # its own, so that slow requests leave the annotators theirs
    html = shell(
        f"<body><style>{assets.style()}</style><noscript>This page needs JavaScript.</noscript>"
        f'<script type="module">{script}</script></body>'
    )

    async def page(_: Request) -> Response:
        return HTMLResponse(html, headers={"Content-Security-Policy": content_policy(script)})

    async def api(request: Request) -> Response:
        try:
            message = await request.json()
        except (ValueError, RecursionError, ClientDisconnect):
            raise UserError("The page sent something that is not JSON. Reload it.") from None
        reply = await to_thread.run_sync(lambda: json.dumps(session.handle(message)), limiter=threads)
        return Response(reply, media_type="application/json")

    return [Route("/", page), Route("/api", api, methods=["POST"])]
