"""Replies as servers may spell, cut and spoil them, for seeded tests of what reads them."""

import json
from itertools import pairwise

VALUES = [
    *(None, True, 0, -1, 3, 2**70, 0.5, float("nan"), "", "x", "\ud800", "[DONE]", "length"),
    *([], [None], [[]], [{}], ["x"], [7], {}, {"message": None}, {"error": {"error": 0}}),
]


def pieces(data, rng):
    """`data` cut at random places: at a few, or at all."""
    if rng.random() < 0.1:
        return [data[i : i + 1] for i in range(len(data))]
    edges = {0, len(data), *(rng.randint(0, len(data)) for _ in range(rng.randrange(12)))}
    return [data[a:b] for a, b in pairwise(sorted(edges))]


def events(frames, rng):
    """One of the many spellings of the same server-sent events."""
    lines = rng.choice([[], [""], [": hello", ""]]).copy()
    for frame in frames:
        lines += rng.choice([[], [], [": ping", ""], ["data:", ""], ["id: 1"], ["event: chunk"]])
        shape = {"indent": rng.choice([None, None, 0]), "ensure_ascii": rng.random() < 0.5}
        text = frame if isinstance(frame, str) else json.dumps(frame, **shape)
        lines += [rng.choice(["data: ", "data:"]) + line for line in text.split("\n")] + [""]
    ending = rng.choice(["\n", "\r", "\r\n"])
    text = rng.choice(["", "\ufeff"]) + "".join(line + ending for line in lines)
    return text.encode(errors="backslashreplace")


def spoil(value, rng):
    """A copy in which one part, at any depth, is missing or is some other JSON value."""
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.1:
        return rng.choice(VALUES)
    copy = value.copy()
    key = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    if rng.random() < 0.1:
        del copy[key]
    else:
        copy[key] = spoil(copy[key], rng)
    return copy


def spoil_one(frames, rng):
    at = rng.randrange(len(frames))
    return [*frames[:at], spoil(frames[at], rng), *frames[at + 1 :]]
