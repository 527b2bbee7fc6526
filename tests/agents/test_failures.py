"""Which errors are worth another attempt, and after how long."""

import asyncio
import time
from email.utils import formatdate

import httpx
import pytest

from supervisord_lite.runtime import Fail
from supervisord_lite.runtime.agents.failures import classify_error


def refusal(status, message="refused", **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return httpx.HTTPStatusError(
        message, request=None, response=httpx.Response(status, headers=headers)
    )


def ending(error, attempts=1):
    return asyncio.run(classify_error(error, lambda: asyncio.sleep(0, attempts), ()))


@pytest.mark.parametrize(
    ("error", "attempts", "seconds"),
    [
        (refusal(429, retry_after="2", retry_after_ms="1500"), 1, 1.5),
        (refusal(429, retry_after="soon"), 3, 4),
        (refusal(429, retry_after="-5"), 1, 0),
        (refusal(500), 9, 60),
        (ExceptionGroup("tools", [httpx.ConnectError("refused")]), 1, 1),
    ],
)
def test_a_temporary_error_is_tried_again(error, attempts, seconds):
    assert ending(error, attempts).after == seconds


def test_retry_after_may_be_a_date():
    date = formatdate(time.time() + 1000, usegmt=True)
    assert 900 < ending(refusal(429, retry_after=date)).after <= 1000


@pytest.mark.parametrize(
    "error", [refusal(404), refusal(429, "insufficient_quota"), refusal(429, retry_after="3601")]
)
def test_an_error_that_would_come_again_fails_the_run(error):
    assert type(ending(error)) is Fail


@pytest.mark.parametrize("status", [404, 500])
def test_the_text_of_an_http_error_is_logged_and_kept_from_the_client(status, capsys):
    failure = ending(refusal(status, "for url 'https://shop.test/?key=secret'"), attempts=10)
    assert str(failure).endswith(f"HTTPStatusError: HTTP {status}")
    assert "secret" not in str(failure)
    assert "key=secret" in capsys.readouterr().err


def test_the_cause_of_a_retry_is_logged(capsys):
    ending(refusal(500, "the bank is down"))
    assert capsys.readouterr().err == "trying again in 1 s: HTTPStatusError: the bank is down\n"


def test_an_unknown_error_stays_a_crash():
    assert ending(error := KeyError("bug")) is error
