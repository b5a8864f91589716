"""What a set of deltas says of a model's history, which a rollback makes a loop in."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple


class Link(NamedTuple):
    """A delta's place in history. It is the same wherever the delta is moved or copied to."""

    written: float
    """In Unix time, or 0 for a delta of version 1."""
    base: str
    identity: str
    since: str
    """Where its base was, which tells apart those of version 1 between the same two models."""


class History:
    def __init__(self, links: Iterable[Link]) -> None:
        self._from, self._to = (
            defaultdict[str, list[Link]](list),
            defaultdict[str, list[Link]](list),
        )
        self._links = [*links]
        for link in self._links:
            self._from[link.base].append(link)
            self._to[link.identity].append(link)

    def _reached(self, identity: str, forwards: bool) -> set[Link]:
        """Return the links that come after a model, or else before it."""
        found, models = set[Link](), [identity]
        while models:
            new = {*(self._from if forwards else self._to)[models.pop()]} - found
            models += [link.identity if forwards else link.base for link in new]
            found |= new
        return found

    def is_undone(self, link: Link) -> bool:
        """Whether a later delta is a rollback to this one's base."""
        later = {each for each in self._to[link.base] if each.written > link.written}
        return bool(later and later & self._reached(link.base, True))

    def leads_until(self, link: Link) -> float:
        """Return the time of the latest delta that this one is or leads to."""
        return max(each.written for each in (link, *self._reached(link.identity, True)))

    def last_to(self, identity: str) -> Link | None:
        return max(self._to[identity], default=None)

    def past_of(self, identity: str) -> set[Link]:
        """Return the links that a service with this model has no more use for."""
        if (last := self.last_to(identity)) is None:
            return set()
        older = {e for e in self._links if e.written < last.written}
        return older | {e for e in self._reached(identity, False) if e.written <= last.written}

    def ends(self) -> list[Link]:
        """Return a link to each model that no delta goes on from."""
        live = {e for e in self._links if not self.is_undone(e)}
        ends = (e for e in sorted(live) if not live.intersection(self._from[e.identity]) - {e})
        return [*{link.identity: link for link in ends}.values()]
