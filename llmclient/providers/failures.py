"""Reading a provider's error, in any of the envelopes in use, and choosing its class.

One reader serves all formats, since servers answer one format's requests with another's envelope.
Status and vendor codes decide; phrases only where a vendor gives nothing else.
"""

import re
from collections.abc import Mapping
from typing import Any

from llmclient import codec, errors
from llmclient.core.response import FinishReason
from llmclient.providers.headers import retry_after, spent_for

_STATUS_OF_CODE = {
    code: status
    for status, codes in {
        400: "invalid_request_error invalid_argument failed_precondition invalid_prompt validationexception",
        401: "authentication_error invalid_api_key unauthenticated",
        403: "permission_error permission_denied",
        404: "not_found_error not_found",
        413: "request_too_large",
        429: "rate_limit_error rate_limit_exceeded slow_down resource_exhausted throttlingexception",
        500: "api_error server_error internal internalserverexception modelstreamerrorexception",
        503: "server_is_overloaded unavailable unavailable_error serviceunavailableexception",
        504: "timeout_error deadline_exceeded",
        529: "overloaded_error",
    }.items()
    for code in codes.split()
}
# Vendors whose codes are numbers of their own. MiniMax sends these under status 200.
_STATUS_OF_MINIMAX_CODE = {
    **dict.fromkeys((1026, 1027, 1042, 2013), 400),
    **dict.fromkeys((1004, 2049), 401),
    **dict.fromkeys((1008, 2056), 402),
    **dict.fromkeys((1002, 1039, 1041, 2045), 429),
}
_BILLING_CODES = re.compile(
    r"billing_\w+|insufficient_(user_)?(quota|balance|credits|funds)|credit_balance_exhausted"
    r"|\w*spend_limit_(reached|exceeded)|(organization_)?usage_limit_(reached|exceeded)|\w*perday[\w-]*"
    r"|servicequotaexceededexception|exceeded_current_quota_error|blocked_api_access|arrearage"
    r"|credit_limit|budget_exceeded|payment_required"
    r"|1113|13(0[89]|1[013-9]|2[01])"  # Z.ai's.
)
# Not "billing" or "quota" alone: Gemini's ordinary rate limit has both words.
_BILLING = re.compile(
    r"(credit|account) balance is (too low|insufficient)|api usage limits|(no|out of|not enough) credits?\b"
    r"|insufficient (account )?(balance|credits|funds)|used all available credits|requires more credits"
    r"|credits? (are|is|have been) (depleted|exhausted)|depleted your .{0,30}credits|credit limit exceeded"
    r"|(exceeded|reached) .{0,30}spend(ing)? (cap|limit)|spend(ing)? (cap|limit) .{0,30}(exceeded|reached)"
    r"|(enable|set up) billing|billing (is not|to be) enabled|billing hard limit|account is not active"
    r"|billing account .{0,60}(disabled|closed|not found)|invalid_payment_instrument|payment required"
    r"|key limit exceeded|account is in good standing|(weekly|monthly|session) usage limit|余额不足"
)
# The model botched its answer to a sound request, so the next try may well work.
_BOTCHED_CODES = {"tool_use_failed", "json_validate_failed", "output_parse_failed"}
_BOTCHED = re.compile(
    r"error parsing tool call|model produced invalid sequence|failed to parse tool call arguments as json"
    r"|failed to (generate|validate) json"
)
# What one prompt holds is refused, under a status that would otherwise blame the key or the server.
_PROMPT_CODES = re.compile(
    r"\w*(policy_violation|_policy|content_filter|moderation\w*|data_inspection_failed)"
    r"|(invalid|empty|unsupported)_(\w+_)?(image|audio|file|prompt)\w*|image_\w+|failed_to_download_image"
)
_PROMPT = re.compile(
    r"(input|prompt|request|content) was (flagged|blocked)|requires moderation|request blocked: "
    r"|failed to (decode|load) (the )?image"
    r"|violates? (our |the )?(usage|content) (guidelines|polic)|blocked by .{0,40}(guardrail|content filter)"
)
# A prompt over the account's tokens a minute never fits, however long the caller waits.
_OVER_RATE = re.compile(r"request too large for")
_CONTEXT_CODES = {"context_length_exceeded", "exceed_context_size_error"}
_CONTEXT = re.compile(
    r"(prompt|input) (is )?too long|input token count|number of tokens allowed|input tokens exceeded"
    r"|maximum (context|prompt) length|reduce the length of the messages|exceeds the available context"
    r"|((longer|greater) than|exceeds?) the (model's )?context (length|window)|exceeded max context length"
    r"|exceed context limit|`max_new_tokens` must be <=|longer than the maximum model length"
    r"|prompt sequence length is greater|is too large to process|loaded with context length of only"
    r"|maximum input length|exceeded model token limit|context (window|size) (has been |was )?exceed"
    r"|range of input length|prompt exceeds max length|too many input tokens|must have less than \d+ tokens"
)
_BAD_KEY = re.compile(r"incorrect api key|api key not valid|invalid api key")
_NO_MODEL_CODES = {"model_not_found", "invalid_model"}
_NO_MODEL = re.compile(r"model not found|model identifier is invalid|not a valid model|model not exist")
_PERMANENT = re.compile(
    r"jinja|no user query|roles must alternate|must be at the beginning|chat template|template: "
    r"|(input|parameter|param) is not supported|invalid json schema|json schema conversion failed"
)
_BLAMING_PHRASES: dict[type[errors.ProviderError], re.Pattern[str]] = {
    errors.BillingError: _BILLING,
    errors.AuthenticationError: _BAD_KEY,
    errors.ModelNotFoundError: _NO_MODEL,
}
_MESSAGE_KEYS = ("message", "Message", "detail", "msg", "error_msg", "error_message")
# Vendors keep adding finish reasons, so these go by the words in them.
_FINISH_BOTCHED = re.compile(
    r"malformed|invalid|unexpected_tool|too_many|enforcement|reasoning_deadline|missing"
)
_FINISH_BLOCKED = re.compile(
    r"safety|sensitive|filter|block|prohibit|guardrail|refus|recitation|toxic|^language$"
)
_FINISH_LENGTH = re.compile(r"length|max_\w*tokens|token_limit|context_window|error_limit")
_FINISH_FAILED = re.compile(r"error|fail|abort|cancel|interrupt|time_?out|insufficient|overload|unavailable")


def read_error(status: int, headers: Mapping[str, str], body: bytes) -> errors.ProviderError:
    """The error for a reply whose status is not 2xx."""
    payload = parse_or_text(body)
    if 300 <= status < 400:  # Following it would take the key along.
        payload = "it answered with a redirect, which is never followed: check base_url"
    elif status == 407:
        payload = "the proxy wants credentials that its variable does not hold"
    error = classify(payload, status, headers)
    if (should_retry := headers.get("x-should-retry")) in ("true", "false"):
        hopeless = isinstance(error, errors.BillingError | errors.ContextLengthError)
        error.retryable = error.code == errors.BAD_ANSWER or (should_retry == "true" and not hopeless)
    return error


def parse_or_text(body: bytes) -> Any:
    try:
        return codec.decode(body, codec.ANY)
    except codec.MALFORMED:
        return body.decode(errors="replace")


def read_failure(body: bytes, unanswered: bool = False) -> errors.ProviderError | None:
    """The failure that a body or frame states under status 200, if it states one.

    `unanswered` says that it holds no answer, so that any message in it is taken for the reason.
    """
    fields = parse_or_text(body)
    if isinstance(fields, list) and len(fields) == 1:
        fields = fields[0]
    if not isinstance(fields, dict):
        return None
    for base in _dicts(fields.get("base_resp")):
        if code := base.get("status_code"):
            status = _STATUS_OF_MINIMAX_CODE.get(code) if isinstance(code, int) else None
            return classify({"message": base.get("status_msg"), "type": str(code), "status_code": status})
    stated = (
        is_stated(fields.get("error"))
        or fields.get("success") is False
        or "error" in (fields.get("object"), fields.get("type"), fields.get("status"))
        or (unanswered and any(fields.get(key) and isinstance(fields[key], str) for key in _MESSAGE_KEYS))
    )
    return classify(fields) if stated else None


def is_stated(error: Any) -> bool:
    """Some servers send an `error` with nothing in its fields beside every answer."""
    return any(error.values()) if isinstance(error, dict) else bool(error)


def unless_echoed(error: errors.ProviderError, sent: bytes) -> errors.ProviderError:
    """Words that a refusal only quotes from the request must not rest a provider for everyone."""
    phrases = _BLAMING_PHRASES.get(type(error))
    if phrases is None or error.status not in (400, 422):
        return error
    found = [match[0].encode(errors="replace") for match in phrases.finditer(error.message.lower())]
    if found and all(phrase in sent.lower() for phrase in set(found)):
        return errors.BadRequestError(
            error.message, status=error.status, code=error.code, request_id=error.request_id
        )
    return error


def read_finish(raw: str) -> FinishReason:
    """For a finish reason that is not in its format's table. Raises if it names a failure."""
    word = raw[:200].lower()
    if _FINISH_BOTCHED.search(word):
        message = f"the provider marked its own answer as {raw[:200]}"
        raise errors.InvalidResponseError(message, code=errors.BAD_ANSWER)
    if _FINISH_BLOCKED.search(word):
        return "content_filter"
    if _FINISH_LENGTH.search(word):
        return "length"
    if _FINISH_FAILED.search(word):
        raise errors.UnavailableError(f"the provider failed while answering: {raw[:200]}", code=raw[:200])
    return "other"


def classify(
    payload: Any, status: int | None = None, headers: Mapping[str, str] | None = None
) -> errors.ProviderError:
    """The error that a JSON value describes. One inside a 200 has no status, and gets the one it implies."""
    headers = headers or {}
    if isinstance(payload, list) and payload:
        payload = payload[0]
    outer = payload if isinstance(payload, dict) else {"message": payload}
    inner = outer.get("error") or outer
    fields = {**outer, **inner} if isinstance(inner, dict) else {**outer, "message": inner}
    details = _dicts(fields.get("details"))
    message = _message(fields)
    codes = _codes(fields, details, headers)
    lowered = [code.lower() for code in codes]
    status = status or _implied_status(fields, lowered)
    text = message[:2000].lower() + message[2000:][-2000:].lower()
    if _BOTCHED_CODES.intersection(lowered) or _BOTCHED.search(text):
        return errors.InvalidResponseError(message, status=status, code=errors.BAD_ANSWER)
    kind = _kind(status, lowered, text)
    if kind is errors.AuthenticationError and any(
        "flagged_input" in item for item in _dicts(fields.get("metadata"))
    ):
        kind = errors.BadRequestError
    delay = next((item["retryDelay"] for item in details if isinstance(item.get("retryDelay"), str)), None)
    wait = retry_after(headers, delay)
    body_id = fields.get("request_id")
    return kind(
        message,
        status=status,
        code=codes[0] if codes else None,
        retryable=False if status in (424, 501) or (status and status < 400) else None,
        retry_after=spent_for(headers) if wait is None and status == 429 else wait,
        request_id=body_id if isinstance(body_id, str) else None,
    )


def _dicts(value: Any) -> list[dict[str, Any]]:
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict)]


def _message(fields: dict[str, Any]) -> str:
    said = next(filter(None, map(fields.get, _MESSAGE_KEYS)), "no reason was given")
    try:
        message = said if isinstance(said, str) else codec.to_text(said)
    except RecursionError:
        message = "the reason is nested too deeply to show"
    for metadata in _dicts(fields.get("metadata")):  # OpenRouter keeps the upstream's words here.
        if isinstance(metadata.get("raw"), str):
            message += f": {metadata['raw']}"
    return message


def _codes(fields: dict[str, Any], details: list[dict[str, Any]], headers: Mapping[str, str]) -> list[str]:
    """The vendor's names for the error, the most specific first."""
    found = [item.get(key) for item in details for key in ("error_code", "reason")]
    found += [fields.get("code"), fields.get("type"), fields.get("status")]
    found.append(headers.get("x-amzn-errortype", "").partition(":")[0])
    found += [quota.get("quotaId") for item in details for quota in _dicts(item.get("violations"))]
    return [code[:200] for code in found if isinstance(code, str) and code not in ("", "error")]


def _implied_status(fields: dict[str, Any], codes: list[str]) -> int | None:
    for key in ("status_code", "code", "status"):
        value = fields.get(key)
        if isinstance(value, int | str) and re.fullmatch(r"[45]\d\d", str(value)):
            return int(value)
    return next((_STATUS_OF_CODE[code] for code in codes if code in _STATUS_OF_CODE), None)


def _kind(status: int | None, codes: list[str], text: str) -> type[errors.ProviderError]:
    if _OVER_RATE.search(text) and "per day" not in text:  # Groq's also links to its billing page.
        return errors.ContextLengthError
    if status == 402 or any(map(_BILLING_CODES.fullmatch, codes)) or _BILLING.search(text):
        return errors.BillingError
    if "failed_precondition" in codes and "billing" in text:
        return errors.BillingError
    if status not in (401, 429) and (any(map(_PROMPT_CODES.fullmatch, codes)) or _PROMPT.search(text)):
        return errors.BadRequestError
    if status in (401, 403) or "api_key_invalid" in codes or (status == 400 and _BAD_KEY.search(text)):
        return errors.AuthenticationError
    if status == 429:
        return errors.RateLimitError
    if _CONTEXT_CODES.intersection(codes) or _CONTEXT.search(text):
        return errors.ContextLengthError
    if status == 404 or _NO_MODEL_CODES.intersection(codes) or (status == 400 and _NO_MODEL.search(text)):
        return errors.ModelNotFoundError
    if status is None or status >= 500 or status in (407, 408, 409, 424, 498):
        return errors.BadRequestError if _PERMANENT.search(text) else errors.UnavailableError
    return errors.BadRequestError if status >= 400 else errors.InvalidResponseError
