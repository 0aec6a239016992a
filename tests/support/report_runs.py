"""Made-up run folders, in the form that training writes."""

import dataclasses
import json

import numpy as np
import yaml
from PIL import Image

from ipumae.core.evaluation.scores import score
from ipumae.util.config.settings import Settings
from ipumae.util.report.pictures import thumbnail

CLASSES = ("shirt", "trousers", "pullover", "dress", "coat", "sandal", "sneaker", "ankle boot")


def write_log(folder, records):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))


def make_run(folder, task="finetune", classes=CLASSES, steps=200, skill=3.0, **settings):
    rng = np.random.default_rng(0)
    labels = np.arange(max(400, len(classes))) % len(classes)
    noise = rng.normal(size=(len(labels), len(classes)))
    log = [{"event": "probe", "step": 0, "acc1": 31.0, "n": 500}] if task == "pretrain" else []
    for step in range(1, steps + 1):
        done = step / steps
        where = {"step": step, "epoch": 1 + 4 * (step - 1) // steps}
        loss = 0.4 + 2 * np.exp(-2 * skill * done) + 0.04 * rng.normal()
        train = {
            "loss": loss,
            "lr": 1e-3 * min(10 * done, np.cos(done * np.pi / 2) ** 2),
            "images_per_s": rng.normal(900, 20),
            "data_wait": rng.uniform(0.02, 0.05),
            "grad_norm": rng.lognormal(0, 0.3),
        }
        log.append({"event": "train", **where, **train})
        if step % (steps // 4) == 0:
            logits = noise + skill * done**0.5 * np.eye(len(classes))[labels]
            scores = score(logits.astype(np.float32), labels, classes)
            found = scores.summary if task == "finetune" else {"n": 400, "loss": loss + 0.1}
            log.append({"event": "eval", **where, **found})
            log.append({"event": "epoch", **where, "grad_norm_p50": 1.0, "grad_norm_max": 2.6})
            if task == "pretrain":
                log.append({"event": "probe", "step": step, "acc1": 31 + 40 * done**0.5, "n": 500})
    write_log(folder, log)

    summary = {
        "task": task,
        "status": "finished",
        "steps": steps,
        "total_steps": steps,
        "global_batch_size": 64,
        "device": "cpu",
        "precision": "bf16",
        "loss": loss,
        "skipped": 0,
        "bad_files": 0,
        "parameters": 5_526_346,
        "trainable_parameters": 5_488_522,
        "flops_per_image": 7.5e9,
        "images_per_s": 901.5,
        "peak_memory_mb": 2210.4,
        "seconds": {"train": 754.2, "validation": 61.0, "data_wait": 25.1, "saving": 3.3},
        "eval": found,
    }
    plan = {"device": "cpu", "global_batch_size": 64, "batch_size": 16, "accumulation": 4}
    plan.update(replicas=1, lr=1e-3)
    plan["stages"] = [{"device": 0, "segments": ["embed", "blocks.0", "blocks.1", "head"]}]
    files = {"summary.json": summary, "plan.json": plan}
    if task == "finetune":
        summary["best"] = {"step": steps, "metric": "acc1", **found}
        picture = thumbnail(rng.integers(0, 256, (16, 16, 3), np.uint8))
        mistakes = [
            {
                **each,
                "path": f"val/{classes[each['label']]}-{each['index']}.png",
                "picture": picture,
            }
            for each in scores.mistakes
        ]
        files["scores.json"] = {**vars(scores), "classes": classes, "mistakes": mistakes}
        files["scores.json"].update(split="val", step=steps)
    else:
        settings.setdefault("norm_pix_loss", True)
        summary["probe"] = {"step_0": {"acc1": 31.0, "n": 500}, "latest": {"acc1": 71.0, "n": 500}}
        (folder / "pictures").mkdir()
        for step in range(0, steps + 1, steps // 20):
            Image.new("RGB", (800, 300), "teal").save(folder / f"pictures/step-{step:08}.png")
    for name, content in files.items():
        (folder / name).write_text(json.dumps({"format_version": 1, **content}))
    config = {**dataclasses.asdict(Settings()), "output": str(folder), **settings}
    (folder / "config.yml").write_text(yaml.safe_dump({"format_version": 1, **config}))
    return folder


def edit(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def place_on_ipus(folder, totals=(610, 540, 560, 940)):
    stages = [
        {"device": ipu, "segments": [f"{stem}.{size * ipu + index}" for index in range(size)]}
        for stem, size in (("blocks", 3), ("decoder_blocks", 2))
        for ipu in range(4)
    ]
    ipus = [
        {
            "ipu": ipu,
            "weights_mb": 60,
            "optimizer_mb": 300,
            "activations_mb": mb - 360,
            "total_mb": mb,
        }
        for ipu, mb in enumerate(totals)
    ]
    edit(folder / "plan.json", device="ipu", stages=stages, ipus=ipus)
