"""FixedLength: cutting each piece into runs of a fixed number of characters."""

from jaxops.text.core.arrays import take
from jaxops.text.core.scans import last_marked, running_count
from jaxops.text.core.stream import Stage, Stream
from jaxops.text.core.struct import static, struct
from jaxops.text.load.spec import Spec

_MAX_LENGTH = (1 << 31) - 1


@struct
class FixedLength:
    length: int = static()

    def __call__(self, stream: Stream) -> Stream:
        characters = running_count(stream.is_lead)
        in_piece = characters - take(characters, last_marked(stream.piece_edges()[0]))
        return stream.split_at(stream.is_lead & (in_piece % self.length == 0))


def load(spec: Spec) -> tuple[Stage, ...]:
    length = spec.get("length", int, 5)
    if not 1 <= length <= _MAX_LENGTH:
        spec["length"].refuse(f"expected an integer from 1 to {_MAX_LENGTH}, found {length}")
    return (FixedLength(length),)
