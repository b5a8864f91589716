"""What the gpt and lm recipes share: text and chats, adapters, preferences and faithful exports."""

from shoal.recipes.language._config import CHAT_TOKENS, CONTINUING_LR, LanguageConfig
from shoal.recipes.language._deltas import Delta, Deltas
from shoal.recipes.language._origin import Origin
from shoal.recipes.language._peft import Published, Slot
from shoal.recipes.language._recipe import LanguageRecipe
from shoal.recipes.language._rounding import Rounding

__all__: list[str] = []
