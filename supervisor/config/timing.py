"""Parsers for the keys that say when a schedule ticks. Each error says what to write."""

from datetime import UTC, datetime
lazy import zoneinfo

lazy import cronsim

from supervisord_lite.runtime.durations import seconds_in

from .spelling import nearest

_SHORTEST_INTERVAL = 0.01  # seconds
_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_FIELDS = {
    "second": "0-59",
    "minute": "0-59",
    "hour": "0-23",
    "day-of-month": "1-31 or L",
    "month": "1-12 or JAN-DEC",
    "day-of-week": "0-7 or SUN-SAT",
}
_FORM = 'write minute, hour, day, month and weekday, like "0 3 * * *"'


def cron(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"it must be a string; {_FORM}")
    fields = _NICKNAMES.get(value.strip().lower(), value).split()
    if fields and fields[0].startswith("@"):
        raise ValueError(f"{value!r} is not one of {', '.join(_NICKNAMES)}; or {_FORM}")
    if len(fields) not in (5, 6):
        raise ValueError(f"{value!r} does not have five fields; {_FORM}")
    # One field at a time, as cronsim gives the same error for day 32 as for the 30th of February.
    for place, (name, field) in enumerate(zip(_FIELDS, ["0", *fields][-6:], strict=True)):
        if not _parses(["*"] * place + [field] + ["*"] * (5 - place)):
            fix = f"write {_FIELDS[name]}, *, a list (a,b), a range (a-b) or a step (*/n)"
            raise ValueError(f"{value!r} has a bad {name}, {field!r}; {fix}")
    if not _parses(fields):
        raise ValueError(f"{value!r} never matches; choose a day that its month has")
    return " ".join(fields)


def _parses(fields: list[str]) -> bool:
    try:
        cronsim.CronSim(" ".join(fields), datetime.now(UTC))
    # Cronsim raises AssertionError for a field like "MON#1/2".
    except cronsim.CronSimError, AssertionError, ValueError:
        return False
    return True


def interval(value: object) -> float:
    if (seconds := seconds_in(str(value))) < _SHORTEST_INTERVAL:
        raise ValueError('it must be "10ms" at least')
    return seconds


def timezone(value: object) -> str:
    if (name := str(value).strip()).upper() == "UTC":
        return "UTC"
    try:
        return zoneinfo.ZoneInfo(name).key
    except zoneinfo.ZoneInfoNotFoundError, ValueError, OSError:
        known = sorted(zoneinfo.available_timezones())
    if not known:
        raise ValueError("this machine has no list of timezones; install the tzdata package")
    city = name.lower().replace(" ", "_").rpartition("/")[2]
    same_city = [zone for zone in known if zone.lower().rpartition("/")[2] == city]
    fix = nearest(name, same_city, 0) or nearest(name, known, 0.7)
    raise ValueError(f"{value!r} is not a timezone; {fix or 'write like "Europe/Berlin"'}")
