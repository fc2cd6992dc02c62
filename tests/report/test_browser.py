"""A real Chromium opens both reports, with hostile text wherever a name, a path or an error goes."""

from dataclasses import replace

import pytest
from playwright.sync_api import sync_playwright

from ssd_runtime.errors import EngineError
from ssd_tune.report.bringup import bringup_page
from ssd_tune.report.search import write_report
from support.bringup import inspect, sick_node
from support.search_records import search_record

# Its start is short enough to be shown whole inside a plot.
MARKUP = "$x^$<b>&amp;"
HOSTILE = (
    f"{MARKUP}</text></svg></style></title>\"'><script>alert(1)</script>"
    "<img src=missing.png onerror=alert(2)>"
    f"{{{{ 7 * 7 }}}} `a` 模型\x1b[31m\x00{'w' * 150}"
)


@pytest.fixture(scope="module")
def browser(system_program):
    path = system_program("chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path) as browser:
        yield browser


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder, node = tmp_path_factory.mktemp("reports"), sick_node()
    node.gpus[0].name += f" {HOSTILE}"
    node[2].error = node.link_speeds["GPU 6 ↔ 7"] = EngineError(HOSTILE)
    with pytest.MonkeyPatch.context() as patch:
        record = inspect(patch, node, host={"name": HOSTILE})
    prospect = replace(record.outlook[0], model=HOSTILE, command=HOSTILE)
    record = replace(
        record, command=HOSTILE, outlook=(prospect,), facts=replace(record.facts, hostname=HOSTILE)
    )
    (folder / "bringup.html").write_text(bringup_page(record), encoding="utf-8")
    return {
        "bringup": folder / "bringup.html",
        "search": write_report(search_record(HOSTILE), folder),
    }


@pytest.mark.parametrize(("name", "plots"), [("bringup", 3), ("search", 14)])
def test_it_opens_offline_with_no_error_and_text_stays_text(browser, reports, name, plots):
    page, events = browser.new_page(), []
    for kind in ("console", "pageerror", "dialog", "request"):
        page.on(kind, lambda event, kind=kind: events.append((kind, getattr(event, "url", event))))
    page.goto(reports[name].as_uri())
    assert page.locator("script, img, link[href^=http], svg b").count() == 0
    assert page.locator("h1").inner_text().startswith(f"{MARKUP}</text></svg></style></title>")
    assert page.title().count(MARKUP) == 1
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == width
        assert page.locator("svg:visible").count() == plots
    assert page.pdf().startswith(b"%PDF")
    assert events == [("request", reports[name].as_uri())]
    page.close()


def test_a_dollar_sign_in_a_plot_is_no_formula(browser, reports):
    page = browser.new_page()
    page.goto(reports["search"].as_uri())
    labels = page.get_by_role("img", name="Importance of each parameter").locator("text").all_text_contents()
    assert sum(label.startswith(MARKUP) for label in labels) == 1
    page.close()


def test_the_first_screen_of_a_search_answers_for_every_concurrency(browser, tmp_path):
    page = browser.new_page(viewport={"width": 1280, "height": 720})
    page.goto(write_report(search_record(limits=(1.3, 0.03)), tmp_path).as_uri())
    rows = page.locator(".outcomes tbody").all()
    expected = [("4.55×", "MET", "90.0 ms"), ("3.09×", "MET", "360 ms"), ("2.10×", "MISSED", "1.44 s")]
    for row, (gain, status, wait) in zip(rows, expected, strict=True):
        texts = "SSD K=5", gain, "clearly faster", status, f"p90 TTFT {wait}, limit 1.30 s", "48 prompts"
        assert all(text in row.inner_text() for text in texts)
    for part in (rows[-1], page.get_by_text("SSD won on"), page.get_by_text("The median prompt has 210")):
        box = part.bounding_box()
        assert box["y"] + box["height"] < 720
    page.close()
