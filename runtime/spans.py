"""OpenTelemetry spans for runs and steps. Imported only if the application uses OpenTelemetry."""

import os
from typing import Any

from opentelemetry import context, trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from . import wire
from .errors import Parked, retry_in
from .serving import SERVING, Serving

_W3C = TraceContextTextMapPropagator()
_TRACER = trace.get_tracer("supervisord_lite")  # this also uses a provider that is set later
_NO_PROVIDER = (trace.ProxyTracerProvider, trace.NoOpTracerProvider)
_OUTCOMES: dict[type, str] = {
    wire.Done: "done",
    wire.Failed: "failed",
    wire.Raised: "raised",
    wire.Stopped: "cancelled",
    wire.Parked: "parked",
    wire.Postponed: "retry",
}


class _Span:
    def __init__(self, span: trace.Span) -> None:
        self._span = span
        self._token = context.attach(trace.set_span_in_context(span))

    def end(self, outcome: wire.Ending | wire.Step | BaseException) -> None:
        name, error = _OUTCOMES.get(type(outcome), ""), None
        match outcome:
            case wire.Failed(_, reason, message):
                error = f"{reason}: {message}"
            case wire.Raised(_, summary, traceback):
                error, (kind, _, message) = summary, summary.partition(": ")
                facts = {"type": kind, "message": message, "stacktrace": traceback}
                self._span.add_event("exception", {f"exception.{k}": v for k, v in facts.items()})
            case wire.Step(status=status):
                name, error = status, "the step raised Fail" if status == "failed" else None
            case BaseException() if retry_in(outcome) is not None:
                name = "retry"
            case Exception():
                name, error = "raised", type(outcome).__name__
                self._span.record_exception(outcome)
            case BaseException():
                name = "parked" if isinstance(outcome, Parked) else "cancelled"
        self._span.set_attribute("supervisord_lite.outcome", name)
        if error:
            self._span.set_status(trace.StatusCode.ERROR, error)
        context.detach(self._token)
        self._span.end()


def traceparent() -> str | None:
    headers: dict[str, str] = {}
    _W3C.inject(headers)
    return headers.get("traceparent")


def of_pass(serving: Serving, attempt: int) -> _Span | None:
    if not _is_configured():
        return None
    headers = {"traceparent": serving.traceparent} if serving.traceparent else {}
    worker = os.environ.get("SUPERVISORD_LITE_NAME", "")
    attributes = _attributes(serving, worker=worker, attempt=attempt)
    name, parent = f"run {worker}".strip(), _W3C.extract(headers)
    return _Span(_TRACER.start_span(name, parent, trace.SpanKind.CONSUMER, attributes))


def of_step(name: str) -> _Span | None:
    if not _is_configured():
        return None
    attributes = _attributes(SERVING.get(), step=name)
    return _Span(_TRACER.start_span(f"step {name}", attributes=attributes))


def _is_configured() -> bool:
    """Whether the application has set a tracer provider. Many libraries only import the API."""
    return not isinstance(trace.get_tracer_provider(), _NO_PROVIDER)


def _attributes(serving: Serving | None, **more: Any) -> dict[str, Any]:
    named = {"session": serving.session, "run": serving.run} if serving else {}
    return {f"supervisord_lite.{key}": value for key, value in (named | more).items()}
