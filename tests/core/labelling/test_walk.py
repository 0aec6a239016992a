"""A seeded random walk through the page, against a plain model of what its user meant."""

# ruff: noqa: F401, F811  (fixtures are imported by name)

import contextlib
import json
import random
import time
from unittest import mock

import pytest
from playwright.sync_api import expect
from support.browser import needs_browser
from support.fits import write_rows
from support.labelling import CLASSES, answer, opened, quick_saves, rows_of, table, write_pool
from support.labelling_page import browser, captions, page, serving, shown


class Tab:
    """Its steps are the table's changes, as (before, after) by name. A draft's step has none."""

    def __init__(self, page):
        self.page, self.past, self.future = page, [], []

    def did(self, changes):
        self.past, self.future = [*self.past, changes][-100:], []


class Walk:
    def __init__(self, first, pool, table, seed):
        self.rng, self.pool, self.table, self.port = random.Random(seed), pool, table, 0
        self.tabs, self.running = (
            [Tab(first), Tab(first.context.new_page())],
            contextlib.ExitStack(),
        )
        self.tab, self.sheet, self.edits = self.tabs[0], None, set()
        answer(opened(pool, table))
        self.meant = self.in_the_table()
        self.restart()

    def in_the_table(self):
        return {x["path"][7:]: (x["label"], x["picked"]) for x in rows_of(self.table)}

    def change(self, changes):
        made = {x: pair for x, pair in changes.items() if self.meant.get(x) == pair[0] != pair[1]}
        self.meant.update({name: after for name, (_, after) in made.items()})
        self.meant = {name: entry for name, entry in self.meant.items() if entry}
        return made

    def label(self):
        page, place, choice = self.tab.page, self.place(), self.rng.randrange(3)
        if self.rng.random() < 0.7:
            page.keyboard.type(f"{'abcdefghijklmnopqrst'[place]}{choice + 1}")
        else:
            page.locator("figure").nth(place).click()
            page.locator("#chips .chip").nth(choice).click()
        assert captions(page)[place] == CLASSES[choice]
        self.tab.did({})

    def skip(self):
        self.tab.page.keyboard.type(f"{'abcdefghijklmnopqrst'[self.place()]}x")
        self.tab.did({})

    def place(self):
        return self.rng.randrange(len(shown(self.tab.page)))

    def accept(self):
        self.label()
        page, changes = self.tab.page, {}
        draft = json.loads(page.evaluate("sessionStorage.getItem(sessionStorage.key(0))"))
        # What the table said when the batch came is not on the page, since a check is blind.
        befores = [tile["before"] and tile["before"][0] for tile in draft["state"]["page"]["tiles"]]
        checks = len(captions(page, "#checks"))
        for place, (name, said) in enumerate(zip(shown(page), captions(page))):
            now, label = self.meant.get(name), None if said == "Skipped" else said
            if said != "No label yet" and (now and now[0]) in (befores[place], label):
                picked = (
                    "random" if place < checks else now[1] if now and now[0] == label else "model"
                )
                changes[name] = now, label and (label, picked)
        page.keyboard.press("Enter")
        self.tab.did(self.change(changes))

    def undo(self):
        self.travel("z", self.tab.past, self.tab.future)

    def redo(self):
        self.travel("Shift+Z", self.tab.future, self.tab.past)

    def travel(self, key, source, target):
        self.tab.page.keyboard.press(key)
        if source:
            target.append(self.change({name: pair[::-1] for name, pair in source.pop().items()}))

    def reload(self):
        self.tab.page.reload()

    def switch_tabs(self):
        self.tab = self.tabs[self.tab is self.tabs[0]]
        self.tab.page.bring_to_front()

    def open_sheet(self):
        self.sheet = rows_of(self.table) or None

    def save_sheet(self):
        if not self.sheet:
            return
        row, label = self.rng.choice(self.sheet), self.rng.choice(CLASSES)
        if label != row["label"] and row["path"] not in self.edits:
            self.edits.add(row["path"])
            row["label"] = label
            self.meant[row["path"][7:]] = label, row["picked"]
        write_rows(self.table, [self.sheet[0], *(x.values() for x in self.sheet)])

    def restart(self):
        """As after a kill: nothing is merged on the way out, and a sheet may be saved meanwhile."""
        with mock.patch("ipumae.core.labelling.table.LabelTable.refresh"):
            self.running.close()
        if self.rng.random() < 0.5:
            self.save_sheet()
        server = self.running.enter_context(serving(opened(self.pool, self.table), self.port))
        self.port = server.port
        for tab in self.tabs:
            tab.page.goto(server.address)

    def step(self):
        odds = {self.label: 25, self.skip: 6, self.accept: 14, self.undo: 22, self.redo: 10}
        odds.update({self.reload: 4, self.switch_tabs: 7, self.open_sheet: 4, self.save_sheet: 6})
        (action,) = self.rng.choices([*odds, self.restart], [*odds.values(), 1])
        action()
        shown(self.tab.page)
        deadline = time.monotonic() + 10
        while self.in_the_table() != self.meant and time.monotonic() < deadline:
            time.sleep(0.02)
        assert self.in_the_table() == self.meant, action.__name__


@needs_browser
@pytest.mark.parametrize(
    ("seed", "steps"),
    [(0, 100), *(pytest.param(n, 500, marks=pytest.mark.slow) for n in (1, 2, 3, 4))],
)
def test_no_label_is_lost_and_no_edit_is_reverted(seed, steps, page, table, tmp_path, monkeypatch):
    monkeypatch.setattr("ipumae.core.labelling.session._WATCHING_S", 0.05)
    monkeypatch.setattr("ipumae.core.labelling.session.Session.keep_thinking", lambda *_: None)
    monkeypatch.setattr("ipumae.core.labelling.session.BATCH", 7)
    monkeypatch.setattr("ipumae.core.labelling.learner._POOL_IMAGES", 0)
    walk = Walk(page, write_pool(tmp_path / "photos", 100 + steps), table, seed)
    with walk.running:
        shown(page)
        for _ in range(steps):
            walk.step()
    assert len(walk.meant) > 20 and walk.edits
