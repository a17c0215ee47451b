"""Execute the notebooks beside this file, or the named ones, and save them with their outputs."""

import argparse
import base64
import io
from pathlib import Path

import nbclient
import nbformat
from PIL import Image

FOLDER = Path(__file__).parent


def execute(path: Path) -> nbformat.NotebookNode:
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=FOLDER, record_timing=False, coalesce_streams=True)
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            if output.get("name") == "stderr":
                print(f"{path.name} wrote to stderr:\n{output.text}")
            if "image/png" in output.get("data", {}):
                output.data["image/png"] = shrink(output.data["image/png"])
    return notebook


def shrink(encoded: str) -> str:
    """The same picture with a palette, in about a third of the bytes."""
    picture, file = Image.open(io.BytesIO(base64.b64decode(encoded))), io.BytesIO()
    picture.convert("RGB").quantize(128).save(file, "png", optimize=True)
    return base64.b64encode(file.getvalue()).decode()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="such as beams; by default all")
    parser.add_argument("--check", action="store_true", help="leave the files as they are")
    options = parser.parse_args()
    paths = [FOLDER / f"{Path(name).stem}.ipynb" for name in options.names]
    for path in paths or sorted(FOLDER.glob("*.ipynb")):
        notebook = execute(path)
        if not options.check:
            nbformat.write(notebook, path)
        print(f"{path.name} ran", flush=True)
