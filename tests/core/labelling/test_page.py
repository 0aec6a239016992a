"""The server of `label`, and its page in a real browser."""

# ruff: noqa: F401, F811  (fixtures are imported by name)

import http.client
import io
import json
import re
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import numpy as np
import pytest
import tifffile
from PIL import Image
from playwright.sync_api import expect
from support import ROOT, ipumae, summary
from support.browser import needs_browser
from support.fits import save, scene
from support.labelling import (
    CLASSES,
    answer,
    labels_in,
    opened,
    pool,
    quick_saves,
    rows_of,
    session,
    table,
    truth,
    write_pool,
)
from support.labelling_page import browser, captions, page, saved, serving, shown

HOSTILE = "<img class=planted src=x>"


@pytest.fixture
def server(session):
    with serving(session) as server:
        yield server


def ask(server, path, body=None, token=True, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=10)
    headers = {
        "Content-Type": "application/json",
        **{k.replace("_", "-"): v for k, v in headers.items()},
    }
    query = f"?token={server.token if token is True else token}" if token else ""
    connection.request("GET" if body is None else "POST", path + query, body, headers)
    response = connection.getresponse()
    return response.status, response.read()


def test_it_is_closed_to_others(server):
    assert server.socket.getsockname()[0] == "127.0.0.1"
    for path in ("/", "/batch", "/browse", "/table", f"/image/{server.session.pile.ids[0]}"):
        assert ask(server, path)[0] == ask(server, path, Host="localhost:9")[0] == 200
        assert {ask(server, path, token=x)[0] for x in (None, "guess", "%C3%BC")} == {403}
        assert ask(server, path, Host=f"other.example:{server.port}")[0] == 403
    for origin in ("http://other.example", "http://127.0.0.1:9", "null"):
        assert ask(server, "/add", '{"names": ["x"]}', Origin=origin)[0] == 403
    assert server.session.editor.classes == list(CLASSES)
    script = f"/page/{server.token}/main.js"
    assert [ask(server, x, token=None)[0] for x in (script, "/page/guess/main.js")] == [200, 403]
    assert (
        b"<h1>This address is out of date" in ask(server, "/", token="old", Accept="text/html")[1]
    )
    for path in ("/image/120", "/image/../labels.csv", f"/page/{server.token}/../server.py"):
        assert ask(server, path)[0] == 404
    ticket = "/?" + urlsplit(server.ticket_address).query
    assert [ask(server, ticket, token=None)[0] for _ in range(2)] == [302, 403]


def test_bad_requests_are_refused_and_change_nothing(server, tmp_path):
    assert ask(server, "/accept", "", Content_Length=str(1 << 33))[0] == 413
    first = server.session.pile.ids[0]
    tiles = [{"id": first, "label": label} for label in (["no"], 3, ["red", "blue"], [])]
    tiles += [{"id": "gone", "label": ["red"]}, {"id": 0, "label": ["red"]}, None]
    for body in ("{", "[]", "null", "[" * 100_000, *(json.dumps({"tiles": [x]}) for x in tiles)):
        assert ask(server, "/accept", body)[0] in (400, 409)
    for name in ("", " ", "a\0", "\ud800", "x" * 101):
        assert ask(server, "/add", json.dumps({"names": [name]}))[0] == 409
    assert not (tmp_path / "labels.csv").exists()


def test_deep_images_with_many_bands_are_shown_whole(tmp_path):
    (pool := tmp_path / "scans").mkdir()
    for n in range(3):
        ramp = np.tile(np.arange(900, dtype=np.uint16)[:, None] + 100 * n, (300, 1, 5))
        tifffile.imwrite(pool / f"{n}.tif", ramp, photometric="minisblack", planarconfig="contig")
    with serving(session := opened(pool, tmp_path / "labels.csv")) as server:
        shown = np.asarray(Image.open(io.BytesIO(ask(server, f"/image/{session.pile.ids[1]}")[1])))
    assert shown.shape == (133, 400, 3) and shown[:, :4].mean() < 9 and shown[:, -4:].mean() > 246


@needs_browser
def test_from_a_folder_to_a_fitted_model_without_leaving_the_page(
    page, pool, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    command = [sys.executable, str(ROOT / "ipumae.py"), "label", "--data_path", "photos"]
    command += ["--weights", "none", "--no_browser", "--output", "labels.csv"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        try:
            page.goto(next(x for x in job.stdout if x.startswith("http://127.0.0.1:")).strip())
            expect(page.locator("#add textarea")).to_be_focused()
            names = shown(page)
            page.keyboard.type("\n".join(CLASSES) + "\n\n")
            expect(page.locator("#add")).to_be_hidden()
            page.keyboard.type("".join(str(1 + CLASSES.index(truth(x))) for x in names) + "\n")
            saved(page, 20)
            expect(page.locator("#computing")).to_be_hidden(timeout=60_000)
            for total in (40, 60):
                for letter, name in zip("abcdefghijklmnopqrst", shown(page)):
                    page.keyboard.type(f"{letter}{1 + CLASSES.index(truth(name))}")
                page.keyboard.press("Enter")
                saved(page, total)
            expect(page.locator("#show-score")).to_contain_text(
                re.compile(r"(100|9\d)%"), timeout=20_000
            )
            assert set(captions(page, "#checks")) == {"No label yet"}
            page.click("#show-finish")
            with page.expect_download() as download:
                page.click("#save-table")
            assert len(rows_of(download.value.path())) == 120
            page.click("#fit")
            report = page.frame_locator("iframe").locator("body")
            expect(report).to_contain_text("How good is it?", timeout=300_000)
            page.keyboard.press("Escape")
        finally:
            job.kill()
    page.keyboard.type("1\n")
    expect(page.locator("#alert")).to_contain_text("The server is not answering")
    assert [x["label"] == truth(x["path"]) for x in rows_of("labels.csv")] == [True] * 60
    assert "random picks" in summary(tmp_path / "runs/fit")["leaderboard"][0]["basis"]


@needs_browser
def test_typed_names_are_never_hotkeys_and_stay_text(page, pool, table):
    for file in list(pool.iterdir()):
        file.rename(file.with_name(f"{file.stem}{HOSTILE}.png"))
    answer(session := opened(pool, table))
    with serving(session) as server:
        page.goto(server.address)
        shown(page)
        for keys, name in ((f"/{HOSTILE}\n", HOSTILE), ("zebra\n", "zebra"), ("gre\n", "green")):
            page.keyboard.type(keys)
            expect(page.locator("figure figcaption", has_text=name).first).to_be_visible()
        page.keyboard.type("1slate\n")
        expect(page.locator("#hint")).to_contain_text("Press Enter again")
        assert (
            captions(page)[:4] == [HOSTILE, "zebra", "green", "red"] and len(rows_of(table)) == 20
        )
        page.get_by_label("More for zebra").click()
        page.click("#class-delete")
        expect(page.locator("#checks figcaption").nth(1)).to_have_text("No label yet")
        session.editor.rename("green", "lime")  # As another tab would.
        expect(page.locator("#checks figcaption").nth(2)).to_have_text("lime")
        page.keyboard.press("Enter")
        saved(page, 37)
        page.keyboard.type("/10x\n")
        expect(page.locator("figure figcaption", has_text="10x").first).to_be_visible()
        page.keyboard.type("20x\n")
        expect(page.locator("#hint")).to_contain_text("Press Enter again")
        assert len(rows_of(table)) == 37
        page.keyboard.type("?")
        expect(page.locator("#help")).to_be_visible()
        assert HOSTILE in labels_in(table).values() and page.locator(".planted").count() == 0


@needs_browser
def test_undo_takes_back_the_last_thing_and_says_what(page, session, table):
    answer(session)
    with serving(session) as server:
        page.goto(server.address)
        names = shown(page)
        page.keyboard.type("12z")
        expect(page.locator("#hint")).to_have_text(f"Undid labelling {names[1]} as green.")
        assert captions(page)[:2] == ["red", "No label yet"]
        page.keyboard.press("Enter")
        saved(page, 35)
        page.keyboard.type("/new\n")
        expect(page.locator("#chips")).to_contain_text("new")
        page.reload()
        shown(page)
        for what in ("labelling", "adding the class new", "accepting 15 images"):
            page.keyboard.type("z")
            expect(page.locator("#hint")).to_contain_text(f"Undid {what}")
            shown(page)
        assert saved(page, 20) == names and captions(page)[0] == "red"
        page.keyboard.press("Shift+Z")
        saved(page, 35)
        assert labels_in(table)[names[0]] == "red" and "new" not in session.editor.classes


@needs_browser
def test_browsing_labels_many_at_once_by_mouse(page, session, table):
    answer(session, 2)
    with serving(session) as server:
        page.goto(server.address)
        shown(page)
        page.click("#show-browse")
        shown(page)
        page.select_option("[name=source]", "model")
        names = shown(page)
        page.locator("figure").nth(1).click()
        page.locator("figure").nth(4).click(modifiers=["Shift"])
        page.locator("#chips .chip", has_text="blue").click()
        saved(page, 44)
        assert [labels_in(table)[name] for name in names[1:5]] == ["blue"] * 4
        page.locator("figure").nth(2).click()
        page.get_by_role("button", name="Remove label").click()
        saved(page, 43)
        page.click("#like")
        expect(page.locator("#picks h2")).to_contain_text("Images like")


@needs_browser
def test_the_viewer_shows_the_files_own_pixels_and_labels_by_mouse(page, tmp_path, table):
    rng = np.random.default_rng(0)
    for n in range(3):
        save(tmp_path / f"large/{n}.png", np.kron(scene(rng, 64), np.ones((20, 40, 1))))
    with serving(opened(tmp_path / "large", table)) as server:
        page.goto(server.address)
        names, picture = shown(page), page.locator("#stage img")
        page.locator("figure").first.dblclick()
        expect(picture).to_have_js_property("naturalWidth", 2560)
        page.click("#zoom-own")
        before = picture.bounding_box()
        page.mouse.move(600, 300), page.mouse.down(), page.mouse.move(500, 250), page.mouse.up()
        after = picture.bounding_box()
        assert (after["width"], after["x"]) == pytest.approx((2560, before["x"] - 100), abs=1)
        sent = Image.open(io.BytesIO(page.request.get(picture.evaluate("x => x.src")).body()))
        assert np.array_equal(sent, Image.open(tmp_path / "large" / names[0]))
        page.locator("#viewer-chips .chip", has_text="green").click()
        expect(page.locator("#viewer p")).to_contain_text(names[1])
        page.keyboard.type("3\n")
        expect(page.locator("#viewer")).to_be_hidden()
        assert captions(page)[:2] == ["green", "blue"] and not table.exists()


@needs_browser
@pytest.mark.parametrize("size", [(1280, 720), (820, 1180), (375, 700)], ids=str)
def test_all_that_enter_accepts_is_in_view_with_100_classes(size, page, pool, table):
    answer(session := opened(pool, table, [*CLASSES, *(f"class {n}" for n in range(97))]))
    page.set_viewport_size(dict(zip(("width", "height"), size)))
    with serving(session) as server:
        page.goto(server.address)
        assert len(shown(page)) == 20
        for part in page.locator("figure, #accept").all():
            expect(part).to_be_in_viewport(ratio=0.99)
        assert min(x.bounding_box()["height"] for x in page.locator("figure img").all()) > 30
        colours = page.locator("#chips .chip").evaluate_all("x => x.map(y => y.style.cssText)")
        assert len(set(colours)) == 100


@needs_browser
def test_several_labels_are_switched_on_and_off_and_no_class_is_a_class(page, pool, table):
    with serving(opened(pool, table, multi_label=True)) as server:
        page.goto(server.address)
        shown(page)
        page.keyboard.type("1232b03\n")
        saved(page, 3)
        page.get_by_label("More for no class").click()
        page.select_option("[name=source]", "you")
        expect(page.locator("figure")).to_have_count(1)
    assert [x["label"] for x in rows_of(table)] == ['["blue", "red"]', "[]", "blue"]


@needs_browser
def test_a_warning_stays_until_its_cause_is_mended(page, session, table):
    answer(session)
    stale = table.read_text()
    answer(session)
    with serving(session) as server:
        page.goto(server.address)
        shown(page)
        table.write_text(stale + '"open')
        expect(page.locator("#alert")).to_contain_text("a quote is never closed")
        page.keyboard.type("1\n2")
        page.wait_for_timeout(1700)
        expect(page.locator("#alert")).to_be_visible()
        table.write_text(stale)
        expect(page.locator("#put-back")).to_contain_text("20 later changes")
        page.click("#take-out")
        saved(page, 20)
        expect(page.locator("#alert")).to_be_hidden()


def test_a_port_in_use_is_named(tmp_path, capsys):
    write_pool(tmp_path / "photos", 3)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = ["--data_path", tmp_path / "photos", "--output", tmp_path / "labels.csv"]
        assert ipumae("label", *flags, "--port", taken.getsockname()[1]) == 2
    assert "Pass another --port" in capsys.readouterr().err
