import copy
import html
import io
import json
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import ROOT
from support.report_runs import edit, make_run, place_on_ipus, write_log

from ipumae.core.commands.report import main
from ipumae.util.errors import UserError
from ipumae.util.report import RUN_FILES, charts, comparison, formats, write_report
from ipumae.util.report.runs import read_runs

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def page(*runs):
    output = runs[0].parent / "page.html"
    write_report(runs, output)
    return output.read_text(encoding="utf-8")


def words(markup, section=None):
    """The text of a page, or of one of its sections."""
    part = f'<section id="{section}">(.*?)</section>' if section else "<main>(.*)</main>"
    return " ".join(html.unescape(re.sub("<.*?>", " ", re.search(part, markup, re.S)[1])).split())


def train(step, loss):
    return {"event": "train", "step": step, "loss": loss}


def losses(folder):
    return read_runs([folder])[0].curves["train", "loss"].tolist()


def chart(values, unit="magnitude"):
    curve = np.stack([np.arange(1, len(values) + 1), values], 1).astype(float)
    return charts.draw("Loss", unit, [charts.Series("run", 0, curve)], len(values))


def points(path):
    return np.array(re.findall(r"(-?\d+),(-?\d+)", path), int)


def test_a_classifiers_page_shows_what_its_files_hold(tmp_path):
    run = make_run(tmp_path / "shoes", mixup=0.8)
    best = json.loads((run / "summary.json").read_text())["best"]
    scores = json.loads((run / "scores.json").read_text())
    edit(run / "summary.json", test={"n": 77, "acc1": 12.34}, skipped=3, bad_files=2)
    markup = page(run)
    text = words(markup)
    assert f"Test accuracy 12.3% on 77 images Best validation accuracy {best['acc1']:.1f}%" in text
    assert f"95% interval {best['acc1_low']:.1f}–{best['acc1_high']:.1f}%" in text
    assert "not finite: 3." in text and "could not be read: 2." in text
    assert "Images 400 400 77" in words(markup, "scores")
    for title in ("Loss", "Validation accuracy", "Learning rate", "Throughput", "Gradient norm"):
        assert f'aria-label="{title} by step"' in markup

    classes = scores["classes"]
    first_row = " ".join(str(count) for true, _, count in scores["confusion"] if true == 0)
    assert f"shirt {first_row} trousers" in words(markup, "classes")
    assert "shirt 50 {precision:.1f}% {recall:.1f}%".format(**scores["per_class"][0]) in text
    worst = scores["mistakes"][0]
    said, label = classes[worst["predicted"]], classes[worst["label"]]
    assert f"Said {said} Label {label} {worst['probability']:.1%} sure" in text
    assert "embed blocks.0–1 head" in words(markup, "plan")
    changed, every = words(markup, "settings").split("Every setting")
    assert "mixup 0.8" in changed and "seed 0" not in changed and "seed 0" in every
    assert set(re.findall(r'(?:src|href)="(.{5})', markup)) == {"data:"}
    assert not re.search(r"url\(|@import|<script|https?:", markup)


@pytest.mark.parametrize("normalised", [False, True])
def test_pretraining_shows_a_spread_of_pictures_with_an_honest_caption(tmp_path, normalised):
    run = make_run(tmp_path / "run", "pretrain", norm_pix_loss=normalised)
    place_on_ipus(run)
    markup = page(run)
    text = words(markup, "reconstructions")
    assert re.findall(r"Step (\d+)", text) == ["0", "40", "80", "120", "160", "200"]
    assert ("true patch statistics" in text) == normalised
    assert "Probe accuracy 71.0% 31.0% at step 0" in words(markup)
    plan = words(markup, "plan")
    assert "IPU 1 Stage 1 blocks.3–5 Stage 5 decoder_blocks.2–3 About 540 of 900 MB Weights" in plan
    assert "estimate" in plan and plan.count("may not fit") == 1


def test_a_large_picture_is_shrunk_and_a_cut_one_left_out(tmp_path):
    (tmp_path / "run/pictures").mkdir(parents=True)
    noise = np.random.default_rng(0).integers(0, 256, (200, 2800, 3), np.uint8)
    Image.fromarray(noise).save(tmp_path / "run/pictures/step-00000001.png")
    whole = (tmp_path / "run/pictures/step-00000001.png").read_bytes()
    (tmp_path / "run/pictures/step-00000002.png").write_bytes(whole[:5000])
    markup = page(tmp_path / "run")
    assert re.findall(r'<img [^>]* width="(\d+)"', markup) == ["1400"]
    assert len(markup) < len(whole) / 4


def test_the_log_is_believed_where_it_is_ahead_of_the_summary(tmp_path):
    write_log(tmp_path / "run", [train(50, 0.25), {"event": "eval", "step": 50, "acc1": 80.0}])
    old = {"status": "running", "steps": 10, "total_steps": 100, "loss": 2.0, "eval": {"acc1": 5.0}}
    (tmp_path / "run/summary.json").write_text(json.dumps(old))
    text = words(page(tmp_path / "run"))
    assert "step 50 of 100" in text and "Training loss 0.25" in text
    assert "Validation accuracy 80.0%" in text


def test_several_runs_overlay_with_their_results_and_differences(tmp_path):
    good = make_run(tmp_path / "a/run", lr=0.001)
    poor = make_run(tmp_path / "b/run", skill=1, lr=0.0010000001)
    markup = page(good, poor, good)
    assert words(markup, "settings") == "Settings that differ a/run b/run lr 0.001 0.0010000001"
    rows = re.findall("<tr>.*?</tr>", markup, re.S)
    best = json.loads((good / "summary.json").read_text())["best"]
    assert f"<mark>{best['acc1']:.1f}%</mark>" in rows[1]
    assert f"<mark>{best['loss']:.4g}</mark>" in rows[1]
    loss = re.search("<h3>Training loss.*?</figure>", markup, re.S)[0]
    assert re.findall(r'class="line (c\d)', loss) == ["c0", "c1"]


@pytest.mark.parametrize("name", RUN_FILES)
def test_any_file_may_be_missing_or_damaged(tmp_path, name):
    run = make_run(tmp_path / "run", steps=20)
    whole = set(re.findall('<section id="(.*?)"', page(run)))
    (run / name).write_bytes(b'{"cut": [\xff')
    assert name == "metrics.jsonl" or f"{name} could not be read" in words(page(run))
    (run / name).unlink()
    markup = page(run)
    assert "could not be read" not in markup
    assert 1 <= len(whole - set(re.findall('<section id="(.*?)"', markup))) <= 2


def test_a_run_with_no_files_says_so(tmp_path):
    assert "recorded nothing yet" in words(page(tmp_path / "new"))
    assert "2 runs" in words(page(tmp_path / "new", tmp_path / "newer"))


def test_values_of_the_wrong_kind_never_stop_the_page(tmp_path):
    run = make_run(tmp_path / "run", steps=20)
    other = make_run(tmp_path / "b", "pretrain", steps=20)
    place_on_ipus(run)
    rng = random.Random(0)
    odd = [None, "text", -1, 0, 1e308, float("nan"), True, [], [[1]], {}, {"a": None}]

    def spoil(value):
        if rng.random() < 0.08:
            return copy.deepcopy(rng.choice(odd))
        if isinstance(value, dict):
            return {key: spoil(item) for key, item in value.items() if rng.random() > 0.05}
        return [spoil(item) for item in value] if isinstance(value, list) else value

    stored = {path: json.loads(path.read_text()) for path in sorted(run.glob("*.json"))}
    log = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    for _ in range(40):
        for path, content in stored.items():
            path.write_text(
                json.dumps({**{k: spoil(v) for k, v in content.items()}, "format_version": 1})
            )
        write_log(run, map(spoil, log))
        assert "Settings" in words(page(run)) and "Results" in words(page(run, other))


def test_a_newer_format_is_refused(tmp_path):
    run = make_run(tmp_path / "run", steps=20)
    edit(run / "summary.json", format_version=2)
    with pytest.raises(UserError, match=r"summary\.json has format version 2"):
        page(run)


def test_a_growing_log_is_read_once_and_a_torn_line_when_it_is_whole(tmp_path, monkeypatch):
    write_log(tmp_path, [train(1, 3.0)])
    log, parsed, loads = tmp_path / "metrics.jsonl", [], json.loads
    line = json.dumps(train(2, 2.5)) + "\n"
    log.write_text(log.read_text() + line[:-4])
    assert losses(tmp_path) == [[1, 3]]
    log.write_text(log.read_text() + line[-4:])
    monkeypatch.setattr(json, "loads", lambda text: parsed.append(text) or loads(text))
    assert losses(tmp_path) == [[1, 3], [2, 2.5]]
    assert parsed == [line]


def test_a_log_that_a_resume_cut_back_is_read_afresh(tmp_path):
    write_log(tmp_path, [train(1, 3.0), train(2, 2.0)])
    assert losses(tmp_path) == [[1, 3], [2, 2]]
    write_log(tmp_path, [train(1, 3.0), train(2, 7.0), train(3, 6.0), train(3, 5.0)])
    assert losses(tmp_path) == [[1, 3], [2, 7], [3, 5]]
    write_log(tmp_path, [train(1, 3.0)])
    assert losses(tmp_path) == [[1, 3]]


def test_thinning_keeps_a_spike_a_dip_and_a_failure():
    values = np.full(500_000, 2.0)
    values[[123_456, 250_000, 400_000]] = 5, np.nan, 1
    drawn = chart(values)
    assert (drawn.y_ticks[0], drawn.y_ticks[-1]) == ((100, "1"), (0, "5"))
    band = points(drawn.lines[0].band)
    assert len(band) < 300 and len(points(drawn.lines[0].path)) < 150
    assert band[band[:, 1].argmin()] == pytest.approx([247, 0], abs=5)
    assert band[band[:, 1].argmax()] == pytest.approx([800, 1000], abs=5)
    assert drawn.lines[0].failures == [50]


@pytest.mark.parametrize("unit", ["magnitude", "amount", "%", "share"])
@pytest.mark.parametrize(
    "values",
    [[0], [100], [7, 7], [99.99, 100], [1e-9, 3e-9], [0.6931, 0.6932], [0.01, 90], [-2, 3]],
)
def test_an_axis_holds_its_values_and_its_labels_are_true(values, unit):
    drawn = chart(values, unit)
    places, labels = zip(*drawn.y_ticks)
    marks = [float(label.rstrip("%")) for label in labels]
    assert len(set(marks)) == len(marks) >= 2
    assert unit not in ("%", "share") or max(marks) <= 100
    scale = np.log if drawn.logarithmic else np.array
    expected = np.polyval(np.polyfit(scale(marks), places, 1), scale(values))
    found = points(drawn.lines[0].path)[:, 1] / 10
    np.testing.assert_allclose(found, expected, atol=0.1)
    assert found.min() >= 0 and found.max() <= 100


def test_a_loss_that_was_never_finite_is_marked(tmp_path):
    write_log(tmp_path / "run", [train(1, None), train(2, None)])
    assert "Not finite" in words(page(tmp_path / "run"), "curves")


def test_a_thousand_classes_show_the_worst_in_a_small_page(tmp_path):
    run = make_run(tmp_path / "run", steps=20)
    names = [f"kind{index}" for index in range(1000)]
    cells = [[true, (true + ahead) % 1000, 2] for true in range(1000) for ahead in range(20)]
    per_class = [{"name": name, "support": 40, "f1": 90 - i / 100} for i, name in enumerate(names)]
    edit(run / "scores.json", classes=names, confusion=[*cells, [900, 7, 30]], per_class=per_class)
    markup = page(run)
    assert len(markup) < 150_000
    assert "Taken for Images kind900 kind7 30" in words(markup)
    assert "100 weakest of 1,000; scores.json has all" in words(markup)
    assert "F1 kind999 40" in words(markup)


def test_mistakes_among_several_labels(tmp_path):
    run = make_run(tmp_path / "run", steps=20)
    mistakes = [
        {"path": "a.png", "label": 0, "predicted": None, "probability": 0.9, "picture": None},
        {"path": "b.png", "label": None, "predicted": 1, "probability": 0.8, "picture": None},
    ]
    edit(run / "scores.json", confusion=[], mistakes=mistakes)
    text = words(page(run))
    assert "Missed shirt 90.0% sure a.png Said trousers Not among its labels" in text
    assert "Confusion matrix" not in text


def test_numbers_read_well():
    assert [formats.figure(x) for x in (0, 1.5e-4, 0.123456, 12345.6, None)] == [
        "0",
        "1.5e-4",
        "0.1235",
        "12,346",
        "–",
    ]
    assert [formats.duration(x) for x in (3.21, 59.7, 7260)] == ["3.2 s", "1 min 0 s", "2 h 1 min"]
    assert formats.short(86_567_656) == "86.57M"


def test_the_command_writes_where_it_says(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        write_log(tmp_path / name, [train(1, 1.0)])
    for argv, output, title in [
        (["a"], "a/report.html", "a"),
        (["a", "b"], "report.html", "2 runs"),
        (["b", "--output", "new/b.html"], "new/b.html", "b"),
        (["a", "--output", "new"], "new/report.html", "a"),
    ]:
        assert main(argv) == 0
        assert str(Path(output)) in capsys.readouterr().out
        assert f"<title>{title} ·" in Path(output).read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "required: RUN"),
        (["runs/a", "absent"], "absent does not exist"),
        (["runs/a/metrics.jsonl"], "is a file"),
        (["runs"], "such as runs/a"),
        (["runs/a", "--output", "runs/a/metrics.jsonl"], "must end in .html"),
        (["runs/a", "--output", "runs/a/metrics.jsonl/a.html"], "cannot write"),
    ],
)
def test_the_command_refuses_with_the_cause(tmp_path, monkeypatch, argv, message):
    monkeypatch.chdir(tmp_path)
    write_log(tmp_path / "runs/a", [train(1, 1.0)])
    with pytest.raises(UserError, match=message):
        main(argv)
    assert losses(tmp_path / "runs/a") == [[1, 1]] and not list(tmp_path.rglob("*.html"))


def test_the_command_imports_nothing_heavy(tmp_path):
    script = (
        "import sys; from ipumae.core.commands.report import main; main(sys.argv[1:]); "
        "sys.exit(len({'torch', 'matplotlib'} & set(sys.modules)))"
    )
    run = make_run(tmp_path / "run", "pretrain", steps=20)
    subprocess.run([sys.executable, "-c", script, run], cwd=ROOT, check=True)


@pytest.mark.parametrize("budgets", [(500, 100, 5000), (100,)])
def test_a_comparison_draws_each_start(tmp_path, budgets):
    starts = {"random": 2.0, r"_runs/$\bad^$": None}
    rows = [
        {"start": start, "labels": labels, "mean": 50 + index + labels / 200, "interval": interval}
        for index, (start, interval) in enumerate(starts.items())
        for labels in budgets
    ]
    comparison.draw_comparison(rows, "acc1", tmp_path / "plot.png")
    picture = Image.open(io.BytesIO((tmp_path / "plot.png").read_bytes()))
    colours = {colour for _, colour in picture.convert("RGB").getcolors(1 << 20)}
    assert picture.format == "PNG" and {(0x35, 0x63, 0xE9), (0xE8, 0x73, 0x1A)} <= colours

    figure = comparison._figure(rows, "acc1")
    axes = figure.axes[0]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == list(starts)
    assert axes.get_xscale() == "log" and list(axes.get_xticks()) == sorted(budgets)
    assert list(axes.lines[0].get_ydata()) == [50 + labels / 200 for labels in sorted(budgets)]
    assert len(axes.containers) == len(budgets)
    assert list(axes.collections[0].get_segments()[0][:, 1]) == [48.5, 52.5]
    left, right = axes.get_xlim()
    assert all(left < x < right for line in axes.lines for x in line.get_xdata())


@pytest.mark.parametrize(
    ("depth", "shown"), [(12, "vit_base_patch16 cpu"), (4, "width 768, 4 blocks, patch 16 cpu")]
)
def test_the_headline_names_a_model_only_while_it_has_that_size(tmp_path, depth, shown):
    sizes = {"embed_dim": 768, "depth": depth, "patch_size": 16}
    write_report([make_run(tmp_path, model="vit_base_patch16", **sizes)], tmp_path / "page.html")
    assert shown in words((tmp_path / "page.html").read_text(encoding="utf-8"))
