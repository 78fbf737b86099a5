"""JSON in and out, including the half surrogate pairs that msgspec refuses."""

import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")


class WrittenFloat(float):
    """A JSON number that would not be written back with the same digits, such as 19.90. It keeps its text."""

    text: str


def keep_digits(text: str) -> float:
    """A `float_hook` for replies, in which a tool's arguments may be meant for a `Decimal`."""
    if repr(number := float(text)) != text:
        number = WrittenFloat(text)
        number.text = text
    return number


def _plain(value: object) -> str | msgspec.Raw:
    """msgspec refuses a subclass of str, such as an item of a numpy array."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, WrittenFloat):
        return msgspec.Raw(value.text)
    raise TypeError(f"Encoding objects of type {type(value).__name__} is unsupported")


_ENCODER = msgspec.json.Encoder(enc_hook=_plain)
encode, encode_into = _ENCODER.encode, _ENCODER.encode_into
ANY: msgspec.json.Decoder[Any] = msgspec.json.Decoder()
OBJECT = msgspec.json.Decoder(dict[str, Any])

# What `decode` raises for bytes that are not the JSON asked for.
MALFORMED = (ValueError, msgspec.DecodeError, RecursionError)


def decode(data: bytes | str, decoder: msgspec.json.Decoder[T], constant: Callable[[str], Any] = float) -> T:
    """`constant` reads NaN and Infinity, which are not JSON but which servers in Python write."""
    try:
        return decoder.decode(data)
    except MALFORMED as error:
        return decode_lenient(error, data, decoder, constant)


def decode_lenient(
    error: Exception,
    data: bytes | str,
    decoder: msgspec.json.Decoder[T],
    constant: Callable[[str], Any] = float,
) -> T:
    """The value of what `decoder` has refused with `error`, if it is JSON as some servers write it."""
    if isinstance(error, msgspec.ValidationError | RecursionError):
        raise error
    # Servers that count in UTF-16 cut an emoji between two deltas. Only `json` reads the halves.
    value: T = msgspec.convert(json.loads(data, parse_constant=constant), decoder.type)
    return value


def fix_surrogates(value: Any) -> Any:
    """Copy a JSON value, joining surrogate pairs and putting U+FFFD for each lone half."""
    if isinstance(value, str):
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, dict):
        return {fix_surrogates(key): fix_surrogates(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [fix_surrogates(item) for item in value]
    return value


def encode_fixing(value: Any) -> tuple[bytes, bool]:
    """Encode a value, and say whether it had to be mended first."""
    try:
        return encode(value), False
    except UnicodeEncodeError:
        return encode(fix_surrogates(value)), True


def to_text(value: Any) -> str:
    return encode_fixing(value)[0].decode()


def as_received(value: Any) -> str:
    """As `to_text`, but NaN and Infinity stay what they are, where msgspec writes null."""
    text = to_text(value)
    if "null" in text:
        try:
            json.dumps(value, allow_nan=False)
        except ValueError:
            return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text


def to_plain(value: Any) -> Any:
    """Any value as JSON values. Bytes are base64, amounts are text, and an unknown object is its `str`."""
    if value is None or type(value) in (str, int, bool):
        return value
    from pydantic_core import to_jsonable_python

    if isinstance(value, msgspec.Struct | Exception) and hasattr(value, "to_dict"):
        return value.to_dict()
    if isinstance(value, msgspec.Struct):
        return to_plain(msgspec.to_builtins(value, enc_hook=to_plain))
    if isinstance(value, Mapping):
        return {str(key): to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    if hasattr(value, "tolist"):  # An array, or one of NumPy's numbers.
        return to_plain(value.tolist())
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, WrittenFloat):
        value = float(value)
    return to_jsonable_python(value, by_alias=True, bytes_mode="base64", inf_nan_mode="null", fallback=str)


def digest(*values: Any) -> str:
    """A short name for some JSON values that is the same in every process and does not reveal them."""
    return hashlib.sha256(encode_fixing(values)[0]).hexdigest()[:24]
