"""Classify a folder of images: `python classify_images.py MODEL.onnx FOLDER OUTPUT [ADDRESS]`.

MODEL is any ImageNet classifier that takes [n, 3, 224, 224] and gives logits. It needs the
`cluster` and `images` extras, and every node must see FOLDER. The two functions also work from the
command line, given a table with the column `path`:

    ortcore job MODEL.onnx --input paths.csv --output OUTPUT --bind INPUT=pixels \\
        --before classify_images.py:load --after classify_images.py:best --outputs LOGITS
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

SIZE = 224
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def pixels(path):
    with Image.open(path) as image:
        square = ImageOps.fit(ImageOps.exif_transpose(image).convert("RGB"), (SIZE, SIZE))
    return ((np.asarray(square, np.float32) / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)


def load(columns):
    """A file that cannot be read fails its own row alone."""
    return {"pixels": np.stack([pixels(path) for path in columns["path"]])}


def best(columns):
    logits = list(columns.values())[-1]  # The model's outputs come last.
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return {"class": logits.argmax(axis=1), "probability": 1 / odds.sum(axis=1)}


def main(model, folder, output, address=None):
    import onnx

    from ortcore.cluster import run_job

    graph = onnx.load(model, load_external_data=False).graph
    known = Image.registered_extensions()
    paths = sorted(
        path for path in Path(folder).resolve().rglob("*") if path.suffix.lower() in known
    )
    with tempfile.TemporaryDirectory() as scratch:
        listing = Path(scratch, "images.json")
        listing.write_text(json.dumps([{"path": str(path)} for path in paths]))
        summary = run_job(
            model,
            listing,
            output,
            address=address,
            bind={graph.input[0].name: "pixels"},
            outputs=graph.output[0].name,
            before=f"{__file__}:load",
            after=f"{__file__}:best",
        )
    print(f"{summary.rows} images, of which {summary.errors} failed, are in {summary.output}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) in (4, 5) else sys.exit(__doc__)
