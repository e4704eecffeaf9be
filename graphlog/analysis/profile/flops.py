"""Counts the FLOPs of matrix products, convolutions and attention from the shapes in a trace.

The counts are those of `torch.utils.flop_counter`: a multiplication and an addition are two.
"""

from __future__ import annotations

import re
from math import prod
from typing import Any

import msgspec

from graphlog.logs.profiler_trace import Range

# By operator, the position of the first matrix.
_PRODUCTS = {"mm": 0, "bmm": 0, "_scaled_mm": 0, "_int_mm": 0, "addmm": 1, "baddbmm": 1}
_ATTENTION = re.compile(r"_scaled_dot_product_(flash|efficient|cudnn|fused)_attention")
# The dense 16-bit FLOP/s that the makers state, by a part of the device's name.
_PEAKS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H100": 989e12,
    "H200 NVL": 835e12,
    "H200": 989e12,
    "A100": 312e12,
    "MI300X": 1307e12,
}


def peak_of(device_name: str) -> float | None:
    return next((peak for name, peak in _PEAKS.items() if name in device_name), None)


def has_flops(operator: str) -> bool:
    """`operator` is a name such as `aten.mm` or `aten::mm`."""
    name = operator.removeprefix("aten.").removeprefix("aten::")
    is_convolution = name in ("convolution", "convolution_backward")
    return name in _PRODUCTS or is_convolution or bool(_ATTENTION.match(name))


def flops_of(operator: Range) -> int:
    """With the operators that it calls. 0 if the trace has no shapes."""
    if not has_flops(operator.name):
        return sum(map(flops_of, operator.children))
    try:
        shapes = msgspec.json.decode(operator.args.shapes)
        return int(_count(operator.name.removeprefix("aten::"), shapes, operator.args.values))
    except (msgspec.DecodeError, LookupError, ValueError, TypeError, ZeroDivisionError):
        return 0


def _count(name: str, shapes: Any, values: msgspec.Raw) -> Any:
    if name in _PRODUCTS:
        left, right = shapes[_PRODUCTS[name] :][:2]
        return 2 * prod(left) * right[-1]
    if name == "convolution":
        return _convolution(shapes[0], shapes[1], msgspec.json.decode(values))
    if name == "convolution_backward":
        gradient, image, weight = shapes[:3]
        arguments = msgspec.json.decode(values)
        positions = image[2:] if arguments[7] == "True" else gradient[2:]
        wanted = arguments[10].strip("[]").split(", ")[:2].count("True")
        return wanted * 2 * image[0] * prod(positions) * prod(weight)
    is_backward = "backward" in name
    query, key, value = shapes[is_backward:][:3]
    # The backward computes the scores again, and then four gradients.
    widths = 3 * query[-1] + 2 * value[-1] if is_backward else query[-1] + value[-1]
    return 2 * prod(query[:-1]) * key[-2] * widths


def _convolution(image: list[int], weight: list[int], arguments: list[str]) -> int:
    positions = image[2:]
    if arguments[6] != "True":  # a transposed one applies its filter at each input position
        # A single number applies to every dimension.
        settings = [msgspec.json.decode(text) * len(positions) for text in arguments[3:6]]
        positions = [
            (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
            for size, kernel, stride, padding, dilation in zip(
                positions, weight[2:], *settings, strict=False
            )
        ]
    return 2 * image[0] * prod(positions) * prod(weight)
