"""What the gpt and lm recipes share: text and chats, adapters, preferences and faithful exports."""

from shoal.recipes.language.adapters import decodes_its_weights, named_by, tp_styles
from shoal.recipes.language.config import CHAT_TOKENS, CONTINUING_LR, LanguageConfig
from shoal.recipes.language.deltas import Delta, Deltas, Merged, factor_names
from shoal.recipes.language.origin import Origin
from shoal.recipes.language.peft import Published, Quantization, Slot
from shoal.recipes.language.recipe import LanguageRecipe
from shoal.recipes.language.rounding import Rounding

__all__: list[str] = []
