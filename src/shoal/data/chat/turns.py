"""Lays out a chat as texts in which each learned turn follows its own prompt.

Turns share a text for as long as the template writes the earlier ones as they were generated.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import combinations

from shoal.data.chat.mappings import Mapping, mappings_for
from shoal.data.chat.messages import CONTEXT, PARTS, Message, has_reasoning, reasoning_field
from shoal.data.chat.pieces import Pieces
from shoal.data.chat.renderer import Renderer, Turn, Unfit
from shoal.data.chat.shapes import Chat

_FEW_MESSAGES = 16


@dataclass
class Passage:
    text: str = ""
    targets: list[tuple[int, int]] = field(default_factory=list)
    """The start and the end of each run of characters that is learned."""
    prompt_chars: int = 0
    is_cut: bool = False
    """Whether it ends in the prompt of a turn for which there is no room."""


class _Misjudged(Exception):
    """The template writes a turn otherwise after a long history than after a short one."""


def learned_turns(chat: Chat) -> list[int]:
    """List the places of the turns to learn. Only in a pair does a blank answer count."""
    return [
        place
        for place, turn in enumerate(chat.messages)
        if turn["role"] == "assistant" and CONTEXT not in turn
        if (turn["content"] or "").strip()
        or "tool_calls" in turn
        or reasoning_field(turn)
        or chat.answers
    ]


class Layouts:
    """Finds the plainest way to write each chat that a template holds all of."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._latest: dict[object, tuple[int, ...]] = {}
        """The mappings that last served each kind of chat."""

    def passages(self, chat: Chat, is_full: Callable[[str], bool]) -> list[Passage]:
        """Lay out the turns up to the first whose prompt `is_full`, or raise `Unfit`."""
        if not (learned := learned_turns(chat)):
            return []
        pieces, unfits = Pieces(chat, learned), []
        for kind, choice, mappings in self._choices(chat):
            plain, tagged = chat, pieces.tagged
            for mapping in mappings:
                plain, tagged = mapping(plain), mapping(tagged)
            layout = _Layout(self._renderer, plain, tagged, pieces)
            try:
                try:
                    passages = list(layout.passages(is_full, abridges=True))
                except _Misjudged:
                    passages = list(layout.passages(is_full, abridges=False))
            except Unfit as unfit:
                unfits.append(unfit.with_traceback(None))
                continue
            if choice or kind in self._latest:
                self._latest[kind] = choice
            return passages
        raise min(unfits, key=lambda unfit: unfit.lost)

    def _choices(self, chat: Chat) -> Iterator[tuple[object, tuple[int, ...], list[Mapping]]]:
        """Give the chat's kind with each choice of mappings to try, as places and as mappings."""
        if tried_plain := not self._latest:  # Most files need none, and listing them takes time.
            yield None, (), []
        mappings = mappings_for(chat, self._renderer.knows_thinking)
        kind = len(mappings), frozenset(map(_kind_of, chat.messages)), repr(chat.options)
        places = range(len(mappings))
        choices = [some for size in range(len(places) + 1) for some in combinations(places, size)]
        for choice in dict.fromkeys([self._latest.get(kind, ()), *choices]):
            if choice or not tried_plain:
                yield kind, choice, [mappings[place] for place in choice]


def _kind_of(message: Message) -> object:
    calls = tuple(len(str(call.get("id"))) for call in message.get("tool_calls", ()))
    return message["role"], bool(message["content"]), has_reasoning(message), calls, *message


class _Layout:
    def __init__(self, renderer: Renderer, chat: Chat, tagged: Chat, pieces: Pieces) -> None:
        self._renderer, self._chat, self._tagged, self._pieces = renderer, chat, tagged, pieces
        self._learned = learned_turns(chat)
        roles = [message["role"] for message in chat.messages]
        self._next_roles = [*roles[1:], None]
        self._opening = roles.index("user") + 1 if "user" in roles else 0
        """How many messages there are up to the first question."""

    def _turn(self, chat: Chat, place: int, since: int = 0) -> Turn:
        """Render a turn, without the messages between the first question and `since`."""
        messages = chat.messages[: min(self._opening, since)] + chat.messages[since : place + 1]
        return self._renderer.turn(chat, messages, self._next_roles[place])

    def _abridged(self, text: str, previous: int, place: int) -> Turn | None:
        """Render what a turn adds to the `text` so far, in a time that no history lengthens."""
        try:
            earlier, turn = (self._turn(self._chat, each, previous) for each in (previous, place))
        except Unfit:
            return None
        if not turn.prompt.startswith(known := earlier.prompt + earlier.answer):
            return None
        return turn._replace(prompt=text + turn.prompt[len(known) :])

    def passages(self, is_full: Callable[[str], bool], abridges: bool) -> Iterator[Passage]:
        chat, passage, rest = self._chat, Passage(), ""
        held: list[int] = []  # The numbers of the passage's turns among those that are learned.
        tagged, checked, was_abridged, is_verbatim = self._tagged, 0, False, False

        def check() -> None:
            place = self._learned[held[-1]]
            if was_abridged and "".join(self._turn(chat, place)[:2]) != passage.text:
                raise _Misjudged
            if is_verbatim:
                text = self._renderer.up_to_the_end(tagged, tagged.messages[: place + 1])
            else:
                text = "".join(self._turn(tagged, place)[:2])
            self._pieces.require(text, checked, held[-1])

        for number, place in enumerate(self._learned):
            turn = None
            if (
                abridges
                and held
                and (last := self._learned[held[-1]]) > self._opening + _FEW_MESSAGES
            ):
                turn = self._abridged(passage.text, last, place)
            is_abridged = turn is not None
            try:
                turn = turn or self._turn(chat, place)
            except Unfit:
                if place < self._opening and place != self._learned[-1]:
                    continue  # A greeting that the template has no prompt for is context.
                raise
            if not turn.prompt.startswith(passage.text):
                check()
                yield passage
                passage, checked, held, was_abridged = Passage(), held[-1] + 1, [], False
            if is_full(turn.prompt):
                rest, passage.is_cut = turn.prompt[len(passage.text) :], True
                break
            passage.prompt_chars = passage.prompt_chars if held else len(turn.prompt)
            passage.text, rest = turn.prompt + turn.answer, turn.rest
            passage.targets += _targets(turn, chat.messages[place])
            held.append(number)
            was_abridged = was_abridged or is_abridged
            is_verbatim = turn.is_verbatim and not is_abridged
        else:
            if self._learned[-1] < len(chat.messages) - 1:
                whole = self._renderer.attempt(chat, chat.messages)
                rest = whole[len(passage.text) :] if whole.startswith(passage.text) else ""
        if held:
            check()
        passage.text += rest
        yield passage


def _targets(turn: Turn, message: Message) -> Iterator[tuple[int, int]]:
    """Find the runs of a turn that are learned: all of it, less any parts that are flagged off."""
    offset, start, bound, gaps = len(turn.prompt), 0, len(turn.answer), []
    for text, is_learned in reversed(message.get(PARTS, ())):  # Reasoning comes before them.
        if (found := turn.answer.rfind(text, 0, bound)) < 0:
            found = turn.answer.rfind(text := text.strip(), 0, bound)
        if found < 0:
            raise Unfit(
                "has a turn with flags on its parts, which the chat template rewrites; flag the "
                "whole turn, or give another --chat-template."
            )
        bound = found
        gaps += [] if is_learned else [(found, found + len(text))]
    for left, right in [*gaps[::-1], (len(turn.answer), 0)]:
        if start < left:
            yield offset + start, offset + left
        start = right
