"""Any flags and any recipe give a plan or a UserError, in bounded time."""

import json
import random
import time

import pytest

from ipumae.core.planning.plan import make_plan
from ipumae.util.config import rules
from ipumae.util.config.fields import fields_of
from ipumae.util.config.fitting import FitSettings
from ipumae.util.config.labelling import LabelSettings, ReviewSettings
from ipumae.util.config.request import read_request
from ipumae.util.config.settings import Settings
from ipumae.util.errors import UserError, did_you_mean

ROUNDS = 250
NUMBERS = [
    "0",
    "1",
    "2",
    "3",
    "7",
    "16",
    "-1",
    "0.5",
    "1e-300",
    "0.9999999",
    "1e9",
    "1e18",
    "1e149",
    "1e308",
]
TEXTS = ["", " ", "none", "true", "a", "-", ".", "~", "~nobody/a", "a\0b", "\udcff", "\xb2", "%s"]
TEXTS += ["\u0663", "[", "{0}", "a\nb", "9" * 5000, "0" * 5000, "x" * 5000, "1h", "0s", "timm:"]
YAML = ["[]", "{}", "[[1]]", "&a [*a]", "*a", "!!int []", "!!binary a", "!!set {a}", "!x y", "~"]
YAML += ["!!float {}", "[" * 2000, "{[1]: 2}", "|\n  a", "2001-13-45", "=", '"\\ud800"', "!!map a"]


def any_values(field, rng):
    usual = NUMBERS if field.element in (int, float) else list(field.rule.choices) or TEXTS
    count = rng.choice(field.rule.count or (1, 2, 4)) if field.is_list else 1
    return rng.choices(usual if rng.random() < 0.9 else TEXTS, k=count)


def attempt(folder, seed):
    """Whether that seed's settings gave a plan."""
    rng = random.Random(seed)
    task = rng.choice(["pretrain", "finetune"])
    fields = [field for field in fields_of(Settings).values() if field.rule.only in ("", task)]
    argv, lines = [], []
    for field in rng.sample(fields, rng.randint(1, 3)):
        values = [] if field.element is bool else any_values(field, rng)
        if seed % 2:
            argv += [f"--{'no_' * (not values and rng.random() < 0.3)}{field.name}", *values]
        else:
            value = json.dumps(values if field.is_list else values[0] if values else True)
            name = rng.choice([field.name] * 20 + ["base", "task", "format_version", "<<", *YAML])
            lines.append(f"{name}: {value if rng.random() < 0.85 else rng.choice(YAML)}")
    if lines:
        (folder / "recipe.yml").write_text("\n".join(lines))
        argv = ["--config", str(folder / "recipe.yml")]
    try:
        request = rules.consistent(read_request(task, argv))
        plan = make_plan(request, rng.choice(["cpu", "cuda", "ipu"]), 1)
    except UserError:
        return False
    assert plan.batch.total >= 1 and plan.schedule.rate(1) >= 0
    return True


def test_any_settings_are_planned_or_refused_in_bounded_time(tmp_path):
    planned = 0
    for seed in range(ROUNDS):
        start = time.process_time()
        planned += attempt(tmp_path, seed)
        assert time.process_time() - start < 20, seed  # One of them may import timm.
    assert ROUNDS / 20 < planned < ROUNDS * 0.9


@pytest.mark.parametrize(
    "typed, meant",
    [
        *(("label_column", None), ("explain", None), ("test", None), ("gpu", None)),
        *(("pretrian", "pretrain"), ("fine-tune", "finetune"), ("LR", "lr"), ("fti", "fit")),
        *(("batch", "batch_size"), ("workers", "num_workers"), ("bachsize", "batch_size")),
    ],
)
def test_only_a_close_name_is_suggested(typed, meant):
    known = [
        "recount",
        "pretrain",
        "finetune",
        "fit",
        "lr",
        "opt",
        "batch_size",
        "num_workers",
        "embed",
        "export",
    ]
    assert did_you_mean(typed, known) == (f" Did you mean {meant}?" if meant else "")


@pytest.mark.parametrize("settings", [Settings, FitSettings, LabelSettings, ReviewSettings])
def test_none_stays_a_word_wherever_the_help_says_so(settings):
    fields = [x for x in fields_of(settings).values() if "The word none" in x.rule.help]
    assert fields and all(x.read("none", x.name) in ("none", ("none",)) for x in fields)
