"""`predict` and `embed` when they are killed, lose their files, or run on several ranks."""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import ROOT, ipumae
from support.processes import Job, commands
from support.results import command, embed, predict, weights_file

from ipumae.core.inference.resumable import FEW_BAD_FILES
from ipumae.core.models.program import Program
from ipumae.core.weights import load_weights, save_weights
from ipumae.util.io.journal import Journal, journal_of

FIXTURES = ROOT / "tests" / "fixtures"
SMALL = ("--batch_size", 4, "--retry_seconds", 0)
FORMS = [("predict", "p.csv"), ("embed", "f.npz")]


def write_image(number, seed=0):
    """Every BMP has the same size, so only its date tells of a change."""
    pixels = np.random.RandomState(100 * seed + number).randint(0, 256, (16, 16, 3), np.uint8)
    Image.fromarray(pixels).save(f"data/{number:02d}.bmp")
    os.utime(f"data/{number:02d}.bmp", (seed, seed))


@pytest.fixture(autouse=True)
def weights(tmp_path, monkeypatch):
    """In a working folder with 38 images in `data`."""
    monkeypatch.chdir(tmp_path)
    os.mkdir("data")
    for number in range(38):
        write_image(number)
    return weights_file(tmp_path).name


@pytest.fixture
def computed(monkeypatch):
    """The number of images in each batch that reaches the network."""
    counts, forward = [], Program.forward

    def counted(self, batch):
        counts.append(len(batch["images"]))
        return forward(self, batch)

    monkeypatch.setattr(Program, "forward", counted)
    return counts


def after(patch, batches, action):
    add, added = Journal.add, []

    def then(self, part):
        add(self, part)
        added.append(part)
        if len(added) == batches:
            action()

    patch(Journal, "add", then)


def stopped(batches, name, weights, output, *flags, data="data"):
    with pytest.MonkeyPatch.context() as patch:
        after(patch.setattr, batches, lambda: signal.default_int_handler(signal.SIGINT, None))
        assert command(name, weights, data, output, *SMALL, *flags) == 130


def result(name, weights, output, *flags, data="data"):
    assert command(name, weights, data, output, *SMALL, *flags) == 0
    return contents(output)


def contents(output):
    if output.endswith(".csv"):
        return Path(output).read_bytes()
    with np.load(output) as arrays:
        return {name: arrays[name].tolist() for name in arrays}


def argv(name, weights, output, *flags):
    files = ("--weights", weights, "--data_path", "data", "--output", output)
    return [str(word) for word in (name, *files, "--device", "cpu", *SMALL, *flags)]


def killed_after(folder, batches, *argvs):
    os.chdir(folder)
    after(setattr, batches, lambda: os.kill(os.getpid(), signal.SIGKILL))
    return commands(*argvs)


@pytest.mark.parametrize(("name", "output"), FORMS)
def test_a_stopped_job_resumes_and_leaves_nothing(name, output, weights, computed, capsys):
    Path("data/05.bmp").write_text("broken")
    calm = result(name, weights, output)
    stopped(6, name, weights, output)
    assert contents(output) == calm and f"kept in {output}.partial" in capsys.readouterr().out
    with open(f"{output}.partial", "r+b") as file:  # As a kill in the middle of a write leaves it.
        file.truncate(os.path.getsize(file.name) - 7)
    Path(f".{output}.123.partial").touch()
    stopped(2, name, weights, output)
    computed.clear(), capsys.readouterr()
    assert result(name, weights, output) == calm and computed == [4, 4, 2]
    assert "05.bmp" in capsys.readouterr().err
    assert sorted(os.listdir()) == sorted([weights, "data", output])


def test_a_job_that_was_stopped_after_its_last_batch_only_writes(weights, computed):
    calm = result("predict", weights, "calm.csv")
    stopped(10, "predict", weights, "p.csv")
    computed.clear()
    assert result("predict", weights, "p.csv") == calm and not computed


def test_a_damaged_batch_is_computed_again(weights, computed):
    calm = result("embed", weights, "calm.npz")
    stopped(6, "embed", weights, "f.npz")
    data = bytearray(Path("f.npz.partial").read_bytes())
    data[-5] ^= 1
    Path("f.npz.partial").write_bytes(data)
    computed.clear()
    assert result("embed", weights, "f.npz") == calm and sum(computed) == 18


@pytest.mark.parametrize(
    "flags", ["--crop_pct 0.8", "--top_k 2", "--all_classes", "--pixel_type float32", "weights"]
)
def test_other_weights_or_settings_start_over(weights, tmp_path, computed, capsys, flags):
    stopped(6, "predict", weights, "p.csv")
    if flags == "weights":
        loaded, flags = load_weights(weights), ""
        loaded.tensors["head.bias"] = loaded.tensors["head.bias"].flip(0)
        save_weights(tmp_path / weights, loaded)
    computed.clear()
    resumed = result("predict", weights, "p.csv", *flags.split())
    assert sum(computed) == 38 and "Starting over" in capsys.readouterr().err
    assert resumed == result("predict", weights, "calm.csv", *flags.split())


@pytest.mark.parametrize(
    ("change", "again"),
    [
        (lambda: write_image(13, seed=1), 26),
        (lambda: os.remove("data/13.bmp"), 25),
        (lambda: write_image(40), 15),
    ],
)
def test_results_stand_up_to_the_first_changed_file(weights, computed, change, again):
    stopped(6, "embed", weights, "f.npz")
    change(), computed.clear()
    resumed = result("embed", weights, "f.npz")
    assert sum(computed) == again and resumed == result("embed", weights, "calm.npz")


def test_a_pack_that_was_made_anew_starts_over(weights, computed):
    assert ipumae("pack", "--data_path", "data", "--output", "pack") == 0
    stopped(6, "embed", weights, "f.npz", data="pack")
    write_image(2, seed=1)
    assert ipumae("pack", "--data_path", "data", "--output", "pack", "--overwrite") == 0
    computed.clear()
    result("embed", weights, "f.npz", data="pack")
    assert sum(computed) == 38


@pytest.mark.parametrize("whole_folder", [False, True])
def test_files_that_vanish_spoil_no_earlier_result(weights, computed, capsys, whole_folder):
    calm = result("predict", weights, "p.csv")
    os.mkdir("away")
    moves = [(f"data/{n:02d}.bmp", f"away/{n}") for n in range(10, 38)]
    moves = [("data", "away/data")] if whole_folder else moves
    with pytest.MonkeyPatch.context() as patch:
        after(patch.setattr, 2, lambda: [os.rename(*move) for move in moves])
        assert command("predict", weights, "data", "p.csv", *SMALL) == 2
    assert contents("p.csv") == calm
    assert whole_folder or "10 of the 38 images could not be used" in capsys.readouterr().err
    for old, new in moves:
        os.rename(new, old)
    computed.clear()
    assert result("predict", weights, "p.csv") == calm and sum(computed) == 30


def test_the_limit_on_bad_files(weights, computed):
    for number in range(38 - FEW_BAD_FILES, 38):
        Path(f"data/{number}.bmp").write_text("broken")
    assert len(predict(weights, "data", "p.csv")) == 38 - FEW_BAD_FILES
    assert command("predict", weights, "data", "none.csv", "--max_bad_fraction", 0) == 2
    assert command("predict", weights, "data/{29..33}.bmp", "p.csv") == 2
    assert len(predict(weights, "data/{29..33}.bmp", "new.csv")) == 1

    Path("data/00.bmp").write_text("broken")
    assert command("embed", weights, "data", "f.npz") == 2 and not os.path.exists("f.npz")
    computed.clear()
    assert len(embed(weights, "data", "f.npz", "--max_bad_fraction", 0.25)[0]) == 37 - FEW_BAD_FILES
    assert not computed


def test_heat_maps_that_were_deleted_are_drawn_again(weights, capsys):
    stopped(3, "predict", weights, "p.csv", "--heatmaps", "maps")
    os.remove("maps/06-05.png")
    result("predict", weights, "p.csv", "--heatmaps", "maps")
    assert "Resuming after 4 of" in capsys.readouterr().out and len(os.listdir("maps")) == 38


def test_a_partial_file_of_version_1_resumes(computed):
    weights = FIXTURES / "weights-v2" / "dinov2.safetensors"
    shutil.copy(FIXTURES / "features-v1.npz.partial", "f.npz.partial")
    resumed = result("embed", weights, "f.npz")
    assert sum(computed) == 30
    calm = result("embed", weights, "calm.npz")
    assert resumed["paths"] == calm["paths"]
    np.testing.assert_allclose(resumed["features"], calm["features"], atol=1e-5)


@pytest.mark.parametrize(
    ("text", "message"),
    [("notes", "in the way"), ('{"format": "ipumae partial output", "version": 2}\n', "Upgrade")],
)
def test_a_partial_file_that_is_not_ours_is_left_alone(weights, capsys, text, message):
    Path("p.csv.partial").write_text(text)
    assert command("predict", weights, "data", "p.csv") == 2
    assert message in capsys.readouterr().err and Path("p.csv.partial").read_text() == text


@pytest.mark.slow
def test_one_job_writes_an_output_at_a_time(weights, tmp_path):
    with journal_of(tmp_path / "p.csv"):
        job = Job(1, killed_after, tmp_path, 0, argv("predict", weights, "p.csv"))
        assert job.codes() == [2] and "in use by another job" in job.text


@pytest.mark.slow
def test_any_number_of_ranks_resumes_and_writes_what_one_process_does(weights, tmp_path):
    Path("data/05.bmp").write_text("broken")
    maps = ("--heatmaps", "maps")
    job = Job(2, killed_after, tmp_path, 2, argv("predict", weights, "p.csv", *maps))
    assert job.codes()[0] == -signal.SIGKILL and not os.path.exists("p.csv")
    both = argv("predict", weights, "p.csv", *maps), argv("embed", weights, "f.npz")
    job = Job(3, killed_after, tmp_path, 0, *both, launcher="srun").succeed()
    assert "Resuming after 16 of 38" in job.text and job.text.count("Left out") == 2
    assert len(os.listdir("maps")) == 37 and not list(tmp_path.glob("*.partial"))
    for name, output in FORMS:
        assert contents(output) == result(name, weights, f"alone-{output}")
