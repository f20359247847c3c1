"""The documents that every tokenizer benchmark and comparison runs on."""

from pathlib import Path

DOCUMENT_BYTES = 1500


def read_documents(path: Path) -> list[str]:
    """The file in pieces of 1.5 KB, without the characters that a cut falls in."""
    data = path.read_bytes()
    cuts = range(0, len(data), DOCUMENT_BYTES)
    documents = [data[at : at + DOCUMENT_BYTES].decode(errors="ignore") for at in cuts]
    if not any(documents):
        raise SystemExit(f"{path} has no UTF-8 text")
    return documents
