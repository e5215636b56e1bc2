import csv
import json
import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

HOSTILE = [
    "<script>document.title = 'taken'</script>",
    '</td></table><img src="http://127.0.0.1:9/x.png" onerror="document.title = 1">',
    '=HYPERLINK("http://127.0.0.1:9", "click")',
    "@SUM(1) {{ 7 * 7 }} " + "long" * 200,
]
LABELS = ["<i>$x^$</i>", "_否定"]
LAPTOP = {"width": 1280, "height": 800}


@pytest.fixture
def page():
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert chromium, "Install Chromium, or name its command in CHROMIUM."
    offline = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=offline)
        # Without the page's own policy, which would hide a failure to escape.
        yield browser.new_page(viewport=LAPTOP, bypass_csp=True)
        browser.close()


@pytest.mark.slow
def test_the_report_opens_offline_and_generated_text_stays_text(fedsyn, run_like, page, tmp_path):
    for seed in range(2):
        spent = {"epsilon": 7.99, "delta": 1e-5, "privacy_unit": "example"}
        spent["privacy"] = dict.fromkeys(
            ["reproducible", "trusts_server", "sizes_disclosed"], False
        )
        runs = [
            run_like(f"seed={seed}"),
            run_like(f"seed={seed}", "strategy.name=feddf", accuracy=0.3 + seed / 9),
            run_like(f"seed={seed}", "strategy.name=fedmd", "privacy.epsilon=8", **spent),
        ]
        for run in runs:
            result = run.read_result()
            result["data"]["labels"] = LABELS
            result["clients"] = [c | {"epsilon": result["epsilon"]} for c in result["clients"]]
            run.write_result(result | {"notes": [HOSTILE[1]]})
            records = ({"round": 2, "label": LABELS[0], "text": text} for text in HOSTILE)
            (run.path / "synthetic.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert fedsyn("report", "runs", "--out", "out")[0] == 0
    alone = shutil.copy(tmp_path / "out/report.html", tmp_path / "alone.html")

    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    page.goto(alone.as_uri(), wait_until="networkidle")

    assert [url for url in requests if not url.startswith("data:")] == [alone.as_uri()]
    assert not complaints and page.title() == "3 strategies on train.csv"
    assert page.eval_on_selector_all("section", "all => all.map(section => section.id)") == [
        *("verdict", "accuracy-by-round", "accuracy-by-epsilon", "accuracy-by-bytes"),
        *("label-mix", "clients", "generator", "classes", "texts"),
    ]
    assert page.eval_on_selector_all("img", "all => all.map(i => i.naturalWidth > 0)") == [True] * 6
    assert page.locator(".generated").all_text_contents() == HOSTILE * 3
    assert page.locator("script, i").count() == 0
    overflow = "all => all.filter(box => box.scrollWidth > box.clientWidth).length"
    assert page.eval_on_selector_all("html, .wide", overflow) == 0

    with (tmp_path / "out/samples.csv").open(encoding="utf-8", newline="") as file:
        cells = [row["text"] for row in csv.DictReader(file)][:4]
    assert cells == [*HOSTILE[:2], *(f"'{formula}" for formula in HOSTILE[2:])]
