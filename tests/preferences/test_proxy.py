"""The nginx configuration of docs/serving.md: TLS, under a path."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect

from pipeline import annotate
from pipeline.preferences.review.routes import review_routes
from tests.preferences.conftest import missing
from tests.preferences.examples import item
from tests.preferences.visitors import Site, free_port, judgments, wait_until

MANUAL = Path(__file__).parents[2] / "docs" / "serving.md"


@pytest.fixture
def site(file_store):
    served = Site(file_store, lead_routes=review_routes(file_store))
    yield served
    served.stop()


@pytest.fixture
def proxy(site, tmp_path):
    nginx = shutil.which("nginx") or shutil.which("/usr/sbin/nginx") or missing("nginx is not installed")
    certify = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=example.org -keyout example.org.key -out example.org.pem"
    )
    subprocess.run(certify.split(), cwd=tmp_path, check=True, capture_output=True)
    port = free_port()
    block = re.search(r"```nginx\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    block = block.replace("8866", str(site.port)).replace("listen 443", f"listen 127.0.0.1:{port}")
    folders = "".join(f"{use}_temp_path {use};" for use in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    http = f"access_log nginx.log; {folders} {block.replace('/etc/ssl/', '')}"
    settings = f"daemon off; master_process off; pid pid; error_log nginx.log; events {{}} http {{ {http} }}"
    (tmp_path / "nginx.conf").write_text(settings)
    with subprocess.Popen([nginx, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            wait_until(lambda: (tmp_path / "pid").exists() or process.poll() is not None)
            yield f"https://127.0.0.1:{port}/rank"
        finally:
            process.terminate()


@pytest.mark.slow
def test_the_page_works_under_a_path_with_tls_and_through_a_restart(site, proxy, visit, tmp_path):
    site.store.add([item("q"), item("r")])
    links = annotate(store=site.store.name, url=proxy, serve=False).to_json()
    visitor = visit(links["shared"].replace("/?", "?"), ignore_https_errors=True).sign_in("Anna")
    visitor.sees("q")
    site.stop()
    visitor.write(written := "長" * 100_000)
    visitor.rank("a")
    visitor.is_told("The server does not answer")
    site.start()
    visitor.sees("r")
    elsewhere = visit(own := visitor.own_link(), ignore_https_errors=True)
    elsewhere.sees("r")
    assert own.startswith(f"{proxy}/?token=") and judgments(site.store, "q")[0].written == written
    assert all(url.startswith(proxy) for url in visitor.requests + elsewhere.requests)
    lead = visit(links["lead"], ignore_https_errors=True)
    expect(lead.page.locator(".align")).to_contain_text("Anna")
    assert "token=" not in (tmp_path / "nginx.log").read_text()
