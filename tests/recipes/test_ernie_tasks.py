"""Fine-tuning ernie to classify and to tag."""

import json
import random

import numpy as np
import pandas
import pytest
import torch
from seqeval import metrics as seqeval
from sklearn.metrics import accuracy_score, confusion_matrix, f1_score

import shoal
from shoal.recipes.ernie.transformers import their_name
from shoal.recipes.registry import open_run
from shoal.report import Facts
from tests.closeness import assert_tensors_equal
from tests.runs import (
    assert_identical,
    assert_same_curve,
    command,
    metrics,
    refusal,
    weights,
    words,
)
from tests.tiers import integration

TINY = "--seq-len 24 --vocab-size 110 --model.hidden 16 --model.layers 2 --model.heads 2 --batch 8"
MOODS = {"glad": ["lovely", "很好"], "sad": ["dreadful", "太差"], "<b>torn</b>": ["middling"]}
NAMES = {
    "PER": [["Ann"], ["Bo", "Featherstone"], ["Jean-Luc"], [*"李明"]],
    "LOC": [["U.S."], ["New", "York"], [*"北京市"]],
}
OTHERS = ["met", "in", "the", "3.5", "😀", ",", "visited", "了", "去"]


def reviews(count, seed=0):
    """Some labels are wrong, so that there are mistakes to count."""
    draws, rows = random.Random(seed), []
    for _ in range(count):
        mood = draws.choice([*MOODS])
        text = [*draws.choices(OTHERS, k=draws.randrange(14)), draws.choice(MOODS[mood])]
        label = mood if draws.random() < 0.85 else draws.choice([*MOODS])
        pair = " ".join(draws.choices(OTHERS, k=draws.randrange(1, 20)))
        rows.append({"text": " ".join(text[::-1]), "pair": pair, "label": label})
    return pandas.DataFrame(rows)


def sentences(count, seed=0, longest=9):
    """Each is a list of words with their tags."""
    draws = random.Random(seed)

    def part():
        if (kind := draws.choice([*NAMES, "", ""])) and draws.random() < 0.95:
            return [(w, f"{'BI'[n > 0]}-{kind}") for n, w in enumerate(draws.choice(NAMES[kind]))]
        return [(draws.choice(NAMES[kind])[0] if kind else draws.choice(OTHERS), "O")]

    return [[w for _ in range(draws.randint(1, longest)) for w in part()] for _ in range(count)]


def conll(some, path):
    path.write_text("\n".join("".join(f"{w} {tag}\n" for w, tag in each) for each in some))
    return path


def predicted(run, data, out, *options):
    command("predict", run, "--data", data, "--out", out, *options)
    return [json.loads(line) for line in out.read_text().splitlines()]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    reviews(400).to_csv(folder / "classify-train.csv", index=False)
    reviews(61, 1).to_csv(folder / "classify-val.csv", index=False)
    conll(sentences(300), folder / "tag-train.txt")
    conll(sentences(20, 1) + sentences(5, 2, longest=60), folder / "tag-val.txt")
    return folder


def options_of(task, folder):
    train, val = sorted(folder.glob(f"{task}-*"))
    pair = "--pair-field pair" if task == "classify" else ""
    return words("train ernie", TINY, pair, f"--task {task} --data", train, "--val-data", val)


@pytest.fixture(scope="module")
def runs(folder):
    for task in ("classify", "tag"):
        longer = "--steps 120 --optim.lr 0.01 --model.dropout 0 --out"
        command(options_of(task, folder), longer, folder / task)
        command("export", folder / task, "--out", folder / f"exported-{task}")
    return folder


def test_accuracy_f1_and_confusions_are_sklearns(runs, tmp_path):
    data = runs / "classify-val.csv"
    rows = predicted(runs / "classify", data, tmp_path / "a.jsonl", "--keep label")
    truths, guesses = ([row[name] for row in rows] for name in ("given_label", "label"))
    assert truths == reviews(61, 1).label.tolist()
    found = metrics(runs / "classify", "val_loss")[-1]
    assert 0.7 < found["val_accuracy"] == pytest.approx(accuracy_score(truths, guesses))
    assert found["val_macro_f1"] == pytest.approx(f1_score(truths, guesses, average="macro"))
    figures = Facts.read(runs / "classify").figures
    labels, counts = figures["confusions"].values()
    assert counts == confusion_matrix(truths, guesses, labels=labels).tolist()
    wrong = reviews(61, 1)[np.array(truths) != guesses]
    assert len(shown := {each[0] for each in figures["mistakes"]}) == min(10, len(wrong))
    assert shown <= {*(wrong.text + " ‖ " + wrong.pair)}
    page = (runs / "classify" / "report.html").read_text()
    assert "Worst mistakes" in page
    assert "&lt;b&gt;torn" in page
    assert "<b>torn" not in page


def test_entity_f1_is_seqevals_across_windows(runs, tmp_path):
    rows = predicted(runs / "tag", runs / "tag-val.txt", tmp_path / "a.jsonl")
    truths = [[tag for _, tag in s] for s in sentences(20, 1) + sentences(5, 2, longest=60)]
    found, guesses = metrics(runs / "tag", "val_loss")[-1], [row["tags"] for row in rows]
    assert max(map(len, truths)) > 48
    for name in ("f1", "precision", "recall"):
        expected = getattr(seqeval, f"{name}_score")(truths, guesses)
        assert found[f"val_{name}"] == pytest.approx(expected)
    assert 0.85 < found["val_f1"] < 1
    assert Facts.read(runs / "tag").figures["mistakes"]


def test_entities_are_spans_of_the_original_text_row_for_row(runs, tmp_path):
    texts = ["  😀 ANN\tvisited  New York,", "", "李明去了北京市", "the Ann met in 北京市 , " * 30]
    (data := tmp_path / "texts.txt").write_text("\n".join(texts))
    rows = predicted(runs / "tag", data, tmp_path / "a.jsonl")
    spans = [
        [(t[s["start"] : s["end"]], s["label"]) for s in row["label"]]
        for t, row in zip(texts, rows, strict=True)
    ]
    assert spans == [
        [("ANN", "PER"), ("New York", "LOC")],
        [],
        [("李明", "PER"), ("北京市", "LOC")],
        [("Ann", "PER"), ("北京市", "LOC")] * 30,
    ]
    for name in ("a.csv", "a.parquet"):
        command("predict", runs / "tag", "--data", data, "--out", tmp_path / name)
    assert pandas.read_csv(tmp_path / "a.csv").label.map(json.loads).tolist() == [
        r["label"] for r in rows
    ]
    assert pandas.read_parquet(tmp_path / "a.parquet").label.map(list).tolist() == [
        r["label"] for r in rows
    ]


def test_pipeline_classifies_alike_with_pairs_that_are_cut(runs, tmp_path):
    from transformers import pipeline

    pairs = [{"text": row.text, "text_pair": row.pair} for row in reviews(61, 1).itertuples()]
    theirs = pipeline("text-classification", str(runs / "exported-classify"))(
        pairs, truncation=True
    )
    ours = predicted(runs / "classify", runs / "classify-val.csv", tmp_path / "a.jsonl")
    assert ours == [each | {"score": pytest.approx(each["score"], abs=1e-5)} for each in theirs]


def test_pipeline_finds_the_same_entities(runs, tmp_path):
    from transformers import pipeline

    texts = [" ".join(word for word, _ in each) for each in sentences(30, 3, longest=2)]
    (data := tmp_path / "texts.txt").write_text("\n".join(texts))
    theirs = pipeline("ner", str(runs / "exported-tag"), aggregation_strategy="first")(texts)
    ours = [row["label"] for row in predicted(runs / "tag", data, tmp_path / "a.jsonl")]
    assert [[(s["start"], s["end"], s["label"], s["score"]) for s in row] for row in ours] == [
        [
            (s["start"], s["end"], s["entity_group"], pytest.approx(s["score"], abs=1e-5))
            for s in row
        ]
        for row in theirs
    ]
    assert sum(map(len, ours)) > 10


@pytest.mark.parametrize(("task", "kind"), [("classify", "Sequence"), ("tag", "Token")])
def test_loss_and_gradients_equal_transformers(runs, task, kind):
    import transformers

    auto = getattr(transformers, f"AutoModelFor{kind}Classification")
    reference, report = auto.from_pretrained(runs / f"exported-{task}", output_loading_info=True)
    assert not any(report.values())
    recipe, model, _ = open_run(runs / task, "cpu", precision="fp64")
    batch = recipe.samples(recipe.config.val_data).batch(np.arange(30))
    (tokens, types, lengths, _), labels = batch[0], batch[1]["labels"]
    visible = torch.arange(tokens.shape[1]) < lengths[:, None]
    labels = labels if task == "tag" else labels[:, 0]
    (expected := reference.double()(tokens, visible, types, labels=labels).loss).backward()
    found = shoal.forward_backward(
        model.train(), batch, recipe.loss, count=recipe.counts, micro_batch=7
    )
    assert float(found["loss"]) == pytest.approx(expected.item(), abs=1e-9)
    ours = {their_name(name): p.grad for name, p in model.named_parameters()}
    assert_tensors_equal(ours, {name: p.grad for name, p in reference.named_parameters()}, 1e-8)


@pytest.mark.parametrize("task", ["classify", integration("tag")])
def test_curve_is_the_same_when_resumed_on_one_layout_after_another(on, folder, tmp_path, task):
    options = options_of(task, folder), "--steps 6 --eval-every 2 --precision fp64 --out"
    command(*options, tmp_path / "one")
    for layout, stop in (("dp=2,fsdp=2", 2), ("tp=2,pp=2", 4), ("dp=2", 6)):
        split = f"--layout {layout} --stop-at {stop} --micro-batch 3"
        on(layout, command, *options, tmp_path / "split", split)
    assert_same_curve(tmp_path / "split", tmp_path / "one")
    ours, theirs = (metrics(tmp_path / name, "val_loss") for name in ("split", "one"))
    assert ours == [pytest.approx(line, rel=1e-8) for line in theirs]


def test_run_starts_from_the_encoder_of_another_and_keeps_a_head_that_fits(runs, text, tmp_path):
    command("train ernie", TINY, "--steps 1 --data", text, "--out", first := tmp_path / "first")
    command("export", first, "--out", tmp_path / "published")
    reviews(50).replace("sad", "glad").to_csv(fewer := tmp_path / "fewer.csv")
    reviews(50).replace("sad", "low").to_csv(other := tmp_path / "other.csv")
    for number, (source, options, data, fresh) in enumerate(
        [
            (first, "--task tag", runs / "tag-train.txt", True),
            (tmp_path / "published", "--task classify", fewer, True),
            (runs / "classify", "", fewer, False),
            (runs / "classify", "", other, True),
            (runs / "classify", "--task tag", runs / "tag-train.txt", True),
            (runs / "tag", "--task None", text, None),
        ]
    ):
        still = "--steps 1 --optim.lr 0 --out", (out := tmp_path / str(number))
        command("train ernie --init-from", source, options, "--data", data, *still)
        old, new = weights(first if source.name == "published" else source), weights(out)
        changed = {n.split(".")[0] for n in new if n not in old or not torch.equal(new[n], old[n])}
        if fresh is None:
            assert changed == {"transform", "transform_norm", "head", "pooler", "order", "dialogue"}
        else:
            assert changed == ({"classifier"} if fresh else set())


def short_run(task, data, out, *options):
    command("train ernie", TINY, f"--steps 2 --task {task} --data", data, "--out", out, *options)
    return out


def test_every_form_of_a_table_gives_the_same_run(tmp_path):
    rows = reviews(40).assign(label=[0, 10, 2, 2] * 10)
    rows.loc[3, "text"], rows.loc[5, "text"] = '"lovely, it opens', 'and "closes"'
    rows.to_csv(clean := tmp_path / "a.csv", index=False)
    rows.astype({"label": float}).to_parquet(tmp_path / "b.parquet")
    rows.astype(str).to_json(tmp_path / "c.jsonl", orient="records", lines=True)
    rows.to_csv(tmp_path / "d.tsv", sep="\t", index=False)
    (tmp_path / "e.txt").write_text(
        "".join("\t".join(map(str, r)) + "\n" for r in [rows, *rows.values])
    )
    titled = rows.rename(columns=str.upper).to_csv(sep=";", index=False, lineterminator="\r\n")
    (tmp_path / "f.csv").write_bytes(f"Reviews\r\n\r\n{titled};;\r\n".encode("utf-16"))
    files, reference = sorted(tmp_path.iterdir()), short_run("classify", clean, tmp_path / "run")
    for file in files[1:]:
        assert_identical(short_run("classify", file, tmp_path / file.stem), reference)
    assert json.loads((reference / "task-labels.json").read_text())["labels"] == ["0", "2", "10"]
    answers = [predicted(reference, file, tmp_path / "a.jsonl") for file in files]
    assert [each[:40] for each in answers] == [answers[0]] * 6
    assert {row["label"] for row in answers[0]} <= {0, 2, 10}


def test_every_form_of_entities_gives_the_same_run(tmp_path):
    english = [("Bo", "B-PER"), ("Li", "I-PER"), ("left", "O"), ("Rome", "B-LOC")]
    chinese = [("李", "B-PER"), ("明", "I-PER"), ("1", "O"), ("9", "O"), ("京", "B-LOC")]
    spans = {
        "Bo Li left Rome": [[0, 5, "PER"], [11, 15, "LOC"]],
        "李明19京": [[0, 2, "PER"], [4, 5, "LOC"]],
    }
    clean = conll([english, chinese] * 8, tmp_path / "a.txt")
    bioes = clean.read_text().replace("I-", "E-").replace("B-LOC", "S-LOC").replace(" ", "\t_\t")
    (tmp_path / "b.tsv").write_text(f"-DOCSTART- O\n\n\n# id = 1\n{bioes}\n\n")
    rows = pandas.DataFrame([*spans.items()] * 8, columns=["text", "label"])
    rows.to_json(tmp_path / "c.jsonl", orient="records", lines=True)
    loose = [[(float(a), str(b), kind) for a, b, kind in each] for each in rows.label]
    rows.assign(label=loose).to_csv(tmp_path / "d.csv", index=False)
    named = [
        [dict(zip(("start", "end", "label"), s, strict=True)) for s in r[::-1]] for r in rows.label
    ]
    rows[["text"]].assign(spans=named).to_parquet(tmp_path / "e.parquet")
    listed = [[[*each] for each in zip(*s, strict=True)] for s in [english, chinese] * 8]
    pandas.DataFrame(listed, columns=["text", "tags"]).to_json(
        tmp_path / "f.json", orient="records"
    )
    files, reference = sorted(tmp_path.iterdir()), short_run("tag", clean, tmp_path / "run")
    for file in files[1:]:
        assert_identical(short_run("tag", file, tmp_path / file.stem), reference)


def test_sentence_that_opens_inside_an_entity_is_named_and_read_as_seqeval_does(
    runs, tmp_path, caplog, capsys
):
    (data := tmp_path / "a.txt").write_text("the O\n\nAnn I-PER\nmet O\n\nAnn I-PER\n")
    command("eval", runs / "tag", "--data", data)
    assert "line 3 opens a sentence with an I- tag, and so do 1 more" in caplog.text
    guesses = [row["tags"] for row in predicted(runs / "tag", data, tmp_path / "a.jsonl")]
    expected = seqeval.f1_score([["O"], ["I-PER", "O"], ["I-PER"]], guesses)
    assert json.loads(capsys.readouterr().out)["val_f1"] == pytest.approx(expected)
    assert expected


def test_whole_texts_are_held_out(tmp_path):
    data = conll(sentences(10, longest=60), tmp_path / "a.txt")
    recipe = open_run(short_run("tag", data, tmp_path / "run", "--val-share 0.3"), "cpu")[0]
    parts = shoal.training.split_samples(recipe)[:2]
    training, held = ({*p.batch(np.arange(len(p)))[1]["texts"].tolist()} for p in parts)
    assert sorted([*training, *held]) == [*range(10)]
    assert len(parts[1]) > len(held)


@pytest.mark.parametrize(
    ("task", "name", "content", "phrase"),
    [
        ("classify", "a.csv", "text,pair,label\n\nc,d,gald\n", "line 3 has the label 'gald'"),
        ("classify", "a.csv", "text,pair,label\na,b,\n", "line 2 has no label"),
        ("classify", "a.csv", "body,pair,label\na,b,sad\n", "(it has body, pair, label); name one"),
        ("classify", "a.jsonl", '{"text": "a", "pair": "", "label": [1, 2]}', "the labels [1, 2]"),
        ("classify", "a.csv", "text,pair,label\n", "has no examples"),
        ("tag", "a.txt", "a O\n\nb O\nc B-ORG\n", "line 4 has the label 'ORG', which training"),
        ("tag", "a.txt", "a O\nb I-PER\n", "line 2: I-PER follows O; begin each entity with B-PER"),
        ("tag", "a.txt", "a B-LOC\nb I-PER\n", "line 2: I-PER follows B-LOC"),
        ("tag", "a.txt", "a O\nb O\nc PER\n", "line 3 has the tag 'PER'"),
        ("classify", "a.jsonl", '// notes\n{"text": "a"}', "line 1 is not valid JSON"),
        ("tag", "a.txt", "a O\nb O\nc\n", "line 3 has no tag"),
        ("tag", "a.jsonl", '{"text": "abc", "spans": [[1, 9, "PER"]]}', "covers 'bc' of 3"),
        ("tag", "a.jsonl", '{"text": "abc", "spans": [[0, 2, "PER"], [1, 3, "PER"]]}', "overlaps"),
        ("tag", "a.jsonl", '{"text": "abc", "spans": [[0, 2]]}', "line 1 has the span [0, 2]"),
    ],
    ids=range(14),
)  # fmt: skip
def test_bad_example_is_named_with_its_line(runs, tmp_path, caplog, task, name, content, phrase):
    (data := tmp_path / name).write_text(content)
    assert phrase in refusal("eval", runs / task, "--data", data)
    if task == "tag" or "gald" in content:
        assert predicted(runs / task, data, tmp_path / "out.jsonl")
        assert phrase in caplog.text


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ("--task classify --label same", "has only the label 'x'"),
        ("--task tag --pair-field pair", "--pair-field is for --task classify"),
        ("--label same", "--label is for --task"),
    ],
)
def test_bad_option_is_named(tmp_path, options, phrase):
    reviews(9).assign(same="x").to_csv(data := tmp_path / "a.csv")
    assert phrase in refusal(
        "train ernie", TINY, options, "--data", data, "--out", tmp_path / "run"
    )
