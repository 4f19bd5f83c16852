"""The lead's view on the server. These routes check no token, so they belong behind the guard of the lead's link."""

from anyio import CapacityLimiter, to_thread
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import BaseRoute, Route

from pipeline.preferences.annotation import assets
from pipeline.preferences.annotation.app import json_response, read_message
from pipeline.preferences.review.session import ReviewSession
from pipeline.preferences.store.store import Store


def review_routes(store: Store) -> list[BaseRoute]:
    session = ReviewSession(store)
    script = assets.REVIEW_SCRIPT + assets.joined(assets.REVIEW, "served.js")
    headers = {"Content-Security-Policy": assets.content_policy(script)}
    threads = CapacityLimiter(20)  # its own, so that slow requests leave the annotators theirs

    async def page(_: Request) -> Response:
        return HTMLResponse(assets.document(script, assets.REVIEW_STYLE), headers=headers)

    async def api(request: Request) -> Response:
        message = await read_message(request)
        return await to_thread.run_sync(lambda: json_response(session.handle(message)), limiter=threads)

    return [Route("/", page), Route("/api", api, methods=["POST"])]
