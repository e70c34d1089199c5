"""The accuracy script's readers."""

import gzip

import pytest

from tools.accuracy.fashion import read_idx
from tools.accuracy.sst2 import read_sentences


def test_sentences_as_a_spreadsheet_saves_them(tmp_path):
    file = tmp_path / "dev.tsv"
    file.write_bytes('\ufeffsentence\tlabel\r\n"a ""fine"" café"\t1\r\n\t\r\ndull \t0.0'.encode())
    assert read_sentences(file) == [('a "fine" café', 1), ("dull", 0)]


@pytest.mark.parametrize(
    ("text", "message"),
    [(b"", "no sentences"), (b"fine\t1\ndull,0", "line 2"), (b"caf\xe9\t1", "UTF-8")],
)
def test_bad_sentences(tmp_path, text, message):
    (file := tmp_path / "dev.tsv").write_bytes(text)
    with pytest.raises(ValueError, match=message):
        read_sentences(file)


def test_idx_files_compressed_or_not(tmp_path):
    data = bytes([0, 0, 8, 2, 0, 0, 0, 1, 0, 0, 0, 2, 7, 255])
    (tmp_path / "a").write_bytes(data)
    (tmp_path / "b.gz").write_bytes(gzip.compress(data))
    assert read_idx(tmp_path, "a").tolist() == read_idx(tmp_path, "b").tolist() == [[7, 255]]
