"""Text in the encodings that people save, and cells that no spreadsheet runs."""

import random

import pytest
from support.source_files import png_of

from ipumae.util.errors import UserError
from ipumae.util.io.text import from_spreadsheet, read_text, spreadsheet_safe

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_short_and_odd_text_is_not_misread(tmp_path, encoding):
    rng = random.Random(0)
    words = ["é", "½", "£5", "–", "Œ", "µm", "€€€", "\x1b[0m", "coding: cp1252", "charset=utf-8"]
    words += [] if encoding == "cp1252" else ["猫", "Ã©", "😀", "ก", "✓"]
    for _ in range(100):
        text = "a: " + " ".join(rng.sample(words, rng.randrange(3)))
        (tmp_path / "t").write_bytes(text.encode(encoding))
        assert read_text(tmp_path / "t", 999) == text


def test_another_code_page_is_read_with_a_warning(tmp_path, caplog):
    (tmp_path / "t").write_bytes("a.png,cat,ť".encode("cp1250"))
    assert read_text(tmp_path / "t", 99).startswith("a.png,cat,")
    assert "save it as UTF-8" in caplog.text


def test_read_text_refuses_what_it_cannot_read(tmp_path):
    (tmp_path / "long").write_text("x" * 11)
    (tmp_path / "binary").write_bytes(png_of("a"))
    (tmp_path / "unmarked").write_bytes("path\né".encode("utf-16-le"))
    (tmp_path / "holed").write_bytes(b"path,label\na.png,cat\0\n")
    assert read_text(tmp_path / "long", 11) == "x" * 11
    for name, limit, message in [
        ("long", 10, "limit of 10 bytes"),
        ("binary", 9999, "not a text file"),
        ("unmarked", 9999, "Save it as UTF-8"),
        ("holed", 9999, "damaged"),
        ("absent", 10, "does not exist"),
        (".", 9999, "cannot read"),
    ]:
        with pytest.raises(UserError, match=message):
            read_text(tmp_path / name, limit)


def test_no_cell_becomes_a_formula():
    for text in ["=1+1", "+a", "-2+3", "@SUM(A1)", "\t=1", "\r=1", "  =1", "-1\n=2"]:
        assert spreadsheet_safe(text) == "'" + text
        assert from_spreadsheet(spreadsheet_safe(text)) == text
    for text in ["cat", "a=b", "-1", "", "'tis"]:
        assert spreadsheet_safe(text) == from_spreadsheet(text) == text
