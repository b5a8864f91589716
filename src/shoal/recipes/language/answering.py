"""Puts prompts to a model as text, and reads its answers as text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shoal.data.chat import ChatTemplate, Prompt
from shoal.data.text import Tokenizer
from shoal.errors import ShoalError
from shoal.generation import Answer, Generator, Sampling

# A token's spacing depends on the ones before it, and a character on at most this many.
_BEFORE = 8


@dataclass(frozen=True)
class Prompting:
    """How texts become a model's tokens. With a `template`, a text is a user's message."""

    tokenizer: Tokenizer
    template: ChatTemplate | None
    vocab_size: int
    longest: float
    """The most tokens that a prompt may have."""

    def tokens_of(self, prompt: Prompt) -> list[int]:
        if self.template:
            return self._checked(self.template.prompt(prompt.chat), prompt.where)
        if not isinstance(prompt.given, str) or prompt.chat.messages[1:]:
            raise ShoalError(
                f"{prompt.where} has messages, and no chat template is in use; give its prompt as "
                "a text, or use a model that was trained on chats."
            )
        return self._checked(self._plain(prompt.given), prompt.where)

    def typed(self, text: str) -> list[int]:
        """Return the tokens of --prompt."""
        tokens = self.template.question(text) if self.template else self._plain(text)
        return self._checked(tokens, "--prompt")

    def _plain(self, text: str) -> list[int]:
        return [*self.tokenizer.opening, *self.tokenizer.encode(text)] or [self.tokenizer.end_id]

    def _checked(self, tokens: list[int], where: str) -> list[int]:
        if max(tokens) >= self.vocab_size:
            raise ShoalError(
                f"{where} has the token {max(tokens):,}, and the model only {self.vocab_size:,}; "
                "use the tokenizer that its data was made with."
            )
        if len(tokens) > self.longest:
            raise ShoalError(
                f"{where} has {len(tokens):,} tokens, and the model takes {self.longest:,} before "
                "an answer; shorten it."
            )
        return tokens

    def text_of(self, answer: Answer) -> str:
        """Decode an answer. One that continues a text keeps the space before its first word."""
        decode, before = self.tokenizer.decode, [] if self.template else answer.prompt[-_BEFORE:]
        return decode([*before, *answer.text_tokens])[len(decode(before)) :]

    def streamed(
        self, generator: Generator, prompt: Sequence[int], sampling: Sampling
    ) -> Iterator[str]:
        """Yield the text of one answer as it comes. Only the first data rank has any."""
        shown, own = 0, [prompt] if generator.mesh.data_rank == 0 else []
        for running in generator.steps(own, 1, sampling):
            for answer in running:
                text = self.text_of(answer)
                text = text if answer.is_done else text.rstrip("\N{REPLACEMENT CHARACTER}")
                yield text[shown:]
                shown = max(shown, len(text))
