"""Error messages that quote what a file holds."""

_END = 300  # Characters kept of each end, where a message has its place and its remedy.


def one_line(message: object) -> str:
    """Short, and safe to print, however long or strange the text that `message` quotes."""
    text = str(message).strip()
    if len(text) > 2 * _END:
        text = f"{text[:_END]} ... {text[-_END:]}"
    text = "".join(c if c.isprintable() else " " if c == "\n" else ascii(c)[1:-1] for c in text)
    return text if len(text) <= 3 * _END else one_line(text)
