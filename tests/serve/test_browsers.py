"""Web pages may call the server from the origins in `cors_origins`, and from no others."""

from contextlib import closing
from unittest import mock

import pytest

from ssd_runtime import InputError
from ssd_tune.serve.origins import parse_origin
from support.serving import also_serving

PAGE, KEY = "http://localhost:3000", {"Authorization": "Bearer key"}
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-own"}


def from_page(site, origin, method, headers, body=None):
    with closing(site.connect()) as connection:
        connection.request(method, "/v1/completions", body, {"Origin": origin, **headers})
        with connection.getresponse() as response:
            return response.status, response.getheader("access-control-allow-origin")


@pytest.mark.parametrize("allowed", [PAGE, "*"])
def test_preflights_need_no_key_and_every_answer_has_the_header(engine, allowed):
    with also_serving(engine, api_key="key", cors_origins=[allowed]) as site:
        assert from_page(site, PAGE, "OPTIONS", PREFLIGHT) == (200, allowed)
        assert from_page(site, PAGE, "POST", KEY, '{"prompt": "x"}') == (200, allowed)
        assert from_page(site, PAGE, "POST", KEY, '{"prompt": "x", "stream": true}') == (200, allowed)
        assert from_page(site, PAGE, "POST", KEY, "{") == (400, allowed)
        assert from_page(site, PAGE, "POST", PREFLIGHT, '{"prompt": "x"}') == (401, allowed)
        with mock.patch.object(engine, "submit", side_effect=ZeroDivisionError):
            assert from_page(site, PAGE, "POST", KEY, '{"prompt": "x"}') == (500, allowed)
        other = from_page(site, "http://localhost:3001", "OPTIONS", PREFLIGHT)
        assert other == ((200, "*") if allowed == "*" else (400, None))


def test_no_origin_is_allowed_by_default(site):
    assert from_page(site, PAGE, "OPTIONS", PREFLIGHT) == (405, None)


@pytest.mark.parametrize(
    ("typed", "origin"),
    [
        ("*", "*"),
        (" HTTP://LocalHost:3000/", PAGE),
        ("https://chat.example:443", "https://chat.example"),
        ("http://chat.example:443", "http://chat.example:443"),
        ("http://[::1]:80", "http://[::1]"),
        ("chrome-extension://abcdef", "chrome-extension://abcdef"),
    ],
)
def test_an_origin_is_spelt_as_a_browser_spells_it(typed, origin):
    assert parse_origin(typed) == origin


@pytest.mark.parametrize(
    "typed",
    [
        *("", "null", "localhost:3000", "htps://chat.example", "http:/chat.example", "http://a:99999"),
        *("https://chat.example/app", "https://*.example", "http://me@chat.example", "https://café.example"),
    ],
)
def test_what_no_browser_would_send_is_refused(typed):
    with pytest.raises(InputError, match="no origin"):
        parse_origin(typed)
