import io
import struct

import numpy as np
import pytest

import shoal
from shoal.data.text.megatron import StoreWriter, write_index
from shoal.data.text.stores import find_stores
from shoal.data.text.windows import Windows
from tests.runs import command


def tokens_of(path):
    (store,) = find_stores(path)
    return store.tokens


def megatron_prefix(shared_data):
    (index,) = (shared_data / "megatron").glob("*.idx")
    return index.with_suffix("")


def test_store_written_by_megatron_is_read_and_rewritten_byte_for_byte(shared_data, tmp_path):
    prefix = megatron_prefix(shared_data)
    tokens = tokens_of(prefix)
    ends = np.flatnonzero(tokens == 4999) + 1
    assert isinstance(tokens, np.memmap)
    assert (len(tokens), len(ends)) == (1_361_845, 1000)
    assert np.diff([0, *ends[:3]]).tolist() == [1411, 918, 1046]
    with StoreWriter(tmp_path / "copy", 5000) as writer:
        for document in np.split(tokens, ends[:-1]):
            writer.add(document.tolist())
            writer.end_document()
    for suffix in (".bin", ".idx"):
        assert (tmp_path / f"copy{suffix}").read_bytes() == prefix.with_suffix(suffix).read_bytes()


@pytest.mark.parametrize("form", ["pair", "npz", "compressed npz"])
def test_paddlenlp_store_is_memory_mapped(tmp_path, form):
    ids, lens = np.arange(70_000, 70_010, dtype=np.int32), np.array([3, 7], np.int32)
    if form == "pair":
        np.save(tmp_path / "a_ids.npy", ids)
        np.savez(tmp_path / "a_idx.npz", lens=lens, docs=np.array([0, 2]))
    else:
        (np.savez if form == "npz" else np.savez_compressed)(tmp_path / "a", ids=ids, lens=lens)
    for name in (tmp_path / "a", tmp_path):
        assert isinstance(tokens_of(name), np.memmap)
        assert tokens_of(name).tolist() == ids.tolist()


def test_pickled_array_is_refused_unread(tmp_path):
    np.savez(tmp_path / "a", ids=np.array([{}, {}]), lens=np.array([2]))
    with pytest.raises(shoal.ShoalError, match="not a PaddleNLP token store"):
        tokens_of(tmp_path / "a.npz")


def test_store_past_2_to_the_32_tokens(tmp_path):
    lengths = [5, 2**32 + 7, 4]
    with (tmp_path / "big.idx").open("wb") as index:
        write_index(index, io.BytesIO(struct.pack("<3q", *lengths)), 8)
    with (tmp_path / "big.bin").open("wb") as data:  # Sparse, so it takes no room.
        data.seek(2 * (sum(lengths) - 8))
        data.write(np.arange(1, 9, dtype="<u2").tobytes())
    windows = Windows([tokens_of(tmp_path / "big")], seq_len=8)
    inputs, targets = windows.batch(np.array([len(windows) - 1]))
    assert windows.tokens == 2**32 + 16
    assert (inputs.tolist(), targets.tolist()) == ([[*range(1, 9)]], [[*range(2, 9), -100]])


@pytest.mark.parametrize(
    ("suffix", "damage", "phrase"),
    [
        (".idx", lambda data: data[:-9], "is cut short"),
        (".idx", lambda data: b"x" + data[1:], "is not a memory-mapped Megatron index"),
        (".bin", lambda data: data[:-2], "describes 6 bytes, but"),
    ],
)
def test_damaged_store_is_named(tmp_path, suffix, damage, phrase):
    with StoreWriter(tmp_path / "a", 10) as writer:
        writer.add([1, 2, 3])
        writer.end_document()
    (path := tmp_path / f"a{suffix}").write_bytes(damage(path.read_bytes()))
    with pytest.raises(shoal.ShoalError, match=phrase):
        tokens_of(tmp_path / "a")


def test_prepare_writes_a_store_that_its_tokenizer_decodes(text, tmp_path):
    from tokenizers import Tokenizer

    command("prepare", text, "--vocab-size 300 --out", tmp_path / "new" / "a")
    tokenizer = Tokenizer.from_file(str(tmp_path / "new" / "a.tokenizer" / "tokenizer.json"))
    ids = np.fromfile(tmp_path / "new" / "a.bin", "<u2").tolist()
    assert tokenizer.decode(ids, skip_special_tokens=False) == text.read_text() + "<|endoftext|>"


def test_windows_run_across_stores_and_predict_every_token_once():
    windows = Windows([np.arange(5), np.arange(5, 7), np.arange(7, 11)], seq_len=4)
    _, targets = windows.batch(np.arange(len(windows)))
    assert targets.flatten().tolist() == [*range(1, 11), -100, -100]
