"""Building the model files, with the `field` dependency group. Whatever is random is seeded.

A family's `RECIPES` maps each builder to the files that it makes. A builder is called as
`build(out, have)`: it writes under the empty folder `out`, and `have(name)` gives it the path of a
file that another builder makes.
"""

import functools
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.field.builders import chat, encoder_decoder, file_types, speech, tabular, vision
from benchmarks.isolated import in_new_process

_FAMILIES = chat, encoder_decoder, speech, vision, tabular, file_types
BUILDERS = {
    name: build for family in _FAMILIES for build, names in family.RECIPES.items() for name in names
}


def have(folder, name):
    """The path of the file `name`, which is built if it is missing."""
    if not (folder / name).exists():
        print(f"Building {name}", file=sys.stderr, flush=True)
        _build(BUILDERS[name], folder)
    return folder / name


def model_folder(folder, name):
    """The folder of a model that has several files. Missing ones are built in a new process."""
    for file in (file for file in BUILDERS if file.startswith(f"{name}/")):
        if not (folder / file).exists():
            in_new_process(have, folder, file)
    return folder / name


def _build(build, folder):
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    folder.mkdir(parents=True, exist_ok=True)
    names = [name for name in BUILDERS if BUILDERS[name] is build]
    # Files are moved in once they are whole, so an interrupted build leaves none half written.
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        out = Path(scratch).resolve()
        for name in names:
            (out / name).parent.mkdir(exist_ok=True)
        build(out, functools.partial(have, folder))
        for name in names:
            (folder / name).parent.mkdir(exist_ok=True)
            (out / name).replace(folder / name)
