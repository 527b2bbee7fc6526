"""Keeps the conversation in the session's state, and reconciles it with each request.

A *turn* is a user's message and everything that the agent did in reply. The state has two lists
with an entry for each turn: a digest of what the user asked, and the framework's own messages as
JSON. A request that brings a whole conversation is compared with the session by those digests. The
turns that match are taken from the session, which has more detail than a client does. The rest are
taken from the request.

A turn that may never finish is also committed as a *draft*, in the form of chat messages. If its
run is cancelled, even while it is parked and no code of ours runs, the next run finds the draft and
adds it to the conversation.
"""

import hashlib
from collections.abc import Sequence
from typing import Any, Protocol

import msgspec

from .. import chat
from ..chat import Message
from ..context import AsyncContext, commit_item
from ..errors import Violation

_ASKED, _TURNS, _DRAFT = "agent.asked", "agent.turns", "agent.draft"
_MERGED = ""  # stands for a turn whose messages were merged into a later turn's


class Format[Item](Protocol):
    """Converts chat messages to a framework's own, and those to and from JSON."""

    def convert(self, given: list[Message]) -> list[Item]: ...

    def dump(self, items: Sequence[Item]) -> str:
        """Encodes the messages as a JSON array."""

    def load(self, array: str) -> list[Item]: ...


class History[Item]:
    def __init__(self, ctx: AsyncContext, form: Format[Item], request: Any) -> None:
        self._ctx, self._form = ctx, form
        state = ctx.state
        self._asked: list[str] = list(state.get(_ASKED, ()))
        self._turns: list[str] = list(state.get(_TURNS, ()))
        draft = state.get(_DRAFT)
        # The finished steps that this turn's draft has, or -1 if there is no such draft. The retry
        # of a dead letter takes over that run's draft, and commits it again as its own.
        self._drafted = -1
        if draft and draft["first_run"] == ctx.first_run:
            self._drafted = draft["steps"] if draft["run"] == ctx.run else 0
        self._unfinished: list[list[Message]] = []  # turns that only the draft has
        if draft:
            self._restore_draft(draft)
        *given, self._question = self._align_with(request)
        self._unfinished += given
        arrays = ",".join(turn[1:-1] for turn in self._turns if len(turn) > len("[]"))
        #: The turns before this one, and then what the user has now said.
        self.items = form.load(f"[{arrays}]")
        # The index in `items` at which the stored turns end, and then the end of each turn not yet
        # stored.
        self._ends = [len(self.items)]
        for turn in [*self._unfinished, self._question]:
            self.items += form.convert(turn)
            self._ends.append(len(self.items))

    @property
    def turn_number(self) -> int:
        return len(self._turns) + len(self._unfinished)

    @property
    def is_new(self) -> bool:
        """Whether the session has no stored turn, so the framework has seen none of the items."""
        return not self._turns

    def save_draft(self, answer: list[Message], steps: int) -> None:
        """Commits a draft of this turn, which has finished `steps` steps so far.

        A pass that is still replaying the steps of the stored draft commits nothing.
        """
        if steps > self._drafted:
            self._drafted = steps
            self._commit_draft(self._question + answer)

    def drop_draft(self) -> None:
        """Removes a failed turn from the draft, since its messages could fail the next turn too."""
        if self._drafted >= 0:
            self._commit_draft([])

    def save(self, items: Sequence[Item]) -> None:
        """Puts the whole conversation, as the framework returned it, in the session's state."""
        asked = self._asked + [_digest(turn) for turn in [*self._unfinished, self._question]]
        *starts, _ = self._ends
        if items[: starts[-1]] == self.items[: starts[-1]]:
            ends = [*starts[1:], len(items)]
            parts = (items[start:end] for start, end in zip(starts, ends, strict=True))
            turns = self._turns + [self._form.dump(part) for part in parts]
        else:  # the framework has rewritten earlier turns, as it does to summarise them
            turns = [_MERGED] * self.turn_number + [self._form.dump(items)]
        state = self._ctx.state
        state[_ASKED], state[_TURNS] = asked, turns
        state.pop(_DRAFT, None)

    def _commit_draft(self, answered: list[Message]) -> None:
        draft = {
            "run": self._ctx.run,
            "first_run": self._ctx.first_run,
            "steps": self._drafted,
            "kept": len(self._turns),
            "earlier": self._unfinished,
            "last": answered,
        }
        commit_item(self._ctx, _DRAFT, draft)

    def _restore_draft(self, draft: dict[str, Any]) -> None:
        """Restores the turns in a draft.

        A later pass of the draft's own run skips the last turn, since it is about to run that
        again.
        """
        self._truncate(draft["kept"])
        self._unfinished = list(draft["earlier"])
        if draft["last"] and self._drafted < 0:
            self._unfinished.append(draft["last"])

    def _align_with(self, request: Any) -> list[list[Message]]:
        """Drops the known turns that the request replaces, and returns the request's new turns."""
        given = _turns_in(chat.messages(request))
        known = self._asked + [_digest(turn) for turn in self._unfinished]
        if self._drafted >= 0:  # an earlier pass has aligned them, and its draft has the result
            return given[-1:]
        if not _is_whole(request, given, known):
            is_again = _field(request, "trigger") == "regenerate-message"
            if (
                is_again
                and known[-1:] == [_digest(given[0])]
                and self._can_truncate(len(known) - 1)
            ):
                self._truncate(len(known) - 1)
            return given
        same = 0
        while same < min(len(known), len(given) - 1) and known[same] == _digest(given[same]):
            same += 1
        same = same if self._can_truncate(same) else 0
        self._truncate(same)
        return given[same:]

    def _can_truncate(self, count: int) -> bool:
        """Whether the first `count` turns can be kept alone: none was merged into a later turn."""
        return self._turns[count - 1 : count] != [_MERGED]

    def _truncate(self, count: int) -> None:
        del self._unfinished[max(count - len(self._turns), 0) :]
        del self._asked[count:], self._turns[count:]


def unreadable(part: Message) -> Violation:
    """Builds the error for a `Format` to raise when it can't convert a part of a message."""
    problem = f"the agent can't read this part of a message's `content`: {str(part)[:100]}"
    return Violation("bad_message", problem)


def _turns_in(messages: list[Message]) -> list[list[Message]]:
    """Splits messages into turns. A system message goes with the user's message that follows it."""
    starts = [at for at, message in enumerate(messages) if message["role"] == "user"]
    if not starts:
        raise Violation("bad_message", "the request has no message from the user")
    for number, start in enumerate(starts):
        while start and messages[start - 1]["role"] == "system":
            start -= 1
        starts[number] = start if number else 0
    return [messages[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]


def _is_whole(request: Any, given: list[list[Message]], known: list[str]) -> bool:
    """Whether the request has the conversation from its start, and not only what is new."""
    if any(message["role"] == "assistant" for turn in given for message in turn):
        return True
    listed = request if isinstance(request, list) else _field(request, "messages")
    if not listed:
        return False
    # With no assistant message, the list either starts the conversation again or has only the
    # newest message. An AI SDK page sends a lone new message as `message`, so its list is always
    # whole. For other clients, the list counts as whole if it begins with the session's first turn.
    return _field(listed[0], "parts") is not None or known[:1] == [_digest(given[0])]


def _field(request: Any, name: str) -> Any:
    return request.get(name) if isinstance(request, dict) else None


def _digest(turn: list[Message]) -> str:
    """Hashes only what was asked, since each chat format sends the answer back in its own shape."""
    asked = [message["content"] for message in turn if message["role"] in ("system", "user")]
    return hashlib.blake2b(msgspec.json.encode(asked, order="sorted"), digest_size=8).hexdigest()
