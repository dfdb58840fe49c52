import math
import shutil
from itertools import pairwise

import pytest
from playwright.sync_api import sync_playwright

from tests.manifests import entry, failure, optimized, publish
from workflow.records.verdict import Attempt

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="document.title=1"></noscript><script>document.title=1</script>{{ 7*7 }}'


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"])


@pytest.fixture
def open_report(folder_site, browser):
    """Also checks that the page makes no request and logs no error."""
    path, events = folder_site.folder / "pages/report.html", []
    page = browser.new_page()
    page.on("request", lambda request: events.append(request.url))
    page.on("console", events.append)
    page.on("pageerror", events.append)

    def open_report():
        assert folder_site.command("report", "-o", str(path)).exit_code == 0
        page.goto(path.as_uri())
        return page

    yield open_report
    page.close()
    assert events == [path.as_uri()]


def middle(element):
    box = element.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_failures_come_first_then_changes_then_stories(folder_site, open_report):
    slow, fast = entry(None, "zoo/slow.onnx", verdict=optimized(1.5)), entry(None, "zoo/fast.onnx")
    publish(folder_site, [slow, fast])
    faster = entry(None, "zoo/fast.onnx", verdict=optimized(3.0), version=2)
    publish(folder_site, [slow, faster], [failure("zoo/slow.onnx", "the file is empty")])
    page = open_report()

    assert [title.split()[0] for title in page.locator("h2").all_inner_texts()] == ["Failures", "What", "Published"]
    assert "the file is empty" in page.text_content("#failures summary")
    assert page.locator("#changes .row").all_text_contents() == [
        "zoo/slow.onnx cpu failed fp16, 1.50x → failed",
        "zoo/fast.onnx cpu source changed fp16, 2.00x → fp16, 3.00x",
    ]
    row = page.locator("#models .row").first
    assert not row.get_by_text("its mask is not understood").is_visible()
    row.locator("summary").click()
    for text in ("its mask is not understood", "y is too far off", "Erf", "2.70x to 3.30x"):
        row.get_by_text(text, exact=True).wait_for(timeout=5000)

    bar, interval = (row.locator(f"summary {part}").bounding_box() for part in (".bar", ".interval"))
    two, four = (middle(page.locator(".head em", has_text=tick))[0] for tick in ("2x", "4x"))
    assert bar["x"] + bar["width"] == pytest.approx(two + (four - two) * math.log2(1.5), abs=1)
    assert interval["x"] < bar["x"] + bar["width"] < interval["x"] + interval["width"]


def test_a_story_plots_its_candidates_and_lists_its_history(folder_site, open_report):
    model = "zoo/a.onnx"
    for version, speedup in enumerate((1.5, 2.0, 2.0)):
        publish(
            folder_site, [entry(None, model, verdict=optimized(speedup), version=min(version, 1))], held=[str(version)]
        )
    entries = [
        Attempt(name="exact", outcome="right", error=0, speedup=1),
        Attempt(name="fp16", outcome="won", error=1e-3, speedup=4),
        Attempt(name="int8", outcome="wrong", error=0.4),
        Attempt(name="crashed", outcome="broken"),
    ]
    publish(folder_site, [entry(None, model, verdict=optimized(4.0, entries=entries), version=2)])
    page = open_report()
    page.click("#models summary")
    page.wait_for_selector("[open] .scatter")
    exact, wrong, won = map(middle, page.locator(".scatter circle").all())
    label = {text.text_content(): middle(text) for text in page.locator(".scatter text:not(.number)").all()}
    assert exact == pytest.approx((label["0"][0], label["1x"][1]), abs=2)
    assert won == pytest.approx((label["1e-3"][0], label["4x"][1]), abs=2)
    assert label["1e-1"][0] < wrong[0] < label["1"][0] and wrong[1] == pytest.approx(label["untimed"][1], abs=2)
    assert [row.split("\t")[1:3] for row in page.locator(".history tr").all_inner_texts()] == [
        ["source changed", "fp16, 4.00x"],
        ["source changed", "fp16, 2.00x"],
        ["added", "fp16, 1.50x"],
    ]


@pytest.mark.parametrize("speedups", [(0.85, 3.5), (1.1, 1.3), (0.6, 50)])
def test_the_axis_labels_keep_apart_at_any_width(folder_site, open_report, speedups):
    publish(folder_site, [entry(None, f"zoo/{speedup}.onnx", verdict=optimized(speedup)) for speedup in speedups])
    page = open_report()
    for width in (320, 900, 1200):
        page.set_viewport_size({"width": width, "height": 800})
        boxes = [label.bounding_box() for label in page.locator(".head em").all()]
        assert len(boxes) > 1 and all(left["x"] + left["width"] < right["x"] for left, right in pairwise(boxes))


def test_names_and_messages_stay_text(folder_site, open_report):
    entries = [Attempt(name=MARKUP, outcome=MARKUP, error=0.1)]
    verdict = optimized(reason=MARKUP, device=MARKUP, counts={MARKUP: 1}, entries=entries)
    name = f"zoo/{MARKUP}.onnx"
    publish(folder_site, [entry(None, name, verdict=verdict, target=MARKUP)], [failure(name, f"</pre>{MARKUP}")])
    page = open_report()
    page.click("#models summary")
    assert page.text_content("#models .story > p") == MARKUP
    assert page.text_content("#models summary b") == name
    assert page.text_content("#failures pre") == f"</pre>{MARKUP}"
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)


def test_one_of_two_thousand_models_can_be_found_and_opened_on_a_phone(folder_site, open_report):
    publish(folder_site, [entry(None, f"zoo/model-{n}.onnx", verdict=optimized(1 + n / 500)) for n in range(2000)])
    page = open_report()
    page.set_viewport_size({"width": 390, "height": 800})
    page.fill("#words", "MODEL-1234 cpu")
    assert page.text_content("#shown") == "1 of 2000 rows"
    page.click(".row:not([hidden]) summary")
    page.wait_for_selector("[open] .timings")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_a_long_name_among_the_facts_wraps_on_a_phone(folder_site, open_report):
    publish(folder_site, [entry(None, "zoo/a.onnx", verdict=optimized(cases=["past_key_values.0.value[2]" * 2]))])
    page = open_report()
    page.set_viewport_size({"width": 390, "height": 800})
    page.click("#models summary")
    assert page.wait_for_selector("[open] .facts").evaluate("facts => facts.scrollWidth <= facts.clientWidth")
