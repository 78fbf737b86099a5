"""Answer a question from a folder of text files, with the passages that the answer rests on.

    python examples/ask_documents.py FOLDER "When does the ferry leave?" \\
        --embed openai:text-embedding-3-small --rerank cohere:rerank-v3.5 --chat anthropic:claude-sonnet-5-6

Embedding finds the passages that may matter, reranking picks the best, and the chat model cites them.
"""

import argparse
import asyncio
import codecs
import math
import sys
import textwrap
from pathlib import Path

from llmclient import ChatMessage, Document, LlmClient, LlmError, Response

PASSAGE_LENGTH = 800  # Characters. Even the smallest embedding models take this much.


def read_passages(folder: Path) -> list[tuple[str, str]]:
    """Each paragraph of each file, with the file's name."""
    passages = []
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder)
        if not path.is_file() or any(part.startswith(".") for part in name.parts):
            continue
        if path.suffix.lower() not in (".txt", ".md"):
            print(f"Left out, since it is not .txt or .md: {name}", file=sys.stderr)
            continue
        is_wide = path.read_bytes().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        try:
            text = path.read_text(encoding="utf-16" if is_wide else "utf-8-sig")
        except UnicodeDecodeError:
            sys.exit(f"{path} is not UTF-8: save it as that")
        for paragraph in text.split("\n\n"):
            passages += [(str(name), piece) for piece in textwrap.wrap(paragraph, PASSAGE_LENGTH)]
    return passages


def similarity(one: list[float], other: list[float]) -> float:
    return sum(a * b for a, b in zip(one, other, strict=True)) / (math.hypot(*one) * math.hypot(*other))


async def ask(
    client: LlmClient, question: str, passages: list[tuple[str, str]], args: argparse.Namespace
) -> Response[None]:
    embedded = await client.embed([question, *(text for _, text in passages)], providers=args.embed)
    asked, *vectors = embedded.vectors
    nearest = sorted(range(len(passages)), key=lambda index: -similarity(asked, vectors[index]))
    candidates = [passages[index] for index in nearest[:20]]

    ranked = await client.rerank(question, [text for _, text in candidates], args.top, providers=args.rerank)
    best = [candidates[result.index] for result in ranked.results]
    print("Read:", ", ".join(dict.fromkeys(name for name, _ in best)))

    documents = [Document(text, title=name) for name, text in best]
    return await client.generate([ChatMessage("user", [*documents, question])], max_tokens=args.max_tokens)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("question")
    for role in ("embed", "rerank", "chat"):
        parser.add_argument(f"--{role}", required=True, metavar="VENDOR:MODEL")
    parser.add_argument("--top", type=int, default=3, help="how many passages the chat model reads")
    parser.add_argument("--max-tokens", type=int)
    args = parser.parse_args()
    if not (passages := read_passages(args.folder)):
        sys.exit(f"{args.folder} has no .txt or .md file with any text")

    try:
        async with LlmClient(args.chat, defaults={"temperature": 0}) as client:
            response = await ask(client, args.question, passages, args)
    except LlmError as error:
        sys.exit(str(error))
    print(response.content)
    for citation in response.citations:
        print(f'- {citation.title}: "{citation.quote}"')
    if not response.citations:
        print("The answer cites no passage, so check it yourself.")


if __name__ == "__main__":
    asyncio.run(main())
