import bz2
import gzip
import json
import lzma

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import shoal
from shoal.data import records
from shoal.data.parquet import parquet_batches
from shoal.data.text import documents as _text
from shoal.data.text.documents import TextReader
from shoal.data.text.prepare import write_store
from shoal.data.text.stores import find_stores
from shoal.data.text.tokenizer import load_tokenizer, sample, train_tokenizer

DOCUMENTS = ["Première ligne\nsecond line", "数据 and data"]
LINES = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in DOCUMENTS)


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def documents(*paths, encoding=None):
    pieces = TextReader(list(paths), encoding=encoding)
    return "".join(piece.text + "\0" * piece.ends_document for piece in pieces).split("\0")[:-1]


@pytest.mark.parametrize(
    "content",
    [
        LINES.encode(),
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        LINES.replace("}\n", "}\r\n\r\n").encode(),
        LINES.rstrip().encode(),
        gzip.compress(LINES.encode()),
        b"".join(zstd(line.encode("utf-8-sig")) for line in LINES.splitlines(keepends=True)),
        bz2.compress(LINES.encode("utf-16")),
        lzma.compress(LINES.encode()),
    ],
    ids=["clean", "mark", "utf-16", "crlf", "no last newline", "gzip", "joined zstd", "bz2", "xz"],
)
def test_json_lines_as_people_save_them(tmp_path, content):
    (path := tmp_path / "mes données.JSONL").write_bytes(content)
    assert documents(path) == DOCUMENTS


@pytest.mark.parametrize(
    ("saved", "given"),
    [
        ("gb18030", "GB18030"),
        ("utf-16-be", "utf-16-be"),
        ("utf-8-sig", "cp1252"),
        ("utf-16", "gbk"),
    ],
)
def test_encoding_is_for_files_without_a_mark(tmp_path, saved, given):
    (path := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(LINES.encode(saved)))
    assert documents(path, encoding=given) == DOCUMENTS


@pytest.mark.parametrize(
    ("given", "phrase"), [("ansi", "is unknown"), ("hex", "is unknown"), ("utf-16", "line 1")]
)
def test_encoding_that_cannot_be_used_is_named(tmp_path, given, phrase):
    (path := tmp_path / "a.txt").write_text("word")
    with pytest.raises(shoal.ShoalError, match=phrase):
        documents(path, encoding=given)


def test_file_that_several_links_lead_to_is_read_once(tmp_path):
    for name in ("a.txt", "blob"):
        (tmp_path / name).write_text(name)
    (tmp_path / "hard.txt").hardlink_to(tmp_path / "a.txt")
    for name, target in {"b.txt": "a.txt", "c.txt": "blob", "here": ".", "again": "."}.items():
        (tmp_path / name).symlink_to(target)
    assert documents(tmp_path) == ["a.txt", "blob"]
    assert documents(tmp_path / "b.txt", tmp_path / "a.txt") == ["a.txt"]
    assert documents(tmp_path / "a.txt", tmp_path / "a.txt") == ["a.txt", "a.txt"]


@pytest.mark.parametrize("nested", [False, True])
def test_parquet_batches_are_bounded_by_their_decoded_size(tmp_path, nested):
    indices = pa.array(np.zeros(4000, np.int32), mask=np.arange(4000) < 5)
    column = pa.DictionaryArray.from_arrays(indices, ["lorem ipsum " * 5000])
    column = pa.ListArray.from_arrays(range(0, 4001, 10), column) if nested else column
    parquet.write_table(pa.table({"text": column}), tmp_path / "a.parquet", store_schema=False)
    sizes = [batch.nbytes for _, batch in parquet_batches(tmp_path / "a.parquet")]
    assert max(sizes) < 65 << 20 and sum(sizes) > 3995 * 60_000


def test_parquet_rows_are_documents_and_empty_ones_are_counted(tmp_path):
    table = pa.table({"id": [1, 2, 3], "body": [DOCUMENTS[0], None, DOCUMENTS[1]]})
    parquet.write_table(table, tmp_path / "part.parquet", row_group_size=2)
    reader = TextReader([tmp_path], "body")
    assert ([piece.text for piece in reader], reader.empty_documents) == (DOCUMENTS, 1)
    with pytest.raises(shoal.ShoalError, match=r"row 1 has no field .*--text-field body"):
        documents(tmp_path)


def test_line_over_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_LONGEST_LINE", 20)
    (path := tmp_path / "a.jsonl").write_text('{"text": "a"}\n' + LINES)
    with pytest.raises(shoal.ShoalError, match="line 2 is over 20 characters"):
        documents(path)


def test_folder_is_read_in_name_order_without_hidden_or_other_files(tmp_path):
    (tmp_path / "b").mkdir()
    (tmp_path / "b" / "inner.txt.gz").write_bytes(gzip.compress(b"inner"))
    for name in ("a.txt", "c.md", ".hidden.txt", "picture.png"):
        (tmp_path / name).write_text(name)
    assert documents(tmp_path) == ["a.txt", "inner", "c.md"]


@pytest.mark.parametrize(
    ("name", "content", "phrase"),
    [
        ("a.txt", b" \n", "a.txt is empty"),
        ("a.txt", b"one\ntwo \xff\x81\x00", "line 2 has bytes that do not decode"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2 is not valid JSON"),
        ("a.jsonl", b'{"body": "a"}\n', "--text-field body"),
        ("a.jsonl", b'{"text": 3}\n', "is not a string"),
        ("a.txt.gz", gzip.compress(b"words " * 999, mtime=0)[:-12], "cut-off gzip"),
        ("a.txt.zst", zstd(b"words " * 999)[:-3], "cut-off zstd"),
        ("a.parquet", b"PAR1 and nothing more", "is not sound Parquet"),
        ("a.txt", "one\n训练数据，和模型".encode("gb18030"), "line 2 .* --encoding"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "café"}'.encode("cp1252"), "line 3 .* --encoding"),
        ("a.txt", "one two".encode("utf-16-le"), "line 1 .* --encoding"),
        ("a.txt", "one\ntwo".encode("utf-16") + b"\0\xdc", "line 2 has bytes that do not decode"),
    ],
)
def test_bad_file_is_named_with_its_line(tmp_path, name, content, phrase):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(shoal.ShoalError, match=phrase):
        documents(tmp_path / name)


def test_trained_tokenizer_round_trips_text_that_it_never_saw(text):
    tokenizer = train_tokenizer([text.read_text()], 300)
    assert tokenizer.size == 300
    assert tokenizer.decode(tokenizer.encode("naïve  数据\t🐟\n")) == "naïve  数据\t🐟\n"


def test_tokenizer_sample_is_bounded_and_spread_over_the_data():
    chosen = sample((f"{number:036}" for number in range(100_000)), budget=100_000)
    assert len(chosen) == 1000
    assert sum(int(text) < 50_000 for text in chosen) == pytest.approx(500, abs=60)


@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "google-bert/bert-base-uncased", "google-t5/t5-small"]
)
def test_pieces_give_the_tokens_that_transformers_gives_the_whole(
    name, hub, text, tmp_path, monkeypatch
):
    from transformers import AutoTokenizer

    hub(name)
    monkeypatch.setattr(_text, "_PIECE_CHARS", 50)
    write_store(TextReader([text]), load_tokenizer(name), tmp_path / "store")
    reference = AutoTokenizer.from_pretrained(name)
    end = reference.sep_token_id if reference.eos_token_id is None else reference.eos_token_id
    expected = [*reference.encode(text.read_text(), add_special_tokens=False), end]
    assert find_stores(tmp_path / "store")[0].tokens.tolist() == expected
