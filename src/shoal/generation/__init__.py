"""Batched, keyed generation on any layout, and the rewards that score its answers."""

from shoal.generation.cache import CachedDecoder, Decoder, DecodingStep
from shoal.generation.generator import Answer, Generator
from shoal.generation.rewards import RewardError, Rewards, mean_of
from shoal.generation.sampling import Sampling

__all__: list[str] = []
