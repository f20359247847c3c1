"""Regexes for the JSON numbers within a range."""

_FRACTION, _ZERO_FRACTION = r"(?:\.[0-9]+)?", r"(?:\.0+)?"


def in_range(low: int | None, high: int | None, *, fractions: bool) -> str | None:
    """The numbers from `low` to `high`, both included, with no exponent. None if there are none."""
    options = []
    if high is None or high >= 0:
        options += _magnitudes(max(low or 0, 0), high, fractions)
    if low is None or low < 0:
        least = 0 if high is None else max(-high, 0)
        least = least if fractions else max(least, 1)
        options += (f"-{each}" for each in _magnitudes(least, low and -low, fractions))
    return "|".join(options) or None


def between(low: int) -> str:
    """Numbers between `low` and `low + 1`, with too few digits for a float to round to either."""
    return (f"{low}" if low >= 0 else f"-{-low - 1}") + r"\.[0-9]{0,5}[1-9]"


def _magnitudes(low: int, high: int | None, fractions: bool) -> list[str]:
    if not fractions:
        return _naturals(low, high)
    below = [each + _FRACTION for each in _naturals(low, None if high is None else high - 1)]
    return below if high is None or high < low else [*below, f"{high}{_ZERO_FRACTION}"]


def _naturals(low: int, high: int | None) -> list[str]:
    """Each option is some leading digits, one range of digits, and then any digits."""
    if high is None:
        digits = len(str(low))
        return [*_naturals(low, 10**digits - 1), f"[1-9][0-9]{{{digits},}}"]
    options = []
    while low <= high:
        free = 0
        while low and low % 10 ** (free + 1) == 0 and low + 10 ** (free + 1) - 1 <= high:
            free += 1
        leading, first = divmod(low // 10**free, 10)
        last = min(9, (high + 1) // 10**free - 1 - 10 * leading)
        options.append(f"{leading or ''}[{first}-{last}][0-9]{{{free}}}")
        low = (10 * leading + last + 1) * 10**free
    return options
