"""Mock servers on the loopback."""

import json
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from uuid import uuid4

import pytest

from tests import tiny
from tests.served.replies import reply


@pytest.fixture
def serve(monkeypatch):
    """Makes a server, whose `answer` turns a request into a status, a body and perhaps headers. Retries do not wait."""
    monkeypatch.setattr("openai._base_client.BaseClient._calculate_retry_timeout", lambda *_, **__: 0)
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def start(name="teacher"):
        state = SimpleNamespace(answer=lambda request: reply(f"yes {request.get('seed')}"), requests=[], headers=[])

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                state.requests.append(request)
                state.headers.append(f"{self.path}\n{self.headers}")
                status, body, *headers = state.answer(request)
                self.send_response(status)
                for header in (("Content-Type", "application/json"), *headers):
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

            def log_message(self, *_):
                pass

        listening = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=listening.serve_forever, args=[0.01], daemon=True).start()
        stack.callback(listening.shutdown)
        state.url = f"http://127.0.0.1:{listening.server_port}/{uuid4().hex}/v1"  # no other test's replies are cached
        state.model = f"{name},endpoint={state.url}"
        return state

    with ExitStack() as stack:
        yield start


@pytest.fixture
def server(serve):
    return serve()


@pytest.fixture
def prompts(tmp_path):
    return tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": prompt} for prompt in tiny.questions(12)])
