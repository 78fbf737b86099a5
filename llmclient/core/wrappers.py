"""Other people's text inside tags, which it can neither close nor open again."""

import re

from msgspec.structs import replace

from llmclient.core.messages import Document, Media, Text


def tagged(tag: str, text: str, gap: str = "") -> str:
    safe = re.sub(rf"<(?=\s*+/?\s*+{tag})", "&lt;", text, flags=re.IGNORECASE)
    return f"<{tag}>{gap}{safe}{gap}</{tag}>"


def wrap_document(document: Document, id: int | None = None) -> list[Text | Media]:
    """A document for a format that has no such part. A file follows its heading."""
    fields = {"Id": id and str(id), "Title": document.title, "URL": document.url}
    heading = "".join([f"{name}: {' '.join(value.split())}\n" for name, value in fields.items() if value])
    if isinstance(media := document.content, Media):
        label = Text(tagged("document", f"{heading}The file is attached next.", "\n"))
        return [label, replace(media, cache=document.cache)]
    return [Text(tagged("document", f"{heading}\n{document.content}".lstrip("\n"), "\n"), document.cache)]
