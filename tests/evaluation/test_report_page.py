"""report.html in real Chromium."""

import pytest

from pipeline.evaluation.page import page
from pipeline.evaluation.plots import behaviour
from tests.evaluation.examples import audit, comparison
from tests.preferences.conftest import browser  # noqa: F401 (a fixture)

HTML = '<script>document.title = "ran"</script><img src="picture.png"></p><b>$x_{$ 日本語 &amp;' + "w" * 200


@pytest.mark.parametrize(
    ("report", "sections", "plots"),
    [
        (comparison, ["Figures", "Lineage", "Training", "Reward, KL and length", "Samples"], 5),
        (audit, ["Figures", "Lineage", "Training", "Calibration", "Samples"], 3),
    ],
)
def test_the_page_stands_alone_fits_any_window_and_keeps_text_text(browser, tmp_path, report, sections, plots):  # noqa: F811
    content, file = report(HTML, name=HTML), tmp_path / "report.html"
    file.write_text(page(content), encoding="utf-8")
    tab, requests, complaints = browser.new_page(viewport={"width": 1200, "height": 800}), [], []
    tab.on("request", lambda request: requests.append(request.url))
    tab.on("console", lambda message: complaints.append(message.text))
    tab.goto(file.as_uri(), timeout=0)

    assert tab.locator("h2").all_text_contents() == [content["models"][0]["headline"], *sections]
    assert tab.locator(".response .text").all_text_contents() == [HTML, ""]
    assert tab.locator("script, .text *").count() == 0
    assert tab.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * plots
    assert ([url for url in requests if not url.startswith("data:")], complaints) == ([file.as_uri()], [])

    scale, point = (tab.locator(name).first.bounding_box() for name in (".scale", ".point"))
    assert (point["x"] + point["width"] / 2 - scale["x"]) / scale["width"] == pytest.approx(0.7, abs=0.005)
    for width, scheme, paper in ((1200, "light", "rgb(255, 255, 255)"), (340, "dark", "rgb(13, 17, 23)")):
        tab.set_viewport_size({"width": width, "height": 800})
        tab.emulate_media(color_scheme=scheme)
        assert tab.evaluate("document.documentElement.scrollWidth") <= width
        assert tab.evaluate("getComputedStyle(document.body).backgroundColor") == paper
        first, second = (response.bounding_box() for response in tab.locator(".response").all())
        assert (first["y"] == second["y"]) == (width == 1200)


@pytest.mark.parametrize(
    ("changes", "drawn"),
    [({"kl": None}, False), ({"reward": None}, False), ({"reward": None, "measures": {"m": 1}}, True)],
)
def test_reward_is_plotted_against_kl_where_both_are_known(changes, drawn):
    titles = [plot.title for plot in behaviour(comparison(**changes) | {"lineage": []})]
    assert titles == (["Reward against KL, on held-out prompts", "Lengths"] if drawn else ["Lengths"])
