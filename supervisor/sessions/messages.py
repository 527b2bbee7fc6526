"""Checks a caller's options, and builds the messages for sessions, jobs and batches of jobs.

A job's session is named after its run. With an idempotency key it is named after the key instead,
so a repeated request reaches the same session, where the usual idempotency check finds its run.
"""

import hashlib
import time
from collections.abc import Iterable

from supervisord_lite.runtime.durations import LONGEST
from supervisord_lite.runtime.errors import Violation
from supervisord_lite.runtime.values import Codec

from ..core.errors import BadRequest
from ..core.idempotency import check_idempotency_key
from ..core.keys import key_of
from ..core.outcomes import refusal_of
from ..core.sending import Terms, check_if_busy, check_priority
from ..ids import new_id, node_time
from .rules.messages import Message, job_name


def to_session(key: str, body: bytes, terms: Terms) -> Message:
    """Builds a message to a named session. `body` comes from `Sessions.encode` or the codec."""
    _check(terms)
    return _message(key, new_id(), body, terms, job=False)


def job(worker: str, body: bytes, terms: Terms) -> Message:
    _check(terms)
    return _job(worker, _label(terms), body, terms)


def batch(
    worker: str, texts: Iterable[bytes], first: int, terms: Terms, codec: Codec
) -> list[Message]:
    """Builds jobs numbered from `first`. The same key, number and body identify the same job.

    The list stops before the first text that is not valid JSON or is over a limit. If that is the
    very first text, the error is raised.
    """
    _check(terms)
    label = _label(terms)
    jobs: list[Message] = []
    for number, text in enumerate(texts, first):
        try:
            body = codec.message_from(text)
        except Violation as error:
            if jobs:
                break
            raise refusal_of(error) from None
        # The number comes before the body's digest so that a batch's rows are adjacent in the
        # store's indexes.
        jobs.append(_job(worker, label and f"{label}-{number:09}-{_digest(body, 6)}", body, terms))
    if not jobs:
        raise BadRequest("bad_request", "the batch is empty; send one line of JSON for each job")
    return jobs


def _job(worker: str, label: str | None, body: bytes, terms: Terms) -> Message:
    run = new_id()
    return _message(key_of(worker, job_name(label or run)), run, body, terms, job=True)


def _message(key: str, run: str, body: bytes, terms: Terms, *, job: bool) -> Message:
    return Message(
        key,
        run,
        body,
        node_time(),
        terms.idempotency,
        terms.timeout,
        terms.deadline,
        job=job,
        delay=terms.delay,
        at=terms.at,
        if_busy=terms.if_busy,
        priority=terms.priority,
        traceparent=terms.traceparent,
    )


def _label(terms: Terms) -> str | None:
    return terms.idempotency and _digest(terms.idempotency.encode(), 16)


def _digest(data: bytes, size: int) -> str:
    return hashlib.blake2b(data, digest_size=size).hexdigest()


def _check(terms: Terms) -> None:
    if terms.idempotency is not None:
        check_idempotency_key(terms.idempotency)
    if terms.timeout is not None and not 0 <= terms.timeout <= LONGEST:
        raise BadRequest("bad_parameter", "the timeout must be between zero and 100 years")
    check_priority(terms.priority)
    check_if_busy(terms.if_busy)
    if terms.delay is not None or terms.at is not None:
        _check_delay(terms)


def _check_delay(terms: Terms) -> None:
    if terms.delay is not None and terms.at is not None:
        raise BadRequest("bad_parameter", "give a message `delay` or `at`, and not both")
    if not 0 <= (terms.delay or max((terms.at or 0) - time.time(), 0)) <= LONGEST:
        raise BadRequest("bad_parameter", "the delay must be between zero and 100 years")
    if terms.if_busy != "wait":
        problem = f"if_busy={terms.if_busy} acts at once, so it can't go with `delay` or `at`"
        raise BadRequest("bad_parameter", problem)
