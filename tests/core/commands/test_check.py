"""`ipumae check`."""

import json
import shlex

import numpy as np
import pytest
from PIL import Image
from support.source_files import make_table, make_tree, pixels_of, png_of

from ipumae.core.commands.check import main
from ipumae.util.config.fields import fields_of
from ipumae.util.config.flags import typed_flags
from ipumae.util.config.settings import Settings
from ipumae.util.data.opening import list_source
from ipumae.util.data.pack.writer import write_pack
from ipumae.util.errors import UserError
from ipumae.util.process.exits import exit_code_of


@pytest.fixture
def check(tmp_path, capsys):
    """Runs the command, and gives its findings and its text."""

    def run(path, *flags):
        assert main([f"--data_path={path}", "--json", str(tmp_path / "out.json"), *flags]) == 0
        return json.loads((tmp_path / "out.json").read_text()), capsys.readouterr().out

    return run


def suggested(report, command):
    """The settings that a shell and that command's own flags make of the suggestion."""
    fields = [f for f in fields_of(Settings).values() if f.rule.only in ("", command)]
    return typed_flags(fields, shlex.split(report["commands"][command])[2:], command, "")


def test_counts_bad_files_duplicates_and_groups(tmp_path, check):
    rows = [f"{n}.png,common,train,p{n}" for n in range(10)]
    rows += ["r.png,rare,train,p0", "v.bmp,rare,val,p1", "w.png,new,val,", "cut.png,rare,test,"]
    root = tmp_path / "it's $(my) data"
    table = make_table(root, "\n".join(["path,label,split,group", *rows]))
    Image.open(root / "0.png").save(root / "v.bmp")
    (root / "3.png").write_bytes(png_of("2.png"))
    (root / "cut.png").write_bytes(png_of("cut.png")[:90])
    make_tree(root, "w.png", shape=(10, 4))
    report, text = check(table)

    assert report["splits"] == {"train": 11, "val": 2, "test": 1}
    assert report["classes"]["rare"] == {"train": 1, "val": 1, "test": 1}
    assert report["sizes"] == {"6x8": 12, "10x4": 1}
    assert report["formats"] == {"PNG": 12, "BMP": 1}
    assert report["modes"] == {"RGB": 12, "grey": 1} and report["depths"] == {"uint8": 13}
    assert [bad["path"] for bad in report["unreadable"]] == [f"{root}/cut.png"]
    assert [(d["paths"], d["across_splits"], d["labels_differ"]) for d in report["duplicates"]] == [
        ([f"{root}/0.png", f"{root}/v.bmp"], True, True),
        ([f"{root}/2.png", f"{root}/3.png"], False, False),
    ]
    assert report["groups_across_splits"] == {"p1": ["train", "val"]}
    for finding in ("cut.png", "v.bmp (val)", "3.png", "p1: train, val", "no training image: 1"):
        assert finding in text
    flags = suggested(report, "finetune")
    assert (flags["data_path"], flags["loss_weight"]) == (table, "sqrt")
    assert flags["input_size"][0] % flags["patch_size"] == 0
    assert "loss_weight" not in suggested(report, "pretrain")


@pytest.mark.parametrize("bands", [None, [3, 1]])
def test_statistics_of_unlabelled_tiles_leave_out_no_data(tmp_path, check, bands):
    tiles = np.random.default_rng(0).normal(-np.arange(5) * 1e-5, 1e-5, (4, 32, 64, 5))
    tiles = tiles.astype(np.float32)
    tiles[0, :4, :4], tiles[1, :4, :4] = np.nan, -9999
    (tmp_path / "data").mkdir()
    for index, tile in enumerate([*tiles, np.zeros((32, 64, 4), np.float32)]):
        np.save(tmp_path / "data" / f"{index}.npy", tile)
    report, text = check(tmp_path / "data", *(["--bands", *map(str, bands)] if bands else []))
    valid = np.where(tiles == -9999, np.nan, tiles)[..., bands or slice(None)]
    flags = suggested(report, "pretrain")
    assert flags["mean"] == pytest.approx(np.nanmean(valid, axis=(0, 1, 2)), rel=2e-3)
    assert flags["std"] == pytest.approx(np.nanstd(valid, axis=(0, 1, 2)), rel=2e-3)
    assert (flags["nodata"], flags["in_chans"]) == (-9999, valid.shape[-1])
    assert flags["input_size"] == (32, 64) and report["images_with_nan"] == 1
    assert report["statistics"]["other_band_counts"] == [f"{tmp_path}/data/4.npy"]
    assert list(report["commands"]) == ["pretrain"] and "not in class folders" in text


def test_ordinary_photos_need_no_flag(tmp_path, check):
    root = make_tree(tmp_path / "data", "a/1.png", "b/1.png", shape=(224, 230, 3))
    report, text = check(root)
    assert suggested(report, "finetune") == {"data_path": root}
    assert "Every file is readable" in text
    values = np.stack([pixels_of(name, (224, 230, 3)) for name in ("a/1.png", "b/1.png")]) / 255
    assert report["statistics"]["mean"] == pytest.approx(values.mean(axis=(0, 1, 2)), abs=0.01)


def test_several_labels_are_recognised(tmp_path, check):
    table = make_table(tmp_path, "path,label\n1.png,a;b\n2.png,a\n3.png,odd one\n")
    report, _ = check(table, "--ignore_labels", "odd one")
    assert report["classes"] == {"a": {"train": 2}, "b": {"train": 1}}
    flags = suggested(report, "finetune")
    assert flags["multi_label"] and flags["ignore_labels"] == ("odd one",)
    assert "a;b" in check(table, "--no_multi_label")[0]["classes"]


def test_a_flipped_byte_in_a_pack_is_found(tmp_path, check):
    source = list_source(make_tree(tmp_path / "data", "a.png", "b.png"))
    write_pack(tmp_path / "pack", source, decoded=True)
    data = bytearray((tmp_path / "pack/data.bin").read_bytes())
    data[-1] ^= 1
    (tmp_path / "pack/data.bin").write_bytes(data)
    report, _ = check(tmp_path / "pack")
    assert [bad["path"] for bad in report["unreadable"]] == [f"{tmp_path}/pack/b.png"]


def test_names_cannot_drive_the_terminal(tmp_path, check):
    _, text = check(make_tree(tmp_path / "data", "\x1b[2Ja/1.png", "\udcff/1.png"))
    assert "\x1b" not in text and "\\x1b[2Ja" in text and "\\udcff" in text


def test_json_alone_prints_it_and_never_replaces_data(tmp_path, capsys):
    table = make_table(tmp_path, "path,label\n1.png,a\n")
    assert main(["--data_path", table, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["images"] == 1
    with pytest.raises(UserError, match=r"ends in \.json"):
        main(["--data_path", table, "--json", table])


def test_nothing_readable_exits_2(tmp_path, capsys):
    (tmp_path / "a.png").write_bytes(b"")
    assert exit_code_of(lambda: main(["--data_path", str(tmp_path)])) == 2
    assert "a.png: the file is empty" in capsys.readouterr().err
