"""What a reply's headers say: its id, its cost, and how long to wait."""

import math
import re
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal

from llmclient.core.prices import dollars

_REQUEST_IDS = ("x-request-id", "request-id", "apim-request-id", "mistral-correlation-id", "x-amzn-requestid")
_RESETS = {
    **{f"x-ratelimit-remaining{s}": f"x-ratelimit-reset{s}" for s in ("", "-requests", "-tokens")},
    **{
        f"anthropic-ratelimit-{what}-remaining": f"anthropic-ratelimit-{what}-reset"
        for what in ("requests", "tokens", "input-tokens", "output-tokens")
    },
}
_DURATION = re.compile(r"(\d{1,9}(?:\.\d{1,12})?)(ms|[smhd])")
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}


def request_id(headers: Mapping[str, str]) -> str | None:
    for name in _REQUEST_IDS:
        if value := headers.get(name):
            return value
    return None


def reported_cost(headers: Mapping[str, str]) -> Decimal | None:
    """What a LiteLLM gateway billed. It says 0 when it has no price, and before a stream."""
    said = headers.get("x-litellm-response-cost")
    return (dollars(said) or None) if said else None


def retry_after(headers: Mapping[str, str], from_body: str | None) -> float | None:
    """The first usable hint, in seconds."""
    for text, unit in (
        (headers.get("retry-after-ms"), 0.001),
        (headers.get("retry-after"), 1),
        (from_body, 1),
        (headers.get("x-amz-retry-after"), 0.001),
    ):
        if text and (seconds := _seconds(text, unit, headers)) is not None:
            return seconds
    return None


def spent_for(headers: Mapping[str, str]) -> float | None:
    """Seconds until the reset, if the rate-limit headers say that nothing is left."""
    longest = 0.0
    for remaining in _RESETS:
        if headers.get(remaining) in ("0", "0.0"):
            longest = max(longest, _seconds(headers.get(_RESETS[remaining], ""), 1, headers) or 0)
    return longest or None


def _seconds(text: str, unit: float, headers: Mapping[str, str]) -> float | None:
    """Read a number, a duration such as `6m0s`, a Unix time or a date."""
    text = text.strip()
    try:
        number = float(text) * unit
    except ValueError:
        if text and not _DURATION.sub("", text):
            return sum(float(amount) * _UNITS[name] for amount, name in _DURATION.findall(text))
        moment = _moment(text)
    else:
        if not math.isfinite(number) or number < 0:
            return None
        if number < 1e9:
            return number
        moment = number / 1000 if number > 1e12 else number
    if moment is None:
        return None
    # The server's clock, which shows only whole seconds, is used when ours is clearly off.
    now, server_now = time.time(), _moment(headers.get("date", ""))
    return max(0.0, moment - (server_now if server_now and abs(server_now - now) > 5 else now))


def _moment(text: str) -> float | None:
    from email.utils import parsedate_to_datetime

    try:
        moment = datetime.fromisoformat(text) if text[:4].isdigit() else parsedate_to_datetime(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return None
