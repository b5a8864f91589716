"""Builds chats and templates for tests, and reads the targets out of their tokens."""

import json
import re
from datetime import date
from itertools import groupby
from pathlib import Path

import trl

from shoal.data.chat import ChatTemplate, Reading, chat_files
from shoal.data.text import Tokenizer, train_tokenizer

EOS = "<|endoftext|>"
TRL_TEMPLATES = Path(trl.__file__).with_name("chat_templates")


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(name, arguments, **more):
    return {"type": "function", "function": {"name": name, "arguments": arguments}, **more}


def template_of(source, today=date(2030, 1, 2), stops=("<you>",)):
    """Its tokenizer has the bytes, and a token for each marker in the source."""
    backend = train_tokenizer(["a"], 257).backend
    markers = re.findall(r"<\|\w+\|?>|<\w+\|>|<\uff5c[^\uff5c]+\uff5c>|</?think>", source)
    backend.add_special_tokens(["<go>", "<end>", "<you>", "<bos>", *sorted({*markers, *stops})])
    tokenizer = Tokenizer(backend, EOS, {"chat_template": source, "bos_token": "<bos>"})
    return ChatTemplate(tokenizer, list(map(backend.token_to_id, stops)), today)


def lines(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def files(path, fields=None):
    return chat_files([str(path)], Reading("text", False, fields, None))


def learned(template, chat, *limit):
    """Each run of targets in the chat's samples, as its text and all the text before it."""
    found = []
    for sequence in template.sequences(chat, *limit):
        before = ""
        for is_target, run in groupby(sequence, lambda token: token < 0):
            text = template.tokenizer.decode([max(token, ~token) for token in run])
            found += [(before, text)] * is_target
            before += text
    return found


def targets(template, chat):
    return [text for _, text in learned(template, chat)]
