"""Invented content, the same in every process."""

import json
import random
from functools import cache

_VOCABULARY = (
    "the a of and to in that with for on harbour ferry lantern crate tide morning keeper rope chart pier "
    "waits carries leaves returns counts mends before after slowly early northern quiet heavy spare seven"
)
_WORDS = _VOCABULARY.split()
DIMENSIONS = 1536
DOCUMENT = "[document]"  # Starts each text to embed, so that the server can count them in any format.


def tokens(count: int, seed: int = 0) -> list[str]:
    """Words with their leading space, and now and then something that JSON must escape or encode."""
    pick = random.Random(seed)
    pieces = [" " + pick.choice(_WORDS) for _ in range(count)]
    for index in range(11, count, 12):
        pieces[index] = pick.choice([".", ".", ",", ",", ",", ".\n\n", ' "yes"', " café"])
    pieces[0], pieces[-1] = "The", "."
    return pieces


def text(count: int, seed: int = 0) -> str:
    return "".join(tokens(count, seed))


def conversation(turns: int) -> list[dict[str, str]]:
    """Short questions and longer answers, starting with the user."""
    return [
        {"role": "assistant", "content": text(60, turn)}
        if turn % 2
        else {"role": "user", "content": text(20, turn)}
        for turn in range(turns)
    ]


@cache
def pages(search: int) -> list[dict[str, str]]:
    """The ten results of one search."""
    seeds = range(10 * search, 10 * search + 10)
    return [{"url": f"https://harbour.example/log/{seed}", "title": text(8, seed)} for seed in seeds]


def claims(pieces: list[str], searches: int) -> list[tuple[dict[str, str], list[str]]]:
    """An answer in runs of 25 tokens, each with the page that it cites."""
    starts = enumerate(range(0, len(pieces), 25))
    return [(pages(n % searches)[n % 10], pieces[start : start + 25]) for n, start in starts]


def manifest_json(crates: int) -> str:
    """About 200 bytes a crate."""
    rows = [
        {
            "number": number,
            "label": text(22, number),
            "weight_kg": 10.5 + number,
            "fragile": number % 3 == 0,
            "tags": random.Random(number).sample(_WORDS, 2),
        }
        for number in range(crates)
    ]
    return json.dumps(
        {"vessel": "Northern Lantern", "crates": rows}, ensure_ascii=False, separators=(",", ":")
    )


def image(size: int) -> bytes:
    """A PNG signature and then noise, which is as much as any client looks at."""
    return b"\x89PNG\r\n\x1a\n" + random.Random(0).randbytes(size - 8)


def cut(text: str, step: int) -> list[str]:
    return [text[start : start + step] for start in range(0, len(text), step)]


@cache
def _vector(seed: int) -> list[float]:
    pick = random.Random(seed)
    # Exact in 32 bits, so that they read the same as base64 and as decimals.
    return [pick.randrange(-256, 256) / 2048 for _ in range(DIMENSIONS)]


def vectors(count: int) -> list[list[float]]:
    return [_vector(index % 97) for index in range(count)]
