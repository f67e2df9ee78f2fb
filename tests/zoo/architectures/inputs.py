"""Seeded feeds for the architectures. A named axis is free in an export with free shapes."""

import numpy as np

VOCABULARY = 100

# Models are exported at the first sizes, where the batch equals the number of heads and the length
# equals the hidden size, so that a wrong axis still broadcasts. The second has an empty cache.
SIZES = (
    {"batch": 4, "length": 32, "new": 3, "past": 12, "total": 15, "height": 64, "width": 64},
    {"batch": 3, "length": 21, "new": 7, "past": 0, "total": 7, "height": 96, "width": 64},
    {"batch": 1, "length": 43, "new": 1, "past": 20, "total": 21, "height": 64, "width": 128},
)
SIZES = tuple(sizes | {"samples": 40 * sizes["length"] + 7} for sizes in SIZES)

_TOKENS = dict.fromkeys(["input_ids", "attention_mask"], ("batch", "length"))
_TARGET = dict.fromkeys(["decoder_input_ids", "decoder_attention_mask"], ("batch", "new"))
_IMAGE = {"pixel_values": ("batch", 3, 64, 64)}
_CACHE = {
    f"past.{layer}.{part}": ("batch", 2, "past", 8) for layer in (0, 1) for part in ("key", "value")
}

# A model is fed those of its kind's inputs that it takes.
KINDS = {
    "text": _TOKENS | {"token_type_ids": ("batch", "length")},
    "blocks": dict.fromkeys(_TOKENS, ("batch", 64)),
    "prompt": _TOKENS,
    "cached": {
        "input_ids": ("batch", "new"),
        "attention_mask": ("batch", "total"),
        "position_ids": ("batch", "new"),
        **_CACHE,
    },
    "translation": _TOKENS | _TARGET,
    "transcription": {"input_features": ("batch", 16, 64)} | _TARGET,
    "image": _IMAGE,
    "any-image": {"pixel_values": ("batch", 3, "height", "width")},
    "padded-image": {
        "pixel_values": ("batch", 3, "height", "width"),
        "pixel_mask": ("batch", "height", "width"),
    },
    "image-text": _IMAGE | _TOKENS,
    "video": {"pixel_values": ("batch", 4, 3, 64, 64)},
    "waveform": dict.fromkeys(["input_values", "attention_mask"], ("batch", "samples")),
    "codec": {"input_values": ("batch", 1, "samples")},
    "features": {
        "input_features": ("batch", "length", 16),
        "spectrogram": ("batch", "length", 16),
        "attention_mask": ("batch", "length"),
    },
    "window": dict.fromkeys(["input_values", "past_values"], ("batch", 64, 16)),
}


def feed(kind, names, sizes, *, padded=True):
    """Values for those of the kind's inputs that are in `names`."""
    rng = np.random.default_rng([sizes["batch"], padded])
    values = {}
    for name, axes in KINDS[kind].items():
        shape = tuple(sizes.get(axis, axis) for axis in axes)
        if name.endswith("mask"):
            # Prompts are padded on the left, so their first rows attend to nothing.
            mask = _mask(shape, padded)
            values[name] = mask[..., ::-1].copy() if kind in ("prompt", "cached") else mask
        elif name == "position_ids":
            values[name] = (values["attention_mask"].cumsum(1) - 1).clip(0)[:, -shape[1] :]
        elif name == "token_type_ids":
            values[name] = np.sort(rng.integers(2, size=shape))
        elif name.endswith("ids"):
            values[name] = rng.integers(4, VOCABULARY, shape)
        else:
            values[name] = rng.standard_normal(shape, np.float32)
    return {name: values[name] for name in names}


def _mask(shape, padded):
    """Rows are five fifths full, then four, and so on."""
    mask = np.ones(shape, np.int64)
    for row in range(1, len(mask) if padded else 0):
        mask[row, ..., shape[-1] * (5 - row % 5) // 5 :] = 0
    return mask
