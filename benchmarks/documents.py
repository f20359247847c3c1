"""The documents that every tokenizer benchmark and comparison runs on."""

from pathlib import Path

DOCUMENT_BYTES = 1500


def cut_into_documents(data: bytes, size: int = DOCUMENT_BYTES) -> list[str]:
    """Pieces of `size` bytes, without the characters that a cut falls in."""
    cuts = range(0, len(data), size)
    return [data[at : at + size].decode(errors="ignore") for at in cuts]


def read_documents(path: Path) -> list[str]:
    documents = cut_into_documents(path.read_bytes())
    if not any(documents):
        raise SystemExit(f"{path} has no UTF-8 text")
    return documents
