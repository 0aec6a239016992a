"""From a pile to a finding: `count`, and `predict` with a user's columns, labels and groups."""

# ruff: noqa: F401, F811  (fixtures are imported by name)

import shutil

import numpy as np
import pytest
from support import ipumae, pasted, summary
from support.fits import dinov2, faint, fit, save, short_trials, write_rows
from support.labelling import rows_of
from support.small_runs import refusal

from ipumae import api
from ipumae.core.fit import policy
from ipumae.core.inference.combining import per_group
from ipumae.core.inference.predictions import Predictions

CLASSES, SITES = ("deer", "=fox", "empty"), ("north", "<b>south")
KINDS = {
    "one": lambda n: CLASSES[n],
    "several": lambda n: ('["a", "b"]', "[]", '["b"]')[n],
    "number": lambda n: 1e3 + (n == 0),
}


@pytest.fixture(scope="module", autouse=True)
def heads_only():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(policy, "train", lambda *_: None)
        patch.setattr(policy, "random_features", lambda *_: None)
        yield


class Survey:
    """Bursts of three frames at two sites, of which 75 frames were labelled at random."""

    def __init__(self, folder, start):
        rng, self.folder, self.start = np.random.default_rng(0), folder, start
        self.sites = np.arange(360) // 180
        bursts = np.r_[rng.choice(3, 60, p=(0.6, 0.1, 0.3)), rng.choice(3, 60, p=(0.1, 0.3, 0.6))]
        self.truth, self.picked = bursts.repeat(3), rng.permutation(360)[:75]
        self.names = [f"photos/{site}/{n:03d}.png" for n, site in enumerate(self.sites)]
        for name, label in zip(self.names, self.truth):
            save(folder / name, faint(rng, label))
        rows = [
            (x, SITES[y], n // 3, "seen") for n, (x, y) in enumerate(zip(self.names, self.sites))
        ]
        self.pile = write_rows(folder / "pile.csv", [("path", "site", "burst", "status"), *rows])

    def labels(self, kind="one", rows=None, picked="random", name=None):
        rows = self.picked if rows is None else rows
        body = [(self.names[n], KINDS[kind](self.truth[n]), n // 3, picked) for n in rows]
        table = [x[: 4 if picked else 3] for x in [("path", "label", "group", "picked"), *body]]
        return write_rows(self.folder / f"{name or kind}.csv", table)

    def fitted(self, kind="one"):
        flags = ["--weights", self.start, "--unlabelled", self.pile]
        fit(self.labels(kind), self.folder / kind, *flags, *["--regression"] * (kind == "number"))
        return self.folder / kind

    def command(self, name, output, *flags, kind="one"):
        return (
            name,
            "--weights",
            self.fitted(kind),
            "--data_path",
            self.pile,
            "--output",
            output,
            *flags,
        )


@pytest.fixture(scope="module")
def survey(tmp_path_factory, dinov2):
    return Survey(tmp_path_factory.mktemp("survey"), dinov2)


def test_counts_by_a_column_hold_the_truth_and_text_stays_text(survey, tmp_path, capsys):
    assert (
        ipumae(*survey.command("count", tmp_path, "--labels", survey.labels(), "--by", "site")) == 0
    )
    rows, page = rows_of(tmp_path / "counts.csv"), (tmp_path / "report.html").read_text()
    assert list(rows[0]) == ["site", "class", "predicted", "estimate", "low", "high", "checked"]
    said = np.array(api.load(survey.fitted()).predict(survey.pile).labels)
    for row in rows:
        name, is_here = row["class"].lstrip("'"), survey.sites == SITES.index(row["site"])
        is_member = is_here & (survey.truth == CLASSES.index(name))
        # One draw may just miss. How often that happens is tested on the estimators.
        assert int(row["low"]) - 4 <= is_member.sum() <= int(row["high"]) + 4 < int(row["low"]) + 60
        assert int(row["checked"]) == is_member[survey.picked].sum()
        assert int(row["predicted"]) == (said[is_here] == name).sum()
    assert sum(float(x["estimate"]) for x in rows) == pytest.approx(360, abs=0.5)
    assert (
        "'=fox" in {x["class"] for x in rows}
        and "<b>south" not in page
        and "would halve it" in page
    )
    assert "--check" in pasted(capsys.readouterr().out, "label")


def test_only_held_out_outputs_correct_the_counts(survey, tmp_path):
    flags = {"labels": survey.labels(), "output": tmp_path / "out"}
    assert api.count(survey.fitted(), survey.pile, **flags).checks == 75
    alone = shutil.copy(survey.fitted() / "model.safetensors", tmp_path)
    found = api.count(alone, survey.pile, **flags)
    assert (found.checks, found.rows[0]["low"]) == (0, None) and "no held-out" in found.notes[0]
    flags["labels"] = survey.labels(
        rows=np.setdiff1d(np.arange(0, 360, 5), survey.picked), name="new"
    )
    assert api.count(alone, survey.pile, **flags).rows[0]["low"] is not None


def test_there_is_no_interval_without_evidence(survey, tmp_path, capsys):
    assert ipumae(*survey.command("count", tmp_path, "--by", "folder")) == 0
    rows = rows_of(tmp_path / "counts.csv")
    assert {(x["folder"], x["low"], x["high"]) for x in rows} == {
        (f"photos/{n}", "", "") for n in (0, 1)
    }
    assert all(float(x["estimate"]) == int(x["predicted"]) for x in rows)
    assert "--check" in pasted(capsys.readouterr().out, "label")

    def counted(**table):
        labels = survey.labels(**table, name="some")
        return api.count(survey.fitted(), survey.pile, labels=labels, by="site", output=tmp_path)

    assert counted(picked="model").checks == 0
    assumed = counted(picked=None)
    assert assumed.checks == 75 and "taken to be a random sample" in assumed.notes[0]
    by_hand = counted(rows=np.r_[np.flatnonzero(survey.truth == 1)[:50], 0:10], picked=None)
    assert by_hand.checks == 0 and "chosen by hand" in by_hand.notes[0]
    north = counted(rows=survey.picked[survey.picked < 180])
    assert [x["low"] is None for x in north.rows + north.totals] == [False] * 3 + [True] * 6
    whole = counted(rows=np.arange(360), picked="model").totals
    assert sorted(x["low"] for x in whole) == sorted(np.bincount(survey.truth))
    assert all(x["low"] == x["estimate"] == x["high"] for x in whole)


@pytest.mark.parametrize("kind", ["several", "number"])
def test_several_labels_are_counted_and_a_number_has_a_mean(kind, survey, tmp_path):
    flags = {"labels": survey.labels(kind), "by": ["site"], "output": tmp_path}
    found = api.count(survey.fitted(kind), survey.pile, **flags)
    for row in found.rows:
        truth = survey.truth[survey.sites == SITES.index(row["site"])]
        wanted = {
            "a": (truth == 0).sum(),
            "b": (truth != 1).sum(),
            "label": 1e3 + (truth == 0).mean(),
        }
        assert row["low"] <= wanted[row["class"]] <= row["high"]
        assert row["high"] - row["low"] < (0.4 if kind == "number" else 70)


def test_bad_input_is_refused_and_nothing_is_replaced(survey, tmp_path, capsys):
    assert ipumae(*(command := survey.command("count", tmp_path / "out"))) == 0
    before = (tmp_path / "out/counts.csv").read_bytes()
    other = [
        ("path", "label"),
        *((save(tmp_path / f"{x}.png", np.eye(8) * len(x)), x) for x in CLASSES[::2]),
    ]
    wolf = [("path", "label"), (survey.folder / survey.names[0], "wolf")]
    for flags, words in (
        (("--by", "sites"), "Did you mean"),
        (("--labels", write_rows(tmp_path / "other.csv", other)), "no label for any of these"),
        (("--labels", write_rows(tmp_path / "wolf.csv", wolf)), "the model lacks: 'wolf'"),
    ):
        assert words in refusal(capsys, *command, *flags)
    assert (tmp_path / "out/counts.csv").read_bytes() == before
    labels = survey.labels(name="mine")
    command = survey.command("predict", labels, "--labels", labels, "--overwrite")
    assert "would replace the table" in refusal(capsys, *command)
    assert "or a fit" in refusal(capsys, *survey.command("count", survey.fitted(), "--overwrite"))
    for slip in ({"per": ["site"]}, {"labels": {"a.png": "fox"}}, {"per": "folder"}):
        with pytest.raises(api.UserError):
            api.load(survey.fitted()).predict([np.eye(8, dtype=np.uint8)], **slip)


def test_the_models_own_answers_are_no_evidence(survey, tmp_path, capsys):
    said = tmp_path / "said.csv"
    assert ipumae(*survey.command("predict", said, "--labels", survey.labels())) == 0
    for name, output in (("count", tmp_path / "counts"), ("predict", tmp_path / "again.csv")):
        assert "a model's answers" in refusal(
            capsys, *survey.command(name, output, "--labels", said)
        )
    data = api.open_data(str(said), labelled=True, image_root=".").train
    assert np.flatnonzero(~data.chosen).tolist() == sorted(survey.picked)


def test_by_may_be_repeated(survey, tmp_path):
    assert ipumae(*survey.command("count", tmp_path, "--by", "site", "--by", "status")) == 0
    assert list(rows_of(tmp_path / "counts.csv")[0])[:3] == ["site", "status", "class"]


def test_predict_keeps_the_users_columns_and_labels(survey, tmp_path):
    wrong = write_rows(
        tmp_path / "l.csv",
        [("path", "label"), (shutil.copy(survey.folder / survey.names[4], tmp_path), "=fox")],
    )
    assert ipumae(*survey.command("predict", tmp_path / "p.csv", "--labels", wrong)) == 0
    rows = rows_of(tmp_path / "p.csv")
    assert list(rows[0]) == [
        "path",
        "label",
        "probability",
        "status",
        "source",
        "site",
        "burst",
        "given_status",
    ]
    assert list(rows[4].values())[1:] == ["'=fox", "1.000000", "ok", "given", "north", "1", "seen"]
    said = api.load(survey.fitted()).predict(survey.pile, labels=wrong)
    assert said.source == [x["source"] for x in rows] and said.source.count("given") == 1
    assert said.labels == [x["label"].lstrip("'") for x in rows]


@pytest.mark.parametrize("kind", ["one", "several", "number"])
def test_one_answer_for_each_group(kind, survey, tmp_path):
    flags = ["--per", "burst", *["--sort_into", tmp_path / "sorted"] * (kind == "one")]
    assert ipumae(*survey.command("predict", tmp_path / "p.csv", *flags, kind=kind)) == 0
    rows, model = rows_of(tmp_path / "p.csv"), api.load(survey.fitted(kind))
    assert [(x["burst"], x["images"]) for x in rows] == [(str(n), "3") for n in range(120)]
    groups, images = model.predict(survey.pile, per="burst"), model.predict(survey.pile)
    name = "values" if kind == "number" else "probabilities"
    plain = [n for n in range(120) if "unfamiliar" not in images.status[3 * n : 3 * n + 3]]
    means = getattr(images, name).reshape(120, 3, -1).mean(1)
    assert getattr(groups, name).reshape(120, -1)[plain] == pytest.approx(means[plain], abs=1e-5)
    assert groups.status == [x["status"] for x in rows]
    if kind == "one":
        assert len(list(tmp_path.glob("sorted/*/*"))) == 360
        claim = summary(survey.fitted())["groups"]
        tested = 100 * np.mean(np.array(groups.labels) == np.array(CLASSES)[survey.truth[::3]])
        # The claim rests on the one or two labelled frames of a burst, and the test on all three.
        assert claim["accuracy_interval"][0] <= claim["accuracy"] <= tested


@pytest.mark.parametrize(
    ("chances", "statuses", "wanted"),
    [
        ((0.99, 0.98, 0.6), ("ok", "ok", "unsure"), "ok"),
        ((0.8, 0.8, 0.8), ("unsure",) * 3, "unsure"),
        ((0.99, 0.99, 0.01), ("ok",) * 3, "unsure"),
        ((0.99, 0.5, 0.5), ("ok", "unfamiliar", "unfamiliar"), "unfamiliar"),
    ],
)
def test_a_groups_status_is_honest(chances, statuses, wanted):
    outputs = np.c_[chances, 1 - np.array(chances)]
    said = Predictions(list("xyz"), np.arange(3), [], ("a", "b"), outputs, status=list(statuses))
    assert per_group(said, ["burst"], np.zeros(3, int)).status == [wanted]
