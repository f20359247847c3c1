"""Sequence packing: `pack`, `pack_stream` and `unpack`."""
