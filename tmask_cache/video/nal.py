"""What an H.264 or HEVC packet holds, from the headers of its length-prefixed NAL units, without decoding."""

from typing import NamedTuple


class Contents(NamedTuple):
    plain: bool
    """Exactly one picture, and nothing that makes a decoder hold back other pictures."""
    instant: bool = False
    """An IDR picture: everything stored before it is shown before it."""
    unreferenced: bool = False
    """No picture of the same temporal layer is predicted from it."""
    layer: int = 0
    parameters: bool = False
    """It carries parameter sets, which later packets may need."""


def length_bytes(codec: str, extradata: bytes | None) -> int | None:
    """The width of the length prefix, from an avcC or hvcC record; None for any other kind of stream."""
    at = {"h264": 4, "hevc": 21}.get(codec)
    if at is None or not extradata or len(extradata) <= at or extradata[0] != 1:
        return None
    return (extradata[at] & 3) + 1


def inspect(codec: str, data: memoryview, prefix: int) -> Contents:
    pictures = layer = at = 0
    instant = parameters = False
    unreferenced = True
    while at < len(data):
        length = int.from_bytes(data[at : at + prefix])
        start = at + prefix
        at = start + length
        if length < 2 or at > len(data) or data[start] & 0x80:
            return Contents(plain=False)
        first, second = data[start], data[start + 1]
        if codec == "h264":
            kind = first & 0x1F
            if kind in (1, 5):
                pictures += second >> 7  # first_mb_in_slice is 0
                instant = kind == 5
                unreferenced &= not first & 0x60
            elif kind in (7, 8):
                parameters = True
            elif kind not in (6, 9, 12):  # SEI, delimiter, filler
                return Contents(plain=False)
        else:
            kind = first >> 1
            if kind < 32:
                # A broken link, or no_output_of_prior_pics_flag, drops pictures; other layers are other views.
                drops = kind in (16, 17, 18) or (kind >= 19 and length > 2 and data[start + 2] & 0x40)
                if length < 3 or drops or first & 1 or second >> 3:
                    return Contents(plain=False)
                pictures += data[start + 2] >> 7  # first_slice_segment_in_pic_flag
                instant = kind in (19, 20)
                unreferenced &= kind < 16 and kind % 2 == 0
                layer = (second & 7) - 1
            elif kind in (32, 33, 34):
                parameters = True
            elif kind in (36, 37):  # end of sequence or of stream
                return Contents(plain=False)
    return Contents(pictures == 1, instant, unreferenced and not parameters, layer, parameters)
