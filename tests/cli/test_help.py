"""--help, and the hints for options that Shoal does not have."""

import re
from dataclasses import fields

import pytest

import shoal
from shoal.cli.arguments import given_options
from shoal.cli.entry import _COMMANDS
from shoal.jobs import Export, Generate, Predict
from shoal.recipes import find_recipe
from shoal.recipes.registry import _BUILT_IN
from shoal.usage import cure_for, foreign_table, options_of, sections_of
from shoal.usage.foreign import ELSEWHERE, FOREIGN, NAMED
from tests.runs import command, refusal, words

RECIPES = list(_BUILT_IN)
OWN_RECIPE = '''
from dataclasses import dataclass, field
import shoal

@dataclass(frozen=True)
class Noise:
    level: float = 0.5  # How loud it is.

@dataclass(frozen=True)
class Config(shoal.TrainConfig):
    width: int = 48
    """The channels, of which 10% are spare."""
    kind: "str | None" = field(default=None, metadata={"help": "Which of them."})
    batch: int = 7
    noise: Noise = Noise()

class Mine(shoal.Recipe):
    config_type = Config
    samples = build_model = loss = print
'''


@pytest.fixture
def help_for(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")

    def printed(*parts):
        with pytest.raises(SystemExit) as leaving:
            command(*parts, "--help")
        assert not leaving.value.code
        return capsys.readouterr().out

    return printed


def entries(text):
    """Return each option's entry in a help, on one line."""
    found = re.findall(r"^  (--[\w.-]+)(.*(?:\n   .*)*)", text, re.M)
    return {name: " ".join(rest.split()) for name, rest in found}


def config_of(recipe):
    return find_recipe(recipe).config_type()


@pytest.mark.parametrize("recipe", RECIPES)
def test_ten_common_options_come_first_and_every_option_has_a_heading(recipe, help_for):
    text, config = help_for("train", recipe), config_of(recipe)
    first = text.split("Common options:\n")[1].split("\n\n")[0]
    assert len(entries(first)) == 10
    assert list(entries(text))[:10] == list(entries(first))
    assert {"--data", "--out", "--batch", "--optim.lr"} <= entries(first).keys()
    flags = [option.flag for option in options_of(config)]
    assert sorted(re.findall(r"^  (--[\w.-]+)", text, re.M)) == sorted(flags)
    assert "other options" not in text
    assert all(option.text for section in sections_of(config) for option in section.options)


@pytest.mark.parametrize("name", _COMMANDS)
def test_every_commands_help_is_plain(name, help_for):
    text = help_for(name, "gpt" * (name in ("train", "plan", "verify")))
    assert text.startswith(f"usage: shoal {name}")
    assert not re.search(r"None|\bSTR\b|\bINT\b|[{}]", text)
    # Each has a text beside its name, its values and its default.
    assert [
        name for name, entry in entries(text).items() if not re.search(r"\S\.( |$)", entry)
    ] == []


def test_it_has_the_words_that_people_search_for(help_for):
    lines = help_for("train lm").lower().splitlines()
    for phrase, option in {
        "gradient accumulation": "--micro-batch",
        "activation checkpointing": "--recompute",
        "maximum length": "--seq-len",
        "learning rate": "--optim.lr",
        "number of epochs": "--epochs",
        "linear warmup": "--optim.warmup",
        "early stopping": "--patience",
        "qlora": "--quantize",
        "batch size": "--batch",
        "gradient clipping": "--optim.clip",
    }.items():
        assert any(phrase in line and line.startswith(f"  {option} ") for line in lines), phrase


@pytest.mark.parametrize(
    ("line", "defaults"),
    [
        ("gpt", {"--steps": 1000, "--optim.warmup": 50, "--optim.schedule": "wsd"}),
        ("gpt", {"--out": "runs/gpt", "--model.top-k": 2, "--model.expert-hidden": 512}),
        ("gpt --preset large", {"--steps": 50000, "--model.kv-heads": 16, "--optim.warmup": 2000}),
        ("lm", {"--epochs": 1, "--optim.lr": "5e-05"}),
        ("lm --lora.rank 8", {"--optim.lr": "0.0002"}),
        ("ernie --task classify", {"--epochs": 3, "--batch": 32, "--model.ffn-hidden": 1024}),
    ],
)
def test_the_defaults_are_those_that_apply(line, defaults, help_for):
    shown = entries(help_for("train", line))
    for name, value in defaults.items():
        assert shown[name].endswith(f"(default: {value})"), name


def test_a_users_recipe_has_its_own_options_first(help_for, tmp_path):
    (path := tmp_path / "mine.py").write_text(OWN_RECIPE)
    shown = entries(text := help_for(f"train {path}:Mine"))
    assert list(shown)[:3] == ["--width", "--kind", "--data"]
    assert shown["--width"] == "N The channels, of which 10% are spare. (default: 48)"
    assert shown["--kind"] == "TEXT Which of them."
    assert re.fullmatch(r"N The global batch size.*\(default: 7\)", shown["--batch"])
    assert shown["--noise.level"] == "X How loud it is. (default: 0.5)"
    assert "Config(" not in text
    assert "Shoal calls it --optim.lr." in refusal(f"train {path}:Mine --learning_rate 1")


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        (
            "train lm --learning-rate 1e-4",
            "has no option --learning-rate; Shoal calls it --optim.lr.",
        ),
        ("train lm --learning_rate=1e-4", "Shoal calls it --optim.lr."),
        ("train lm --learning-rat 1e-4", "Shoal calls it --optim.lr."),
        ("train lm --max_length 9", "Shoal calls it --seq-len."),
        ("train lm --gradient_accumulation_steps 4", "set --batch to the samples in a whole step"),
        ("train lm --load_in_4bit", "--quantize nf4"),
        ("train lm --dataloader_num_workers 2", "leave it out"),
        ("train lm --num-layers 2", "config.json"),
        ("train gpt --num-layers 2", "Shoal calls it --model.layers."),
        ("train gpt --expert-model-parallel-size 2", "write --layout ep=N."),
        ("train gpt --quantize nf4", "for the recipe lm"),
        ("train ernie --lora_r 8", "LoRA is for the recipes lm and gpt."),
        ("train ctr --lr 1", "did you mean --optim.lr or --table.lr?"),
        ("plan gpt --global-batch-size 8", "Shoal calls it --batch."),
        ("generate runs/a --max_new_tokens 9", "Shoal calls it --max-tokens."),
    ],
)
def test_another_tools_option_is_refused_with_shoals_name(line, phrase):
    assert phrase in refusal(line)


def test_a_pasted_command_gets_all_its_hints_at_once():
    message = refusal("train lm --model_name_or_path a --bf16 --seed 1 --num_train_epochs 2")
    hints = [line.partition("; ")[2] for line in message.splitlines()]
    assert hints == [
        "Shoal calls it --init-from.",
        "write --precision bf16.",
        "Shoal calls it --epochs.",
    ]


@pytest.mark.parametrize(
    ("toml", "phrase"),
    [
        ("learning-rate = 1e-4", "Shoal calls it optim.lr."),
        ("[optim]\nlearning_rate = 1e-4", "Shoal calls it optim.lr."),
        ("[lora]\nr = 8", "Shoal calls it lora.rank."),
        ("bf16 = true", 'write precision="bf16".'),
        ("disable_dropout = true", "write noise=false."),
        ('optim = "adamw_torch"', "optim.name is adamw or muon."),
    ],
)
def test_a_config_file_gets_the_hint_in_its_own_spelling(toml, phrase, tmp_path):
    (path := tmp_path / "my.toml").write_text(toml)
    assert phrase in refusal("train lm --config", path)


def test_a_config_file_gets_all_its_hints_at_once(tmp_path):
    (path := tmp_path / "my.toml").write_text("base_model = 'a'\nseed = 1\n[lora]\nr = 8")
    assert refusal("train lm --config", path).splitlines() == [
        f"{path} has the unknown key base_model; Shoal calls it init_from.",
        f"{path} has the unknown key lora.r; Shoal calls it lora.rank.",
    ]


def test_keywords_get_their_hints_in_pythons_spelling(tmp_path):
    cases = {
        "learning_rate": (1e-4, 'Shoal calls it optim.lr. In Python, write optim={"lr": ...}.'),
        "lora": ({"r": 8}, "no option lora.r; Shoal calls it lora.rank."),
        "train_dataset": ([{"text": "a"}], "Shoal calls it data."),
        "peft_config": (object(), 'with quantize="nf4" it is QLoRA'),
        "optim": ("adamw_torch", "optim.name is adamw or muon."),
        "lr_scheduler_kwargs": ({"min_lr_rate": 0.1}, "optim.final_ratio is"),
    }
    with pytest.raises(shoal.ShoalError) as refused:
        shoal.train("lm", out=tmp_path / "run", **{name: cases[name][0] for name in cases})
    for line, (_, phrase) in zip(str(refused.value).splitlines(), cases.values(), strict=True):
        assert phrase in line
    assert not (tmp_path / "run").exists()


def test_help_without_a_recipe_lists_them(help_for):
    assert re.findall(r"^  (\w+)   ", help_for("train"), re.M) == RECIPES


@pytest.mark.parametrize("name", ["banana", "learning", "model.colour", "scale", "debug", "stage"])
def test_a_name_that_resembles_nothing_gets_no_guess(name):
    assert cure_for(name, config_of("gpt"), "flag") == "--help lists the options."


def test_a_command_that_resembles_nothing_gets_the_list():
    assert "use train, plan" in refusal("merge")


def test_every_option_and_choice_that_a_hint_names_exists():
    commands = [options_of(each) for each in (*map(config_of, RECIPES), Generate, Export)]
    commands = [{option.key: option for option in options} for options in commands]
    for answer in (*(each for _, *answers in FOREIGN for each in answers), *ELSEWHERE.values()):
        named = NAMED.findall(answer)
        options = next((each for each in commands if all(k in each for k, _ in named)), None)
        assert options is not None, answer
        assert not re.search(r"--|[{}]", NAMED.sub("", answer)), answer
        for key, value in named:
            choices = [str(choice) for choice in options[key].choices]
            assert not (value and choices) or value in choices, answer
    names = [name for names, *_ in FOREIGN for name in names.split()]
    assert len(set(names)) == len(names)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipes_hints_and_help_name_only_its_own_options(recipe):
    config = config_of(recipe)
    flags = {option.flag for option in options_of(config)}
    texts = [answer for _, answer in foreign_table(config)]
    texts += [option.text for section in sections_of(config) for option in section.options]
    assert set(re.findall(r"--[\w.-]*\w", " ".join(texts))) <= flags


@pytest.mark.integration
def test_most_options_of_trls_commands_have_an_answer_and_none_a_wrong_guess():
    trl, config = pytest.importorskip("trl"), config_of("lm")
    names = {each.name for kind in (trl.SFTConfig, trl.ModelConfig) for each in fields(kind)}
    names -= {option.key for option in options_of(config)}
    cures = {name: cure_for(name, config, "flag") for name in names}
    assert {name for name, cure in cures.items() if "did you mean" in cure} == set()
    assert sum("--help" in cure for cure in cures.values()) < 0.15 * len(names)


@pytest.mark.parametrize(
    ("line", "table"),
    [
        ("", {}),
        ("--packing False --compile=true", {"packing": False, "compile": True}),
        ("--seq_len=8 --optim.lr -1e-3", {"seq_len": 8, "optim": {"lr": -1e-3}}),
        ("--data a --data b c --val-data", {"data": ("b", "c"), "val_data": ()}),
        (
            "--recompute --noise --no-packing",
            {"recompute": "blocks", "noise": True, "packing": False},
        ),
        ("--noise false --lora.rank None", {"noise": False, "lora": {"rank": None}}),
        ("--text-field None --sharding-stage 2", {"text_field": "None", "sharding_stage": 2}),
    ],
)
def test_the_parser_returns_only_what_was_typed(line, table):
    assert given_options(type(config_of("lm")), line.split(), "train lm") == table


def test_a_run_may_follow_the_options_and_keep_adds_up():
    given = given_options(Predict, words("--keep a --keep b c --data d --out e run"), "predict")
    assert given == {"keep": ("a", "b", "c"), "data": ("d",), "out": "e", "run": "run"}
