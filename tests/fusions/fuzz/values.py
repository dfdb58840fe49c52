"""Runs a graph on the values that callers really send: NaN, infinities, no-data fills and additive masks."""

import random
from collections import Counter

import numpy as np

NO_DATA_FILLS = (np.nan, np.inf, -9999.0, 65535.0, 1e20, 9.96921e36)
MASK_FILLS = (-1e4, -65504.0, -1e9, -1e12, -1e30, float(np.finfo(np.float32).min), -np.inf)
REGION_KINDS = ("element", "token", "row", "padding")
CASE_COUNT, MASKED_CASE_COUNT = 3, 10


def select_region(kind, name, feed, generator):
    """Return a boolean array of the shape of `feed[name]`, true at the elements to replace."""
    data = feed[name]
    region = np.zeros(data.shape, bool)
    if kind == "padding":
        mask = feed.get("mask")
        if mask is not None and data.ndim in (3, 4) and data.shape[0] == mask.shape[0]:
            # A cache has the first keys, and the new tokens have the last.
            length = data.shape[-2]
            if length <= mask.shape[1]:
                is_padding = mask[:, :length] == 0 if data.ndim == 4 else mask[:, -length:] == 0
                region |= is_padding.reshape(len(mask), *[1] * (data.ndim - 3), length, 1)
        return region
    indexed_axis_count = {"element": data.ndim, "token": max(data.ndim - 1, 0), "row": min(data.ndim, 1)}[kind]
    region[tuple(generator.randrange(size) for size in data.shape[:indexed_axis_count])] = True
    return region


def replace_values(feed, name, region, values):
    return feed | {name: np.where(region, values, feed[name]).astype(feed[name].dtype)}


def compute_expectations(reference, feed, name, region, fill, overflows):
    """Return the source's outputs for `fill`, the elements that `region` has no effect on, and those that must be NaN.

    An element may saturate for one value, so it must be the same for ordinary and large values of either sign. With
    `overflows`, the build turns `fill` into infinity, and an element such as `tanh(x) * 0` is no longer independent.
    """
    expected = reference(replace_values(feed, name, region, fill))
    noise = np.random.default_rng(0).standard_normal(region.shape)
    finite_probes = (feed[name], noise, 3e4 * noise, -3e4 * noise)
    is_independent = [np.isfinite(output) for output in expected]
    must_be_nan = [np.isnan(output) & ~np.isfinite(fill) for output in expected]
    for probe_index, values in enumerate(
        (*finite_probes, *[-fill] * bool(np.isinf(fill)), *(np.nan, np.inf) * overflows)
    ):
        for index, output in enumerate(reference(replace_values(feed, name, region, values))):
            is_independent[index] &= output.shape == expected[index].shape and output == expected[index]
            # A spelled-out softmax overflows on finite values, where the operator gives the mathematical result.
            must_be_nan[index] &= probe_index not in (2, 3) or not np.isnan(output).any()
    return expected, is_independent, must_be_nan


def find_value_mismatch(actual, expected, is_required, must_be_nan, tolerance):
    """Return a description of the first wrong element, or None."""
    for index, (ours, theirs, is_checked) in enumerate(zip(actual, expected, is_required, strict=True)):
        if ours.shape != theirs.shape:
            if np.any(is_checked):
                return f"output {index} has the shape {ours.shape}, not {theirs.shape}"
            continue
        scale = np.abs(theirs[is_checked & (np.abs(theirs) < 1000)]).max(initial=1) if theirs.dtype.kind == "f" else 0
        is_wrong = is_checked & ~np.isclose(ours, theirs, 2e-7, tolerance * scale)
        is_wrong |= must_be_nan[index] & np.isfinite(ours)
        if is_wrong.any():
            return f"output {index} holds {ours[is_wrong][0]}, not {theirs[is_wrong][0]}, at {np.argwhere(is_wrong)[0]}"
    return None


def check_unusual_values(seed, feeds, reference, run, tolerances, masking, is_16_bit):
    """Return a tally and the first mismatch. `feeds` and `tolerances` map each trial that ran right to its own.

    `masking` is the graph's attention mask, if it has one.
    """
    generator, tally = random.Random(f"values {seed}"), Counter()
    has_mask = any(name.startswith(("mask", "bias")) for feed in feeds.values() for name in feed)
    for _ in range(MASKED_CASE_COUNT if has_mask else CASE_COUNT * bool(feeds)):
        trial = generator.choice(list(feeds))
        feed = feeds[trial]
        names = [name for name, data in feed.items() if data.dtype.kind == "f" and data.size and "mask" not in name]
        if not names:
            continue
        name = generator.choice(names)
        if name.startswith("bias"):
            kind, fill = "additive mask", generator.choice(MASK_FILLS)
            region = np.triu(np.ones(feed[name].shape, bool), generator.choice((0, 1)))
        else:
            kind = "padding" if "mask" in feed and generator.random() < 0.6 else generator.choice(REGION_KINDS[:-1])
            fill, region = generator.choice(NO_DATA_FILLS), select_region(kind, name, feed, generator)
        # A cache entry that some new token attends to must be within the range of a 16-bit build.
        is_attended_cache = masking and masking.window and name.startswith("past") and kind != "padding"
        if not region.any() or (is_16_bit and is_attended_cache):
            continue
        overflows = is_16_bit and masking is None  # behind a mask, even an overflow must have no effect
        try:
            expected, is_required, must_be_nan = compute_expectations(reference, feed, name, region, fill, overflows)
        except Exception:  # onnxruntime's errors share no other base
            continue
        tolerance = tolerances[trial]
        if kind == "additive mask":
            is_required = [np.isfinite(output) for output in expected]
            # In a row with no visible key, the source rounds each score to the fill's last digit.
            tolerance = max(tolerance, 4 * float(np.spacing(np.float32(-fill))) if fill > -1e8 else 0)
        try:
            actual = run(replace_values(feed, name, region, fill))
            mismatch = find_value_mismatch(actual, expected, is_required, must_be_nan, tolerance)
        except Exception as error:
            mismatch = f"error: {error!r}" if any(map(np.any, is_required)) else None
        if mismatch:
            return tally, f"{fill:g} in one {kind} of {name} {feed[name].shape}, trial {trial}: {mismatch}"
        tally[f"runs with unusual values: {kind}"] += 1
    return tally, None
