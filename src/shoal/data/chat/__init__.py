"""Chats and preference pairs: their records, their templates and their tokens."""

from shoal.data.chat.files import ChatFiles, Reading, chat_files
from shoal.data.chat.prompts import Prompt, has_only_prompts, read_prompts
from shoal.data.chat.samples import ChatSamples, tokenized
from shoal.data.chat.template import PLAIN_TEMPLATE, USUAL_TEMPLATE, ChatTemplate

__all__: list[str] = []
