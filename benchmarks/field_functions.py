"""Functions from other fields than deep learning, written as their users write them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

# Each function, whether NumPy can run it too, and its arguments' kinds.
FUNCTIONS: list[tuple[Callable[..., Any], bool, list[str]]] = []


def case(kinds: str, is_portable: bool = True) -> Callable[..., Any]:
    """A function takes `torch` or `numpy` first."""
    return lambda function: FUNCTIONS.append((function, is_portable, kinds.split()))


def make(kind: str, count: int) -> torch.Tensor:
    """About `count` elements."""
    side, rows = math.isqrt(count), max(count // 64, 4)
    edge, pixels = round(count ** (1 / 3)), math.isqrt(count // 3)
    return {
        "vector": lambda: torch.rand(count) + 0.5,
        "double": lambda: torch.rand(count, dtype=torch.float64) + 0.5,
        "signal": lambda: torch.randn(count, dtype=torch.complex64),
        "samples": lambda: torch.randint(-(2**15), 2**15, (count // 2, 2), dtype=torch.int16),
        "words": lambda: torch.randint(2**31, (count,)),
        "grid": lambda: torch.rand(side, side),
        "turned": lambda: torch.rand(side, side).T,
        "volume": lambda: torch.rand(edge, edge, edge),
        "image": lambda: torch.randint(256, (pixels, pixels, 3), dtype=torch.uint8),
        "colours": lambda: torch.rand(pixels, pixels, 3),
        "points": lambda: torch.randn(count // 3, 3),
        "cells": lambda: torch.randint(512, (count // 3,)),
        "quaternions": lambda: torch.randn(count // 4, 4),
        "boxes": lambda: torch.rand(side, 4).cumsum(1),
        "bodies": lambda: torch.randn(pixels, 3),
        "rows": lambda: torch.randn(rows, 64),
        "few rows": lambda: torch.randn(16, 64),
        "labels": lambda: torch.randint(16, (rows,)),
        "heads": lambda: torch.randn(4, max(rows // 4, 1), 64),
        "angles": lambda: torch.rand(max(rows // 4, 1), 32) * 100,
        "table": lambda: torch.rand(256),
    }[kind.replace("_", " ")]()


def cast(xp: Any, x: Any, dtype: Any) -> Any:
    return x.astype(dtype) if xp == np else x.to(dtype)


@case("vector vector vector", False)
def black_scholes(xp: Any, spot: Any, strike: Any, years: Any) -> Any:
    spread = 0.3 * years.sqrt()
    upper, discounted = ((spot / strike).log() + 0.065 * years) / spread, strike * (-0.02 * years).exp()
    call = spot * torch.special.ndtr(upper) - discounted * torch.special.ndtr(upper - spread)
    return call, call - spot + discounted


@case("rows")
def asian_payoff(xp: Any, shocks: Any) -> Any:
    return xp.clip((100 * xp.exp(0.01 + 0.2 * shocks)).mean(1) - 100, 0, None).mean()


@case("double double")
def annuity(xp: Any, rate: Any, years: Any) -> Any:
    return rate / 100 / (1 - (1 + rate / 100) ** (-20 * years))


@case("grid")
def sharpe_ratios(xp: Any, prices: Any) -> Any:
    returns = xp.log((prices[1:] + 1) / (prices[:-1] + 1))
    return returns.mean(0) / returns.std(0)


@case("double double double double")
def haversine(xp: Any, north: Any, east: Any, other_north: Any, other_east: Any) -> Any:
    across = xp.cos(north) * xp.cos(other_north) * xp.sin((other_east - east) / 2) ** 2
    return 12742 * xp.arcsin(xp.sqrt(xp.sin((other_north - north) / 2) ** 2 + across))


@case("vector vector")
def mercator(xp: Any, north: Any, east: Any) -> Any:
    return 6378 * east, 6378 * xp.log(xp.tan(math.pi / 4 + north / 2))


@case("vector vector")
def wind_chill(xp: Any, heat: Any, wind: Any) -> Any:
    return 13.12 + 0.6215 * heat - 11.37 * wind**0.16 + 0.3965 * heat * wind**0.16


@case("image")
def grey(xp: Any, image: Any) -> Any:
    wide = cast(xp, image, xp.int32)
    return cast(xp, (77 * wide[..., 0] + 150 * wide[..., 1] + 29 * wide[..., 2]) >> 8, xp.uint8)


@case("image")
def to_luma_and_chroma(xp: Any, image: Any) -> Any:
    red, green, blue = (cast(xp, image[..., channel], xp.float32) for channel in range(3))
    luma = 0.299 * red + 0.587 * green + 0.114 * blue
    return xp.stack([luma, 0.564 * (blue - luma) + 128, 0.713 * (red - luma) + 128], -1)


@case("image", False)
def to_planes(xp: Any, image: Any) -> Any:
    return ((image.permute(2, 0, 1) / 255 - 0.45) / 0.22).contiguous()


@case("image image")
def blend(xp: Any, front: Any, back: Any) -> Any:
    return cast(xp, (cast(xp, front, xp.int16) * 77 + cast(xp, back, xp.int16) * 51) >> 7, xp.uint8)


@case("colours")
def linear_light(xp: Any, colours: Any) -> Any:
    return xp.where(colours <= 0.04045, colours / 12.92, ((colours + 0.055) / 1.055) ** 2.4)


@case("colours")
def saturation(xp: Any, colours: Any) -> Any:
    top = xp.amax(colours, -1)
    return (top - xp.amin(colours, -1)) / (top + 1e-6)


@case("image table")
def tone_curve(xp: Any, image: Any, table: Any) -> Any:
    return table[cast(xp, image, xp.int64)]


@case("grid")
def sobel(xp: Any, x: Any) -> Any:
    down, across = x[:-2] + 2 * x[1:-1] + x[2:], x[:, :-2] + 2 * x[:, 1:-1] + x[:, 2:]
    return xp.hypot(down[:, 2:] - down[:, :-2], across[2:] - across[:-2])


@case("grid")
def halve(xp: Any, x: Any) -> Any:
    return x.reshape(x.shape[0] // 2, 2, -1, 2).mean((1, 3))


@case("signal")
def decibels(xp: Any, z: Any) -> Any:
    return 10 * xp.log10(z.real**2 + z.imag**2 + 1e-9)


@case("signal vector")
def mix_down(xp: Any, z: Any, seconds: Any) -> Any:
    return z * xp.exp(-2j * math.pi * seconds)


@case("signal")
def demodulate(xp: Any, z: Any) -> Any:
    return xp.angle(z[1:] * z[:-1].conj())


@case("signal signal")
def wiener(xp: Any, seen: Any, response: Any) -> Any:
    return seen * response.conj() / (xp.abs(response) ** 2 + 0.1)


@case("samples")
def mu_law(xp: Any, stereo: Any) -> Any:
    mono = cast(xp, stereo, xp.float32).mean(1) / 32768
    return xp.sign(mono) * xp.log1p(255 * xp.abs(mono)) / math.log(256)


@case("vector")
def smooth(xp: Any, x: Any) -> Any:
    return sum(weight / 64 * x[tap : len(x) - 6 + tap] for tap, weight in enumerate((1, 6, 15, 20, 15, 6, 1)))


@case("grid")
def heat_step(xp: Any, u: Any) -> Any:
    return u[1:-1, 1:-1] + 0.2 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1])


@case("volume")
def periodic_laplacian(xp: Any, u: Any) -> Any:
    return sum(xp.roll(u, shift, dim) for dim in range(3) for shift in (-1, 1)) - 6 * u


@case("grid")
def life(xp: Any, noise: Any) -> Any:
    cells = cast(xp, noise > 0.5, xp.uint8)
    rows = cells + xp.roll(cells, 1, 0) + xp.roll(cells, -1, 0)
    near = rows + xp.roll(rows, 1, 1) + xp.roll(rows, -1, 1)
    return (near == 3) | ((near == 4) & (cells == 1))


@case("grid turned")
def symmetric_error(xp: Any, a: Any, b: Any) -> Any:
    return xp.abs(a - b).max()


@case("bodies")
def gravity(xp: Any, places: Any) -> Any:
    gaps = places[None] - places[:, None]
    return (gaps * ((gaps**2).sum(-1)[..., None] + 0.1) ** -1.5).sum(1)


@case("quaternions quaternions")
def compose_rotations(xp: Any, p: Any, q: Any) -> Any:
    (a, b, c, d), (e, f, g, h) = ([x[:, part] for part in range(4)] for x in (p, q))
    real, first = a * e - b * f - c * g - d * h, a * f + b * e + c * h - d * g
    return xp.stack([real, first, a * g - b * h + c * e + d * f, a * h + b * g - c * f + d * e], 1)


@case("points")
def directions(xp: Any, points: Any) -> Any:
    return points / xp.sqrt((points * points).sum(1))[:, None]


@case("points")
def bounding_box(xp: Any, points: Any) -> Any:
    return xp.amin(points, 0), xp.amax(points, 0)


@case("points cells", False)
def pool_points(xp: Any, points: Any, cells: Any) -> Any:
    return points.new_zeros(512, 3).scatter_reduce(0, cells[:, None].expand(-1, 3), points, "amax", include_self=False)


@case("vector", False)
def histogram(xp: Any, x: Any) -> Any:
    return x.new_zeros(64).index_add(0, ((x - 0.5) * 64).long().clamp(0, 63), torch.ones_like(x))


@case("rows few_rows")
def nearest_centre(xp: Any, points: Any, centres: Any) -> Any:
    return xp.amin(((points[:, None] - centres) ** 2).sum(-1), 1)


@case("rows labels", False)
def move_centres(xp: Any, points: Any, labels: Any) -> Any:
    counts = points.new_zeros(16).index_add(0, labels, torch.ones_like(points[:, 0]))
    return points.new_zeros(16, 64).index_add(0, labels, points) / counts.clamp(min=1)[:, None]


@case("boxes boxes")
def overlaps(xp: Any, a: Any, b: Any) -> Any:
    sides = xp.clip(xp.minimum(a[:, None, 2:], b[:, 2:]) - xp.maximum(a[:, None, :2], b[:, :2]), 0, None)
    shared, (first, second) = sides[..., 0] * sides[..., 1], ((x[:, 2] - x[:, 0]) * (x[:, 3] - x[:, 1]) for x in (a, b))
    return shared / (first[:, None] + second - shared)


@case("heads angles")
def rotary(xp: Any, x: Any, angles: Any) -> Any:
    even, odd, cos, sin = x[..., ::2], x[..., 1::2], xp.cos(angles), xp.sin(angles)
    return xp.stack([even * cos - odd * sin, even * sin + odd * cos], -1).reshape(x.shape)


@case("rows rows", False)
def focal_loss(xp: Any, logits: Any, noise: Any) -> Any:
    signed = torch.where(noise > 0, logits, -logits)
    return ((1 - signed.sigmoid()) ** 2 * -F.logsigmoid(signed)).mean()


@case("rows rows", False)
def distillation_loss(xp: Any, student: Any, teacher: Any) -> Any:
    target = (teacher / 2).log_softmax(-1)
    return (target.exp() * (target - (student / 2).log_softmax(-1))).sum(-1).mean()


@case("rows rows")
def cosine_similarity(xp: Any, a: Any, b: Any) -> Any:
    return (a * b).sum(1) / xp.sqrt((a * a).sum(1) * (b * b).sum(1))


@case("words")
def hash_buckets(xp: Any, keys: Any) -> Any:
    mixed = (keys ^ (keys >> 16)) * 0x45D9F3B & 0xFFFFFFFF
    return (mixed ^ (mixed >> 13)) % 1009


@case("vector vector vector")
def lorenz_step(xp: Any, x: Any, y: Any, z: Any) -> Any:
    return x + 0.1 * (y - x), y + 0.01 * (x * (28 - z) - y), z + 0.01 * (x * y - 8 / 3 * z)


@case("signal")
def escape_time(xp: Any, c: Any) -> Any:
    z, count = c * 0.5, 0
    for _ in range(5):
        z = z * z + c * 0.5
        count = count + cast(xp, z.real**2 + z.imag**2 < 4, xp.int32)
    return count


@case("colours")
def white_balance(xp: Any, colours: Any) -> Any:
    means = colours.mean((0, 1))
    return xp.clip(colours * (means.mean() / means), 0, 1)


@case("grid")
def mosaic_green(xp: Any, raw: Any) -> Any:
    return (raw[::2, 1::2] + raw[1::2, ::2]) / 2


@case("grid")
def standard_scores(xp: Any, samples: Any) -> Any:
    return (samples - samples.mean(0)) / (samples.std(0) + 1e-6)


@case("rows")
def entropy(xp: Any, scores: Any) -> Any:
    shares = xp.abs(scores) / xp.abs(scores).sum(1)[:, None] + 1e-9
    return -(shares * xp.log2(shares)).sum(1)


@case("rows")
def quantize_rows(xp: Any, x: Any) -> Any:
    scale = xp.amax(xp.abs(x), 1)[:, None] / 127
    return cast(xp, xp.round(x / scale), xp.int8), scale


@case("volume volume")
def dice_score(xp: Any, found: Any, truth: Any) -> Any:
    found, truth = found > 0.5, truth > 0.5
    return 2 * (found & truth).sum((1, 2)) / (found.sum((1, 2)) + truth.sum((1, 2)) + 1)


@case("points points")
def triangle_normals(xp: Any, u: Any, v: Any) -> Any:
    return xp.stack([u[:, k - 2] * v[:, k - 1] - u[:, k - 1] * v[:, k - 2] for k in range(3)], 1)


@case("vector table")
def interpolate(xp: Any, x: Any, table: Any) -> Any:
    place = (x - 0.5) * 254
    below = cast(xp, place, xp.int64)
    return table[below] + (place - cast(xp, below, xp.float32)) * (table[below + 1] - table[below])
