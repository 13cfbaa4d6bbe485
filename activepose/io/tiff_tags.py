"""A bound on the metadata of a TIFF file. libtiff loads every tag, and many tags can refer to the same bytes."""

import struct
from pathlib import Path

_BYTES_BY_TYPE = {1: 1, 2: 1, 3: 2, 4: 4, 6: 1, 7: 1, 8: 2, 9: 4, 11: 4, 13: 4}
_MAX_TYPE_BYTES = 8
_MAX_TAG_COUNT = 0xFFFF
_MAX_SHARED_BYTES = 10_000_000


def check_tiff_tag_sizes(path: Path) -> None:
    """Check that the tags of a TIFF or BigTIFF file's first image do not expand far beyond the file's size.

    Raises:
        ValueError: They do, or the list of tags is truncated.
    """
    file_bytes = path.stat().st_size
    with path.open("rb") as file:
        header = file.read(16)
        byte_order = "<" if header.startswith(b"II") else ">"
        layouts = ("8xQ", "Q", "2xHQ8x") if b"+" in header[:4] else ("4xI", "H", "2xHI4x")
        offset_struct, count_struct, entry_struct = (struct.Struct(byte_order + layout) for layout in layouts)
        try:
            file.seek(min(offset_struct.unpack_from(header)[0], file_bytes))
            tag_count = min(count_struct.unpack(file.read(count_struct.size))[0], _MAX_TAG_COUNT)
            entries = list(entry_struct.iter_unpack(file.read(tag_count * entry_struct.size)))
        except struct.error:
            raise ValueError("its header is truncated or corrupt") from None
    tag_sizes = [_BYTES_BY_TYPE.get(tag_type, _MAX_TYPE_BYTES) * value_count for tag_type, value_count in entries]
    # Readers skip a tag that is larger than the file.
    if sum(size for size in tag_sizes if size <= file_bytes) > file_bytes + _MAX_SHARED_BYTES:
        raise ValueError("its tags overlap, and expand to far more than its size")
