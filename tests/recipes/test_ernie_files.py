"""Labelled files as labelling tools, shared tasks and the Hugging Face hub write them."""

import json

import datasets
import numpy as np
import pandas
import pytest

from shoal import ShoalError
from shoal.data.text import SHORT_TEXT
from shoal.recipes.ernie.config import ErnieConfig
from shoal.recipes.ernie.examples import examples_in
from shoal.recipes.ernie.windows import to_classify, to_tag, tokenized
from shoal.recipes.ernie.wordpiece import train_wordpieces
from tests.chats import lines

TEXT, WORDS, TAGS = "Ada left Oslo", ["Ada", "left", "Oslo"], ["B-PER", "O", "B-LOC"]
ENTITIES = [(0, 3, "PER"), (9, 13, "LOC")]
SPANS = [{"start": a, "end": b, "text": TEXT[a:b], "labels": [kind]} for a, b, kind in ENTITIES]
NAMES = ["O", "B-PER", "I-PER", "B-LOC"]


def read(path, task="tag", **options):
    examples = examples_in([path], ErnieConfig(task=task, **options))
    return [(each.texts[0], [span[:3] for span in each.answers()]) for each in examples]


def task_of(*results):
    annotations = [{"result": [{"value": value} for value in some]} for some in results]
    return {"id": 1, "data": {"text": TEXT}, "annotations": annotations}


@pytest.mark.parametrize(
    "line",
    [
        "{n}\t{word}\t{tag}",
        "{n} {word} NNP I-NP {tag}",
        "{n} {word} I-NP {tag}",
        "{n}\t{word}\t{tag}\tO",
        "{n}\t{word}\t{tag}\t-\t-",
        "{n}\t{word}\t_\tX\t_\t_\t0\tdep\t_\tSpaceAfter=No|NE={tag}",
    ],
)
def test_numbered_words_are_read_from_the_second_column(line, tmp_path):
    words = (line.format(n=n + 1, word=WORDS[n], tag=TAGS[n]) for n in range(3))
    (path := tmp_path / "a.tsv").write_text(2 * ("#\tfrom a paper\n" + "\n".join(words) + "\n\n"))
    assert read(path) == [(TEXT, ENTITIES)] * 2


def test_a_word_that_lacks_its_number_is_named(tmp_path):
    (path := tmp_path / "a.conll").write_text("1 a O\n2 b O\nc O\n4 d O\n5 e O\n")
    with pytest.raises(ShoalError, match="line 3 is not a word after its number"):
        read(path)


def test_words_that_are_numbers_stay_words(tmp_path):
    (path := tmp_path / "a.conll").write_text("1 CD O\nAda NNP B-PER\n\n1 CD O\n2 CD O\n")
    assert read(path) == [("1 Ada", [(2, 5, "PER")]), ("1 2", [])]


@pytest.mark.parametrize("suffix", ["json", "csv"])
def test_label_studios_short_exports_are_read(suffix, tmp_path):
    rows = [{"text": TEXT, "annotation_id": 1, "label": SPANS}, {"text": "No", "annotation_id": 2}]
    if (path := tmp_path / f"a.{suffix}").suffix == ".json":
        path.write_text(json.dumps(rows))
    else:
        pandas.DataFrame([rows[0] | {"label": json.dumps(SPANS)}, rows[1]]).to_csv(path)
    assert read(path) == [(TEXT, ENTITIES), ("No", [])]


def test_label_studios_full_export_is_read_unless_its_annotations_disagree(tmp_path):
    assert read(lines(tmp_path / "a.jsonl", task_of(SPANS, SPANS[::-1]))) == [(TEXT, ENTITIES)]
    with pytest.raises(ShoalError, match="line 1 has annotations that disagree"):
        read(lines(tmp_path / "a.jsonl", task_of(SPANS, SPANS[:1])))


@pytest.mark.parametrize(
    "record",
    [
        {"text": TEXT, "label": ["good"], "Comments": []},
        {"text": TEXT, "label": {"choices": ["good"]}},
        task_of([{"choices": ["good"]}]),
    ],
)
def test_a_class_is_taken_out_of_its_list(record, tmp_path):
    assert read(lines(tmp_path / "a.jsonl", record), "classify") == [(TEXT, [(0, 0, "good")])]


def test_numbered_tags_get_their_names_from_the_data_set_or_the_option(tmp_path):
    tags = datasets.List(datasets.ClassLabel(names=NAMES))
    features = datasets.Features(tokens=datasets.List(datasets.Value("string")), ner_tags=tags)
    data = datasets.Dataset.from_dict({"tokens": [WORDS], "ner_tags": [TAGS]}, features)
    data.to_parquet(tmp_path / "a.parquet")
    data.to_json(path := tmp_path / "a.jsonl")
    with pytest.raises(ShoalError, match=r"line 1 has the tag 1, .* --tag-names"):
        read(path)
    assert read(tmp_path / "a.parquet") == read(path, tag_names=tuple(NAMES)) == [(TEXT, ENTITIES)]
    data.info.write_to_directory(tmp_path)
    assert read(path) == [(TEXT, ENTITIES)]


def test_a_long_text_in_parts_gives_the_windows_of_the_whole(tmp_path):
    text, tokenizer = f"{TEXT}, " * (SHORT_TEXT // 12), train_wordpieces(["Ada left"], 30)
    path = lines(tmp_path / "a.jsonl", {"text": text})
    examples = list(examples_in([path], ErnieConfig(task="tag")))
    whole = tokenizer.backend.encode(text, add_special_tokens=False)
    ((_, (parts,)),), ((_, start),) = (next(tokenized(examples, tokenizer, n)) for n in (None, 64))
    ours, expected = (to_tag(each, None, [(0, 3, 0)], tokenizer, 64) for each in (parts, whole))
    np.testing.assert_array_equal(*([window.rows for window in some] for some in (ours, expected)))
    assert len(start[0].ids) < len(whole.ids)
    np.testing.assert_array_equal(
        *(to_classify(x, 0, tokenizer, 64).rows for x in (start, [whole]))
    )
