"""Checks HTTP exchanges against an OpenAPI document."""

import json
import re

from jsonschema import Draft202012Validator

_DESCRIBED_HEADERS = ("retry-after", "etag", "content-location", "x-run-id", "x-session-id")
_USUAL_HEADERS = {"host", "accept", "accept-encoding", "connection", "user-agent", "authorization"}


def closed(schema):
    """The document lets answers gain fields, but here a field that is not described is an error."""
    if isinstance(schema, list):
        return list(map(closed, schema))
    if not isinstance(schema, dict):
        return schema
    strict = {"additionalProperties": False} if "properties" in schema else {}
    return strict | {key: closed(value) for key, value in schema.items()}


class Description:
    def __init__(self, document):
        self._document = closed(document)
        self.operations = {
            f"{method.upper()} {path}": operation
            for path, methods in self._document["paths"].items()
            for method, operation in methods.items()
        }
        self.seen = set()  # of routes, each with a status

    def route_of(self, request):
        asked = f"{request.method} {request.url.path}"
        [route] = [r for r in self.operations if re.fullmatch(re.sub("{.*?}", "[^/]+", r), asked)]
        return route

    def check(self, response):
        route, status = self.route_of(response.request), response.status_code
        operation, said = self.operations[route], f"{route}: {status} {response.text[:500]}"
        assert str(status) in operation["responses"], said
        described = operation["responses"][str(status)]
        headers = {name.lower() for name in described.get("headers", ())}
        assert {name for name in _DESCRIBED_HEADERS if name in response.headers} <= headers, said
        self._check_body(described, response, said)
        if response.is_success:
            self._check_request(operation, response.request, said)
        self.seen.add((route, status))

    def _check_request(self, operation, request, said):
        headers = {name for name in request.headers if not name.startswith("content-")}
        described = {parameter["name"].lower() for parameter in operation["parameters"]}
        assert {*request.url.params, *headers} - _USUAL_HEADERS <= described, said
        self._check_body(operation.get("requestBody", {}), request, said)

    def _check_body(self, described, message, said):
        if not message.content:
            return
        kind, content = message.headers["content-type"].split(";")[0], described.get("content", {})
        media = content.get(kind) or content.get(re.sub("/.*", "/*", kind))
        assert media, f"{kind} in {said}"
        validator = Draft202012Validator(
            media["schema"] | {"components": self._document["components"]},
            format_checker=Draft202012Validator.FORMAT_CHECKER,
        )
        if kind.endswith("json"):
            is_lines = kind == "application/x-ndjson"
            for value in message.content.splitlines() if is_lines else [message.content]:
                validator.validate(json.loads(value))
