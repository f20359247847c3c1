"""The documents that every tokenizer benchmark and comparison runs on."""

from pathlib import Path

DOCUMENT_BYTES = 1500


def cut_into_documents(data: bytes) -> list[str]:
    """Pieces of 1.5 KB, without the characters that a cut falls in."""
    cuts = range(0, len(data), DOCUMENT_BYTES)
    return [data[at : at + DOCUMENT_BYTES].decode(errors="ignore") for at in cuts]


def read_documents(path: Path) -> list[str]:
    documents = cut_into_documents(path.read_bytes())
    if not any(documents):
        raise SystemExit(f"{path} has no UTF-8 text")
    return documents
