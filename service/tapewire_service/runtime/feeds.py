"""Named, bounded FIFO queues, as a state machine that never blocks.

Whoever wants items or room files a `Claim`, which may span several feeds, and is woken when it is
granted whole or refused. One lock covers every feed, so claims cannot deadlock. Claims are tried
oldest first, but one that must wait holds up no other: it could be waiting for that very one.
"""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tapewire.errors import (
    Cancelled,
    Conflict,
    Error,
    FeedClosed,
    InvalidValue,
    NotFound,
    ResourceExhausted,
    Unavailable,
    quote,
)
from tapewire.ir import dims, parallel, types
from tapewire.ir.graph import check_name
from tapewire.ir.types import TensorType
from tapewire_service.runtime.memory import Buffer

log = logging.getLogger(__name__)
DEFAULT_CAPACITY, MAX_FEEDS = 32, 10_000
_LISTED = 100  # of a feed's waiters
Spec = tuple[TensorType, ...]


class Item(NamedTuple):
    buffers: tuple[Buffer, ...]
    structure: str | None = None


def parse_spec(data: Any) -> Spec:
    """A spec from JSON. A dim is an int, a name that one item's tensors agree on, or null."""
    if not isinstance(data, list) or not data or not all(isinstance(x, dict) for x in data):
        raise InvalidValue(f'a spec is a list of {{"dtype", "shape"}}, not {quote(data)}')
    spec = []
    for i, entry in enumerate(data):
        shape = entry.get("shape")
        if isinstance(shape, list):
            shape = [f"_{i}_{axis}" if d is None else d for axis, d in enumerate(shape)]
        spec.append(types.parse(entry.get("dtype"), shape))
        if any(not isinstance(d, int) and dims.name_of(d) is None for d in spec[-1].shape):
            raise InvalidValue(f"a feed's dims are ints, names or null, not those of {spec[-1]}")
    return tuple(spec)


@dataclass(eq=False)
class Feed:
    name: str
    spec: Spec | None
    structure: str | None
    capacity: int
    producers: int | None  # until someone says, there is one
    finished: int = 0
    started: bool = False  # whether a producer has come
    closed: bool = False
    deleted: bool = False
    failure: str | None = None
    reserved: int = 0  # slots that running calls will fill
    items: deque[Item] = field(default_factory=deque)
    claims: dict[Claim, None] = field(default_factory=dict)  # waiting, oldest first
    successor: Feed | None = None  # what took its name once it seemed drained

    def check(self, given: Sequence[TensorType]) -> None:
        """Raises unless an item of these types may go in."""
        if not given:
            raise InvalidValue("an item needs at least one tensor")
        if self.spec is not None and self.spec != tuple(given):
            label = f"an item of the feed {quote(self.name)}"
            if len(given) != len(self.spec):
                raise InvalidValue(f"{label} has {len(self.spec)} tensor(s), not {len(given)}")
            pairs = enumerate(zip(self.spec, given, strict=True))
            types.bind((f"tensor {i} of {label}", *pair) for i, pair in pairs)

    def check_item(self, item: Item) -> None:
        for x in item.buffers:
            if x.device.components:
                raise parallel.refusal(x.device.name)
        self.check([x.type for x in item.buffers])

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "spec": self.spec and [type_.to_json() for type_ in self.spec],
            "capacity": self.capacity,
            "producers": self.producers or 1,
            "size": len(self.items),
            "closed": self.closed,
            "waiting": len(claims := [*self.claims]),
            "waiters": [x.describe(self) for x in claims[:_LISTED]],
        }

    @property
    def ended(self) -> bool:
        """Whether no more items can come."""
        return self.closed and not self.reserved

    def take_back(self, items: Sequence[Item]) -> Feed:
        """Put these at the head of the feed that now has its name, and return that feed.

        One that no producer has reached yet is closed again, as its name was not free after all.
        """
        heir = self
        while heir.successor is not None:
            heir = heir.successor
        if heir is not self:
            try:
                for item in items:
                    heir.check_item(item)
            except Error as error:
                log.warning("%d item(s) came back too late, and were lost: %s", len(items), error)
                return self
            if not heir.started:
                heir.started, heir.closed, heir.failure = True, True, self.failure
        if not heir.deleted:
            heir.items.extendleft(reversed(items))
        return heir

    def room(self) -> int:
        # A consumer that wants more items than fit at once must still get them.
        limit = max([self.capacity, *(claim.takes.get(self, 0) for claim in self.claims)])
        return limit - len(self.items) - self.reserved


class _Counts(dict[Feed, int]):
    """As a `Counter`, which is slower to make."""

    def __init__(self, feeds: Iterable[Feed] | dict[Feed, int]) -> None:
        for feed in feeds:
            self[feed] += feeds[feed] if isinstance(feeds, dict) else 1

    def __missing__(self, feed: Feed) -> int:
        return 0


_NOTHING = _Counts(())


@dataclass(eq=False)
class Claimant:
    """A session. While it is away it gets no items, since it may never come back for them."""

    session: str
    token: str  # its name
    is_away: bool = False
    dismissal: Error | None = None
    waiting: set[Claim] = field(default_factory=set)


class Claim:
    """Asks for so many items from each feed of `takes`, and a slot in each feed of `puts`.

    With `item`, that goes into the slot as soon as it is granted. With `partial`, a feed that has
    ended gives what it has left.
    """

    def __init__(
        self,
        wake: Callable[[], None],
        owner: Claimant,
        takes: Iterable[Feed] | dict[Feed, int] = (),
        puts: Iterable[Feed] = (),
        item: Item | None = None,
        partial: bool = False,
    ) -> None:
        self.wake, self.owner, self.item, self.partial = wake, owner, item, partial
        self.takes, self.puts = _Counts(takes), _Counts(puts)
        self.feeds = [*{**self.takes, **self.puts}]
        self.decided, self.since = False, time.monotonic()
        self.error: Error | None = None
        self.taken: dict[Feed, list[Item]] = {}

    def describe(self, feed: Feed) -> dict[str, Any]:
        return {
            "session": self.owner.session,
            "token": self.owner.token,
            "wants": "items" if feed in self.takes else "room",
            "waited_ms": round(1000 * (time.monotonic() - self.since)),
        }

    def is_suspended(self) -> bool:
        """Then its timeout does not end it either."""
        return self.owner.is_away and bool(self.takes)

    def _refusal(self) -> Error | None:
        if self.owner.dismissal is not None:
            return self.owner.dismissal
        for feed in self.feeds:
            if feed.deleted:
                return NotFound(f"the feed {quote(feed.name)} has been deleted")
            if feed.closed and feed in self.puts:
                return FeedClosed(f"the feed {quote(feed.name)} is closed")
            if self.puts[feed] > feed.capacity:
                return InvalidValue(f"the feed {quote(feed.name)} cannot hold one call's items")
            left = len(feed.items)
            if feed.ended and left < self.takes[feed] and not (self.partial and left):
                if feed.failure is not None:
                    return Cancelled(f"a producer of {quote(feed.name)} failed: {feed.failure}")
                state = f"has only {left} item(s) left" if left else "drained"
                return FeedClosed(f"the feed {quote(feed.name)} is closed and {state}")
        return None

    def blocking(self) -> list[Feed]:
        """The feeds that lack what it wants."""
        return [
            feed
            for feed in self.feeds
            if (len(feed.items) < self.takes[feed] and not feed.ended)
            or (feed in self.puts and feed.room() + self.takes[feed] < self.puts[feed])
        ]

    def _decide(self, error: Error | None) -> None:
        self.owner.waiting.discard(self)
        for feed in self.feeds:
            del feed.claims[self]
        if error is None:
            for feed, n in self.takes.items():
                self.taken[feed] = [feed.items.popleft() for _ in range(min(n, len(feed.items)))]
            for feed, n in self.puts.items():
                if self.item is None:
                    feed.reserved += n
                else:
                    feed.items.append(self.item)
        self.error, self.item, self.decided = error, None, True

    def _end(self) -> Iterable[Feed]:
        """Returns the feeds in which it had slots. A second time, it does nothing."""
        puts, self.puts, self.taken = self.puts, _NOTHING, {}
        for feed, n in puts.items():
            feed.reserved -= n
        return puts


class Feeds:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._named: dict[str, Feed] = {}
        self._shut: str | None = None

    def open(
        self,
        name: str,
        spec: Spec | None = None,
        structure: str | None = None,
        capacity: int | None = None,
        producers: int | None = None,
    ) -> Feed:
        """The feed of this name, or a new one if there is none or only a closed, drained one."""
        check_name(name, "a feed's name")
        for label, number in (("capacity", capacity), ("producers", producers)):
            if number is not None and not 1 <= number < 2**31:
                raise InvalidValue(f"a feed's {label} must be at least 1, and below 2**31")
        with self._lock:
            feed = self._named.get(name)
            if feed is None or (feed.ended and not feed.items):
                if feed is None and len(self._named) >= MAX_FEEDS:
                    raise ResourceExhausted(f"a namespace has at most {MAX_FEEDS:,} feeds")
                new = Feed(name, spec, structure, capacity or DEFAULT_CAPACITY, producers)
                if feed is not None:
                    feed.successor = new
                self._named[name] = feed = new
            asked = {"spec": spec, "capacity": capacity, "producers": producers}
            for label, value in asked.items():
                have = getattr(feed, label)
                if value not in (None, have) and (have is not None or label == "spec"):
                    clash = f"the {label} {_show(have)}, not {_show(value)}"
                    raise Conflict(f"the feed {quote(name)} has {clash}")
            feed.producers = feed.producers or producers
            return feed

    def adopt(self, feed: Feed) -> None:
        self._named[feed.name] = feed

    def get(self, name: str) -> Feed:
        feed = self._named.get(name)
        if feed is None:
            raise NotFound(f"there is no feed {quote(name)}")
        return feed

    def all(self) -> list[Feed]:
        with self._lock:
            return [feed for _, feed in sorted(self._named.items())]

    def _settle(self, changed: Iterable[Feed], newcomer: Claim | None = None) -> None:
        """Decide every claim that can be. The newcomer's owner looks for itself, unwoken."""
        pending = list(changed)
        while pending:
            for claim in list(pending.pop().claims):
                error = Unavailable(self._shut) if self._shut else claim._refusal()
                if error is not None or not (claim.is_suspended() or claim.blocking()):
                    claim._decide(error)
                    pending += [feed for feed in claim.feeds if feed not in pending]
                    if claim is not newcomer:
                        claim.wake()

    def file(self, claim: Claim) -> None:
        with self._lock:
            claim.owner.waiting.add(claim)
            for feed in claim.feeds:
                feed.claims[claim] = None
                feed.started |= feed in claim.puts
            self._settle(claim.feeds, claim)

    def offer(self, feed: Feed, item: Item) -> bool:
        """Add the item if that takes no wait, passes no other producer, and cannot fail."""
        with self._lock:
            is_open = not (self._shut or feed.closed or feed.deleted)
            if not is_open or feed.room() < 1 or any(claim.puts for claim in feed.claims):
                return False
            feed.started = True
            feed.items.append(item)
            self._settle([feed])
            return True

    def withdraw(self, claim: Claim, error: Error) -> None:
        """Refuse a claim, unless it has been decided already."""
        with self._lock:
            if not claim.decided:
                claim._decide(error)
                claim.wake()

    def set_away(self, owner: Claimant, is_away: bool) -> None:
        with self._lock:
            owner.is_away = is_away
            self._settle({feed for claim in owner.waiting for feed in claim.feeds})

    def dismiss(self, owner: Claimant, error: Error) -> None:
        """Refuse its claims, now and later."""
        owner.dismissal = error
        self.set_away(owner, False)

    def commit(self, claim: Claim, items: Iterable[tuple[Feed, Item]] = ()) -> None:
        """End a granted claim: what it took is consumed, and its slots get these items or none."""
        with self._lock:
            for feed, item in items:
                if not feed.deleted:
                    feed.items.append(item)
            self._settle(claim._end())

    def give_back(self, claim: Claim) -> None:
        """End a granted claim as though it had never been made."""
        with self._lock:
            heirs = [feed.take_back(items) for feed, items in claim.taken.items()]
            claim._end()
            self._settle([*claim.feeds, *heirs])

    def put_back(self, feed: Feed, items: Sequence[Item]) -> None:
        """Return items that their consumer never saw to the head of the feed."""
        with self._lock:
            self._settle([feed.take_back(items)])

    def close(self, feed: Feed) -> None:
        with self._lock:
            feed.closed = True
            self._settle([feed])

    def finish(self, feed: Feed, counts: bool, failure: str | None) -> None:
        """A fill is over. The last that counts closes the feed; consumers hear of a failure."""
        with self._lock:
            if not feed.closed and not (failure and self._shut):  # a producer may go on later
                feed.finished += counts
                feed.failure = feed.failure or failure
                feed.closed = feed.finished >= (feed.producers or 1)
                self._settle([feed])

    def shut(self, reason: str) -> None:
        """Refuse every claim, now and later."""
        with self._lock:
            self._shut = reason
            self._settle(self._named.values())

    def delete(self, feed: Feed) -> None:
        with self._lock:
            if self._named.get(feed.name) is feed:
                del self._named[feed.name]
            feed.deleted = True
            feed.items.clear()
            self._settle([feed])


def _show(setting: object) -> str:
    return f"({', '.join(map(str, setting))})" if isinstance(setting, tuple) else str(setting)
