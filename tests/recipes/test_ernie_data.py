import itertools
import json
import random
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import shoal
from shoal.recipes.ernie.config import ErnieConfig, MaskConfig
from shoal.recipes.ernie.data import MaskedSamples
from shoal.recipes.ernie.documents import Documents
from shoal.recipes.ernie.segments import SENTENCE, UNIT, WORD, Lexicon, boundaries
from shoal.recipes.ernie.wordpiece import WordPieces, train_wordpieces


def parts(text, level, spans=(), phrases=True, lexicon=None):
    cuts = np.flatnonzero(boundaries(text, spans, phrases, lexicon)[1:-1] >= level) + 1
    return [text[a:b].strip() for a, b in itertools.pairwise([0, *cuts, len(text)])]


@pytest.mark.parametrize(
    "sentences",
    [
        ["他来了。", "她问：“你好吗？”", "我很好！", "圆周率是3.14。"],
        ["Dr. Smith of the U.S. Navy paid $3.50, e.g. twice.", '"Why?"', "He left\nearly."],
        ["这是中文!", "This is English.", "又是中文"],
    ],
)
def test_sentences_are_split_without_newlines(sentences):
    text = "".join(s + " " * s.isascii() for s in sentences).strip()
    assert parts(text, SENTENCE) == sentences


def test_words_names_and_titles():
    assert parts("哈尔滨是黑龙江的省会", WORD) == ["哈尔滨", "是", "黑龙江", "的", "省会"]
    assert "哈利波特" in parts("他写了《哈利波特》", UNIT)
    assert "中国经济" in parts("我们研究中国经济", UNIT)
    assert "中国经济" not in parts("我们研究中国经济", UNIT, phrases=False)
    assert {"Harry Potter", "isn't", "well-known"} <= set(
        parts("Then Harry Potter isn't well-known", UNIT)
    )


def test_lexicon_matches_whole_words_in_any_case(tmp_path):
    (tmp_path / "words").write_bytes("Ice  Cream\tfood\r\n\r\n的省会\r\n".encode("utf-8-sig"))
    found = parts("nice cream, ICE cream和它的省会", UNIT, lexicon=Lexicon(tmp_path / "words"))
    assert [part for part in found if len(part) > 1] == ["ICE cream", "的省会"]


# Word n is the letters w, x and y in one, two or three pieces; a sentence starts with its number.
PIECES = ["w", "##x", "##y", ".", *map(str, range(400))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ernie")
    special = ["[PAD]", "[unused1]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    (folder / "vocab.txt").write_text("\n".join([*special, *PIECES]))
    return folder


def samples_of(folder, records, **options):
    path = folder / f"{abs(hash(json.dumps(records)))}.jsonl"
    if not path.exists():
        path.write_text("\n".join(map(json.dumps, records)))
    return MaskedSamples(Documents([path], "text"), WordPieces.load(folder), ErnieConfig(**options))


def prose(words=("w", "wx", "wxy"), documents=40):
    choose = random.Random(0)

    def sentence(number):
        return " ".join([str(number), *choose.choices(words, k=choose.randint(2, 9)), "."])

    return [{"text": " ".join(map(sentence, range(200)))} for _ in range(documents)]


def everything(samples, epoch=0):
    indices = np.arange(len(samples))
    (shown, types, lengths, labels), targets = samples.batch(indices, np.full(len(indices), epoch))
    return torch.where(labels < 0, shown, labels), shown, types, lengths, labels >= 0, targets


@given(
    st.integers(0, 2**40), st.integers(0, 50), st.sampled_from([16, 64, 128]), st.floats(0.1, 0.3)
)
def test_rate_holds_and_no_word_is_partly_chosen(folder, seed, epoch, seq_len, rate):
    samples = samples_of(
        folder, prose(documents=8), seed=seed, seq_len=seq_len, mask=MaskConfig(rate)
    )
    original, shown, _, _, chosen, _ = everything(samples, epoch)
    continues = (original[:, 1:] == 7) | (original[:, 1:] == 8)
    assert torch.equal(chosen[:, 1:][continues], chosen[:, :-1][continues])
    assert original[chosen].min() > 5
    assert shown[chosen].min() >= 5
    assert (original > 5).sum() == len(samples.store.tokens)
    assert chosen.sum() / (original > 5).sum() == pytest.approx(rate, abs=0.012)


def test_chosen_tokens_are_masked_replaced_and_kept_8_to_1_to_1(folder):
    original, shown, _, _, chosen, _ = everything(samples_of(folder, prose()))
    shares = [(shown == 5)[chosen].float().mean(), (shown == original)[chosen].float().mean()]
    assert shares == pytest.approx([0.8, 0.1], abs=0.012)


def test_spans_have_one_two_and_three_words_6_to_3_to_2(folder):
    chosen = everything(samples_of(folder, prose(words=["w"], documents=80), seq_len=512))[4]
    runs = Counter(
        len(list(run))
        for is_chosen, run in itertools.groupby(chosen.flatten().tolist())
        if is_chosen
    )
    shares = {length: count / runs.total() for length, count in runs.items()}
    assert shares == pytest.approx({1: 6 / 11, 2: 3 / 11, 3: 2 / 11}, abs=0.04)


def test_halves_are_whole_sentences_and_are_swapped_half_the_time(folder):
    original, _, types, lengths, _, targets = everything(samples_of(folder, prose()))
    for tokens, kinds, length, label in zip(
        original, types, lengths, targets["order"], strict=True
    ):
        if label >= 0:
            middle, last = (tokens == 4).nonzero()[:, 0]
            assert (tokens[0], last, tokens[middle - 1], tokens[last - 1]) == (3, length - 1, 9, 9)
            assert label == int(tokens[1] > tokens[middle + 1])
            assert kinds[:length].tolist() == [0] * (middle + 1) + [1] * (last - middle)
    assert targets["order"][targets["order"] >= 0].float().mean() == pytest.approx(0.5, abs=0.05)
    assert 0.07 < (lengths < 100).float().mean() < 0.16  # A tenth aim shorter, and documents end.


def test_masks_are_fresh_each_epoch_and_ignore_the_rest_of_the_batch(folder):
    samples = samples_of(folder, prose())
    first, second = everything(samples, 0)[1], everything(samples, 1)[1]
    assert (first != second).any(1).float().mean() > 0.99
    assert torch.equal(
        samples.batch(np.array([7, 3]), np.array([1, 0]))[0][0], torch.stack([second[7], first[3]])
    )


def test_given_spans_and_chinese_words_are_chosen_whole(tmp_path):
    text = "哈尔滨是黑龙江的省会。w 1 2 3 w。"
    (tmp_path / "vocab.txt").write_text(
        "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(text) - {" "})])
    )
    records = [{"text": text, "spans": [{"start": 13, "end": 18}]}] * 300
    samples = samples_of(tmp_path, records, mask=MaskConfig(0.3))
    original, _, _, _, chosen, _ = everything(samples)
    tokenizer = WordPieces.load(tmp_path)
    for unit in ("哈尔滨", "黑龙江", "省会", "1 2 3"):
        ids = tokenizer.encode(unit)
        counts = (chosen & torch.isin(original, torch.tensor(ids))).sum(1)
        assert set(counts.tolist()) == {0, len(ids)}


def test_dialogues_have_roles_and_half_get_a_turn_from_another(folder):
    speakers = ["ann", "bob", "bob", "ann"]
    records = [{"turns": [{"role": s, "text": f"{n} w wx"} for s in speakers]} for n in range(400)]
    original, _, types, _, _, targets = everything(samples_of(folder, records, seq_len=32))
    assert (targets["order"] == -100).all()
    whole = (original == 4).sum(1) == 4
    assert whole.float().mean() > 0.8
    for tokens, kinds, label in zip(
        original[whole], types[whole], targets["dialogue"][whole], strict=True
    ):
        assert kinds[1:21:5].tolist() == [0, 1, 1, 0]
        assert sorted(Counter(tokens[1:21:5].tolist()).values()) == ([1, 3] if label else [4])
    assert targets["dialogue"][whole].float().mean() == pytest.approx(0.5, abs=0.08)


@given(
    st.lists(st.lists(st.integers(1, 30), min_size=1, max_size=9), min_size=2, max_size=5),
    st.integers(8, 24),
)
def test_turns_of_any_length_fit_their_sample(folder, dialogues, seq_len):
    records = [
        {"turns": ["wxy " * (n // 3) + "w " * (n % 3) for n in turns]} for turns in dialogues
    ]
    samples = samples_of(folder, records, seq_len=seq_len)
    original, _, _, lengths, _, _ = everything(samples)
    assert samples.bounds[-1] == sum(map(sum, dialogues))
    assert lengths.max() <= seq_len
    assert torch.equal((original != 0).sum(1), lengths)


@pytest.mark.parametrize(
    ("record", "phrase"),
    [({"text": "w", "spans": [[0, 2]]}, "line 1 has the span"), ({"turns": "w"}, "not a list")],
)
def test_bad_record_is_named(folder, record, phrase):
    with pytest.raises(shoal.ShoalError, match=phrase):
        samples_of(folder, [record])


def test_trained_vocabulary_is_the_same_each_time_and_keeps_mask_as_text(text):
    first, second = (train_wordpieces([text.read_text(), "中文 [MASK]"], 110) for _ in range(2))
    assert first.backend.get_vocab() == second.backend.get_vocab()
    assert first.size == 110
    assert first.decode(first.encode("The cat repairs 中文")) == "the cat repairs 中 文"
    assert first.mask_id not in first.encode("[MASK]")
