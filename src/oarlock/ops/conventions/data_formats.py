"""Where the attribute `data_format`, or `data_layout`, puts a tensor's channels."""

from oarlock.ir import Shape, Value, require

_LAYOUTS = dict.fromkeys(["NCHW", "NCDHW", "NCL", "NCW", "NC", "ANYLAYOUT", "UNDEFINED(ANYLAYOUT)"], False)
_LAYOUTS |= dict.fromkeys(["NHWC", "NDHWC", "NLC", "NWC"], True)


def is_channels_last(data_format: str) -> bool:
    require(data_format.upper() in _LAYOUTS, f"data_format={data_format!r} is neither NCHW nor NHWC")
    return _LAYOUTS[data_format.upper()]


def spatial_shape(x: Value, data_format: str) -> Shape:
    return x.shape[1:-1] if is_channels_last(data_format) else x.shape[2:]


def channel_axis(data_format: str) -> int:
    return -1 if is_channels_last(data_format) else 1
