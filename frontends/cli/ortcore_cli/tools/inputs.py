"""Feeds for a model: from .npy and .npz files, or random."""

import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from ortcore.errors import InvalidArgument, NoSuchFile
from ortcore.frontend import Array, Port


def read_inputs(specs: Iterable[str], ports: Sequence[Port]) -> dict[str, Array]:
    """Each spec is FILE.npz, NAME=FILE.npy, or FILE.npy named as the input or for a lone input."""
    feed: dict[str, Array] = {}
    names = [port.name for port in ports]
    for spec in specs:
        name = max((n for n in names if spec.startswith(n + "=")), key=len, default=None)
        if name is None and "=" in spec and not Path(spec).exists():
            raise InvalidArgument(f"{spec!r} names no input. The model's inputs are {names}.")
        path = Path(spec if name is None else spec[len(name) + 1 :])
        loaded = _load(path)
        if isinstance(loaded, dict):
            feed.update(loaded)
        elif name is None and len(names) != 1 and path.stem not in names:
            raise InvalidArgument(f"Say which of {names} is in {path}, as NAME={path}.")
        else:
            feed[name or (names[0] if len(names) == 1 else path.stem)] = loaded
    return feed


def _load(path: Path) -> Array | dict[str, Array]:
    try:
        loaded = np.load(path)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            return dict(loaded)
    except OSError as error:
        raise NoSuchFile(f"Input file {str(path)!r} cannot be read: {error.strerror}.") from None
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        reason = "it is damaged, is of another kind, or holds Python objects"
        raise InvalidArgument(f"{str(path)!r} is no usable .npy or .npz file: {reason}.") from error


def resolve_sizes(
    ports: Sequence[Port], given: Mapping[str, Sequence[int]], known: Mapping[str, Array] = {}
) -> tuple[dict[str, tuple[int, ...]], dict[str, int]]:
    """The inputs' shapes and the named dimensions' sizes that `given` and `known` settle.

    `given` has shapes by input name, and single sizes by dimension name. A named dimension has
    the same size in every input.
    """
    by_name = {port.name: port for port in ports}
    dimensions = {dim for port in ports for dim in port.shape or () if isinstance(dim, str)}
    shapes = {name: array.shape for name, array in known.items() if name in by_name}
    sizes: dict[str, int] = {}
    for name, shape in given.items():
        if name in by_name:
            shapes[name] = tuple(shape)
        elif name in dimensions and len(shape) == 1:
            sizes[name] = shape[0]
        else:
            raise InvalidArgument(
                f"A shape is given for {name!r}. The model's inputs are {list(by_name)}, and its "
                f"named dimensions, which take one size each, are {sorted(dimensions)}."
            )
    for name, shape in shapes.items():
        declared = zip(by_name[name].shape or (), shape)
        sizes = {dim: size for dim, size in declared if isinstance(dim, str)} | sizes
    return shapes, sizes


def random_inputs(
    ports: Sequence[Port],
    shapes: Mapping[str, Sequence[int]] = {},
    known: Mapping[str, Array] = {},
    seed: int = 0,
) -> dict[str, Array]:
    """`known`, with seeded values for the other inputs. A dimension that nothing settles is 1."""
    settled, sizes = resolve_sizes(ports, shapes, known)
    rng = np.random.default_rng(seed)
    feed = dict(known)
    for port in ports:
        if port.name in feed or port.type.startswith("optional"):
            continue
        if port.dtype is None:
            raise InvalidArgument(
                f"Input {port.name!r} is a {port.type}, which cannot be made at random."
            )
        guessed = [d if isinstance(d, int) else sizes.get(d or "", 1) for d in port.shape or ()]
        feed[port.name] = _random(rng, port, settled.get(port.name, tuple(guessed)))
    return feed


def _random(rng: np.random.Generator, port: Port, shape: tuple[int, ...]) -> Array:
    if port.type == "tensor(string)":
        return np.array(rng.choice(["alpha", "beta", "gamma"], shape), object)
    if "float" in str(port.dtype):
        return np.asarray(rng.standard_normal(shape)).astype(port.dtype)
    # Integers are mostly indices, of which 0 and 1 are valid everywhere. A mask hides nothing.
    low = 1 if "mask" in port.name.lower() else 0
    return np.asarray(rng.integers(low, 2, shape)).astype(port.dtype)
