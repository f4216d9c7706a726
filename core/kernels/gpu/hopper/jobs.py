"""The kernels' arguments, field for field as the C++ declares them."""

from ctypes import Structure, c_float, c_int, c_int64, c_void_p

from lanewise.core.kernels.gpu.hopper.shares import MOST_PARTS

MOST_AHEAD, MOST_PLANES = 8, 6


class Part(Structure):
    _fields_ = (
        ("planes", c_void_p * MOST_PLANES),
        ("first_output", c_int),
        ("outputs", c_int),
        ("first_program", c_int),
        ("strips", c_int),
        ("pairs", c_int),
        ("scale", c_float),
    )


class Ahead(Structure):
    _fields_ = (
        ("plane", c_void_p),
        ("tiles", c_int),
        ("tile_bytes", c_int),
        ("segments", c_int),
        ("segment_bytes", c_int),
        ("bytes", c_int),
    )


class Job(Structure):
    _fields_ = (
        ("parts", Part * MOST_PARTS),
        ("ahead", Ahead * MOST_AHEAD),
        ("row_scales", c_void_p),
        ("residual", c_void_p),
        ("out", c_void_p),
        ("residual_stride", c_int64),
        ("out_stride", c_int64),
        ("rows", c_int),
        ("steps", c_int),
        ("segment_steps", c_int),
        ("early", c_int),
        ("paced", c_int),
    )


class NarrowJob(Structure):
    _fields_ = (
        ("parts", Part * MOST_PARTS),
        *((name, c_void_p) for name in ("x", "row_scales", "chosen", "lists", "tiles")),
        *((name, c_void_p) for name in ("expert_scales", "residual", "out")),
        *((name, c_int64) for name in ("residual_stride", "out_stride")),
        *((name, c_int) for name in ("rows", "fan", "steps", "segment_steps", "segments", "warps")),
        *((name, c_int) for name in ("input_bytes", "ring_bytes", "early", "routed")),
    )
