"""The report in headless Chromium. It has no script, so a page that frames it measures it."""

import html
import json
import os
import re
import subprocess

import pytest
from support.browser import BROWSER, OFFLINE, needs_browser
from support.report_runs import edit, make_run, place_on_ipus

from ipumae.util.report import write_report

pytestmark = [needs_browser, pytest.mark.slow]

HOSTILE = "\"'><img class=planted src=x onerror=f()><script class=planted>{{ 7*7 }}&amp;<!--"
LONG = "unbroken" * 25
PAGES = ("classifier", "many classes", "pretraining", "several")
WIDTHS = (375, 1280)
FLAGS = f"--headless {OFFLINE} --dump-dom"
MEASURE = """
onload = () => {
  const found = {};
  for (const frame of document.querySelectorAll("iframe")) {
    const page = frame.contentDocument, all = (query) => [...page.querySelectorAll(query)];
    const shown = () => all(".viewer img").filter((img) => img.offsetWidth).map((img) => img.alt);
    const before = shown();
    all(".viewer label")[0]?.click();
    all("details").forEach((details) => { details.open = true; });
    found[frame.name] = {
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      planted: all(".planted, script").length,
      title: page.title,
      sections: Object.fromEntries(all("header, section").map((s) => [s.id, s.textContent])),
      pictures: all("img").map((img) => img.naturalWidth),
      plots: all(".plot svg").map((svg) => svg.getBoundingClientRect().width),
      viewer: [before, shown()],
    };
  }
  document.body.textContent = JSON.stringify(found);
};
"""


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    root = tmp_path_factory.mktemp("browser")
    names = [HOSTILE, "</style></title></table>", LONG, "caf\udce9", "猫"]
    first = make_run(root / HOSTILE, classes=names, model=HOSTILE, data_path=LONG)
    edit(first / "summary.json", status=HOSTILE, device=HOSTILE)
    edit(first / "plan.json", stages=[{"device": 0, "segments": [HOSTILE, LONG]}])
    mistakes = json.loads((first / "scores.json").read_text())["mistakes"]
    mistakes[0].update(path=HOSTILE, picture=HOSTILE)
    edit(first / "scores.json", mistakes=mistakes)
    many = make_run(root / "many", classes=[f"{index}{HOSTILE}{LONG}" for index in range(300)])
    pretraining = make_run(root / LONG, "pretrain")
    place_on_ipus(pretraining)

    pages = {"control": f"<div style='width:2000px'>{HOSTILE}"}
    for name, runs in zip(PAGES, ([first], [many], [pretraining], [first, many, pretraining])):
        write_report(runs, root / "page.html")
        pages[name] = (root / "page.html").read_text(encoding="utf-8")
    frames = [
        f'<iframe name="{name} {width}" width={width} srcdoc="{html.escape(page)}"></iframe>'
        for name, page in pages.items()
        for width in WIDTHS
    ]
    harness = root / "harness.html"
    harness.write_text(f"<meta charset=utf-8><script>{MEASURE}</script>{''.join(frames)}", "utf-8")
    command = [BROWSER, *FLAGS.split(), f"--user-data-dir={root / 'profile'}", harness.as_uri()]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.insert(1, "--no-sandbox")  # Chromium will not start as root without it.
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=180)
    body = re.search(r"<body>(\{.*\})</body>", done.stdout, re.S)
    assert body, done.stderr
    return json.loads(html.unescape(body[1]))


def test_the_measures_notice_a_bad_page(measured):
    control = measured["control 375"]
    assert control["overflow"] > 0 and control["planted"] > 0 and control["pictures"] == [0]


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("name", PAGES)
def test_a_page_fits_and_its_pictures_load(measured, name, width):
    page = measured[f"{name} {width}"]
    assert page["overflow"] == 0
    assert page["planted"] == 0
    assert page["pictures"] and min(page["pictures"]) > 0
    assert len(page["plots"]) >= 5 and min(page["plots"]) > 240


def test_hostile_names_stay_text(measured):
    one, several = measured["classifier 375"], measured["several 375"]
    assert one["title"].startswith(HOSTILE)
    for section in ("", "classes", "mistakes", "plan", "settings"):
        assert HOSTILE in one["sections"][section]
    for name in ("</style></title></table>", r"caf\udce9", "猫"):
        assert name in one["sections"]["classes"]
    for section in ("results", "curves", "settings"):
        assert HOSTILE in several["sections"][section]


def test_the_latest_reconstruction_shows_until_another_is_chosen(measured):
    (before,), (after,) = measured["pretraining 375"]["viewer"]
    assert before.endswith("step 200") and after.endswith("step 0")
