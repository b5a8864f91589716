"""Says what to write in place of an option that does not exist."""

import json
import re
from collections.abc import Sequence
from typing import Any, Literal

from shoal.errors import ShoalError, _nearest, _one_of
from shoal.usage.foreign import ELSEWHERE, FOREIGN, NAMED
from shoal.usage.options import flag_of, options_of

Spelling = Literal["flag", "toml", "python"]

_ANSWERS = {name: answers for names, *answers in FOREIGN for name in names.split()}


def refuse_unknown(names: Sequence[str], config: Any, spelling: Spelling, lacks: str) -> None:
    """Refuse any names, each with its cure, after a phrase such as "shoal plan has no option".

    All are named at once, since a command that is pasted from another tool has many.
    """
    spelled = [flag_of(name) if spelling == "flag" else name for name in dict.fromkeys(names)]
    lines = [f"{lacks} {name}; {cure_for(name, config, spelling)}" for name in spelled]
    if lines:
        raise ShoalError("\n".join(lines))


def cure_for(name: str, config: Any, spelling: Spelling) -> str:
    """Return the cure for a dotted name that is no option of a dataclass, or of each in a tuple."""
    configs = config if isinstance(config, tuple) else (config,)
    keys = [option.key for each in configs for option in options_of(each) if option.flag[0] == "-"]
    name = name.lstrip("-").replace("-", "_").lower()
    group, _, leaf = name.rpartition(".")
    flat = name.replace(".", "_")
    answer = (
        _foreign(flat, keys)
        or _one_meant([key for key in keys if key.replace(".", "_").lower() == flat])
        or _elsewhere(group or leaf, keys)
        or _one_meant([key for key in keys if key.rpartition(".")[2] == leaf])
        or _foreign(leaf, keys)
        or _foreign(leaf.removeprefix("no_"), keys)
        or _one_meant([key for key in keys if key.startswith((f"{name}_", f"{name}."))][:1])
        or _one_meant(_misspelt(group, leaf, keys))
        or _foreign(group, keys) * (not _is_group(group, keys))
        or _foreign(_nearest(leaf, _ANSWERS, 0.9) or "", keys)
    )
    if not answer:
        return f"{'' if spelling == 'flag' else 'the command with '}--help lists the options."
    text = _spelled(answer, spelling)
    if spelling == "python" and (dotted := re.search(r"\{(\w+)\.(\w+)", answer)):
        text += f' In Python, write {dotted[1]}={{"{dotted[2]}": ...}}.'
    return text


def is_foreign(name: str) -> bool:
    """Say whether another tool has an option of this name."""
    return name in _ANSWERS


def foreign_table(config: Any) -> list[tuple[tuple[str, ...], str]]:
    """Return other tools' names for a dataclass's options, and what Shoal has in their place."""
    keys = [option.key for option in options_of(config)]
    rows = ((names.split(), _answer_among(answers, keys)) for names, *answers in FOREIGN)
    return [(tuple(names), _spelled(answer, "flag")) for names, answer in rows if answer]


def _answer_among(answers: Sequence[str], keys: Sequence[str]) -> str:
    """Return the first answer that names only options which exist here."""
    fitting = (each for each in answers if all(key in keys for key, _ in NAMED.findall(each)))
    return next(fitting, "")


def _foreign(name: str, keys: Sequence[str]) -> str:
    families = (each for each in _ANSWERS if each[-1] == "*" and name.startswith(each[:-1]))
    answer = _answer_among(_ANSWERS.get(name) or _ANSWERS.get(next(families, ""), ()), keys)
    if named := NAMED.fullmatch(answer):
        return f"write {answer}." if named[2] else f"Shoal calls it {answer}."
    return answer


def _is_group(name: str, keys: Sequence[str]) -> bool:
    return any(key.startswith(f"{name}.") for key in keys)


def _elsewhere(name: str, keys: Sequence[str]) -> str:
    return "" if _is_group(name, keys) else _answer_among([ELSEWHERE.get(name, "")], keys)


def _misspelt(group: str, leaf: str, keys: Sequence[str]) -> list[str]:
    """Return the nearest options. A group's name would make all of its options look alike."""
    parts = [(*key.rpartition(".")[::2], key) for key in keys]
    if group and (known := _nearest(group, {each for each, _, _ in parts})):
        parts = [part for part in parts if part[0] == known]
    nearest = _nearest(leaf, [each for _, each, _ in parts], 0.8)
    found = [key for _, each, key in parts if each == nearest]
    return [key for key in found if "." not in key] or found


def _one_meant(keys: Sequence[str]) -> str:
    named = [f"{{{key}}}" for key in keys]
    return f"did you mean {_one_of(named)}?" if named else ""


def _spelled(answer: str, spelling: Spelling) -> str:
    """Write each {key} and {key=value} as the user would."""

    def spell(named: re.Match[str]) -> str:
        key, value = named.groups()
        if spelling == "flag":
            return f"{flag_of(key)} {value or ''}".rstrip()
        if value in ("True", "False"):
            value = value.lower() if spelling == "toml" else value
        elif value and not value.isdecimal():
            value = json.dumps(value)
        return f"{key}={value}" if value else key

    return NAMED.sub(spell, answer)
