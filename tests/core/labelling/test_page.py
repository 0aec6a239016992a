"""The server of `label`, and its page in a real browser."""

import http.client
import io
import json
import re
import shlex
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import numpy as np
import pytest
import tifffile
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from support import ROOT, ipumae, summary
from support.browser import BROWSER, OFFLINE, needs_browser
from support.labelling import CLASSES, answer, opened, rows_of, truth, write_pool

from ipumae.core.labelling.server import Server

HOSTILE = "<img class=planted src=x>"


@pytest.fixture
def server(tmp_path):
    session, reader = opened(write_pool(tmp_path / "photos"), tmp_path / "labels.csv")
    server = Server(session, reader, "ipumae fit", 0)
    with server.running():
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
    for path in ("/", "/batch", "/image/0", "/page/label.js"):
        assert ask(server, path)[0] == ask(server, path, Host="localhost:9")[0] == 200
        assert {ask(server, path, token=x)[0] for x in (None, "guess", "%C3%BC")} == {403}
        assert ask(server, path, Host=f"other.example:{server.port}")[0] == 403
    for origin in ("http://other.example", "http://127.0.0.1:9", "null"):
        assert ask(server, "/add", '{"name": "x"}', Origin=origin)[0] == 403
    assert server.session.classes == list(CLASSES)
    for path in ("/image/120", "/image/-1", "/image/../labels.csv", "/page/../server.py"):
        assert ask(server, path)[0] == 404
    ticket = "/?" + urlsplit(server.ticket_address).query
    assert [ask(server, ticket, token=None)[0] for _ in range(2)] == [302, 403]


def test_bad_requests_are_refused_and_change_nothing(server, tmp_path):
    assert ask(server, "/accept", "", Content_Length=str(1 << 33))[0] == 413
    tiles = [{"id": 999, "label": ["red"]}, {"id": 0, "label": ["no"]}, {"id": 0, "label": 3}, None]
    tiles += [{"id": 0, "label": ["red", "blue"]}, {"id": -1, "label": ["red"]}]
    for body in ("{", "[]", "null", *(json.dumps({"tiles": [x]}) for x in tiles)):
        assert ask(server, "/accept", body)[0] in (400, 409)
    for name in ("", " ", "a\0", "\ud800", "x" * 101):
        assert ask(server, "/add", json.dumps({"name": name}))[0] == 409
    assert not (tmp_path / "labels.csv").exists()


def test_deep_images_with_many_bands_are_shown_whole(tmp_path):
    (pool := tmp_path / "scans").mkdir()
    for n in range(3):
        ramp = np.tile(np.arange(900, dtype=np.uint16)[:, None] + 100 * n, (300, 1, 5))
        tifffile.imwrite(pool / f"{n}.tif", ramp, photometric="minisblack", planarconfig="contig")
    server = Server(*opened(pool, tmp_path / "labels.csv"), "", 0)
    with server.running():
        shown = np.asarray(Image.open(io.BytesIO(ask(server, "/image/1")[1])))
    assert shown.shape == (133, 400, 3) and shown[:, :4].mean() < 9 and shown[:, -4:].mean() > 246


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER, args=OFFLINE.split())


@pytest.fixture
def page(browser):
    page, errors, hosts = browser.new_page(), [], set()
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
    yield page
    page.close()
    assert not errors and hosts == {"127.0.0.1"}


def shown(page):
    expect(page.locator("#grid:not(.busy) figure").first).to_be_visible(timeout=60_000)
    return [x.get_attribute("title") for x in page.locator("figure").all()]


def saved(page, count):
    expect(page.locator("#saved")).to_have_text(f"{count} labels saved")
    return shown(page)


@needs_browser
def test_from_the_command_to_a_fit_by_keyboard(page, tmp_path, monkeypatch):
    write_pool(tmp_path / "photos")
    monkeypatch.chdir(tmp_path)
    command = [sys.executable, str(ROOT / "ipumae.py"), "label", "--data_path", "photos"]
    command += ["--weights", "none", "--no_browser", "--output", "labels.csv"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        try:
            page.goto(next(x for x in job.stdout if x.startswith("http://127.0.0.1:")).strip())
            names = shown(page)
            for name in CLASSES:
                page.keyboard.type(f"{name}\n")
                expect(page.locator("#chips")).to_contain_text(name)
            page.keyboard.press("Escape")
            page.keyboard.type("".join(str(1 + CLASSES.index(truth(x))) for x in names) + "\n")
            saved(page, 20)
            expect(page.locator("#computing")).to_be_hidden(timeout=60_000)
            page.reload()
            for total in (40, 60):
                for letter, name in zip("abcdefghijklmnopqrst", shown(page)):
                    page.keyboard.type(f"{letter}{1 + CLASSES.index(truth(name))}")
                page.keyboard.press("Enter")
                saved(page, total)
            expect(page.locator("#score b")).to_have_text(re.compile(r"(100|9\d)%"), timeout=20_000)
            fit = shlex.split(page.inner_text("#command"))[1:]
        finally:
            job.kill()
    page.keyboard.type("1\n")
    expect(page.locator("#alert")).to_contain_text("The server is gone")
    assert [x["label"] == truth(x["path"]) for x in rows_of("labels.csv")] == [True] * 60
    assert "--weights none" in shlex.join(fit)
    assert ipumae(*fit, "--epochs", 1) == 0
    assert "random picks" in summary(tmp_path / "runs/fit")["leaderboard"][0]["basis"]


@needs_browser
def test_the_mouse_in_a_narrow_window_and_names_stay_text(page, tmp_path):
    pool, table = write_pool(tmp_path / "photos"), tmp_path / "labels.csv"
    for file in list(pool.iterdir()):
        file.rename(file.with_name(f"{file.stem}{HOSTILE}.png"))
    session, reader = opened(pool, table)
    answer(session)
    server = Server(session, reader, f"ipumae fit {HOSTILE}", 0)
    page.set_viewport_size({"width": 375, "height": 700})
    with server.running():
        page.goto(server.address)
        names = shown(page)
        page.fill("#name", HOSTILE)
        page.press("#name", "Enter")
        page.locator("figure").nth(1).click()
        page.locator("#chips button", has_text=HOSTILE).click()
        page.click("#skip")
        page.reload()
        assert shown(page) == names
        page.click("#enlarge")
        expect(page.locator("#large p")).to_contain_text(names[0])
        page.click("#large")
        page.click("#accept")
        saved(page, 39)
        labels = {x["path"][7:]: x["label"] for x in rows_of(table)}
        assert labels[names[1]] == HOSTILE and names[2] not in labels

        page.click("#show-doubted")
        expect(page.get_by_title(names[1])).to_contain_text(f"Looks like {truth(names[1])}")
        page.once("dialog", lambda dialog: dialog.accept("odd"))
        page.locator("#classes div", has_text=HOSTILE).get_by_text("Rename").click()
        page.locator("#classes button", has_text="odd").click()
        expect(page.locator("figure")).to_have_count(1)
        assert shown(page) == [names[1]] and "odd" in table.read_text()
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        for _ in range(2):
            page.click("#undo")
            shown(page)
        assert saved(page, 20) == names and page.locator(".planted").count() == 0


@needs_browser
def test_several_labels_are_switched_on_and_off(page, tmp_path):
    table = tmp_path / "labels.csv"
    server = Server(*opened(write_pool(tmp_path / "photos"), table, multi_label=True), "", 0)
    with server.running():
        page.goto(server.address)
        shown(page)
        page.keyboard.type("1232b03")
        page.once("dialog", lambda dialog: dialog.dismiss())
        page.keyboard.type("y\n")
        saved(page, 3)
    assert [x["label"] for x in rows_of(table)] == ['["blue", "red"]', "[]", "blue"]


def test_a_port_in_use_is_named(tmp_path, capsys):
    write_pool(tmp_path / "photos", 3)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = ["--data_path", tmp_path / "photos", "--output", tmp_path / "labels.csv"]
        assert ipumae("label", *flags, "--port", taken.getsockname()[1]) == 2
    assert "Pass another --port" in capsys.readouterr().err
