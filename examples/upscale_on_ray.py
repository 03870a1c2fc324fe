"""Upscale a folder of pictures on Ray Data actors: `python examples/upscale_on_ray.py PICTURES RESULTS`.

Needs `pip install "ray[data]"`. It starts a local cluster, or joins the one that RAY_ADDRESS names; there
the model and both folders must be on storage that every node sees.
"""

import os
from pathlib import Path
from typing import Annotated

import drawings
import ray
import typer
from PIL import Image

import oarlock


class Upscaler:
    """An actor. It loads the model once, and keeps it for every picture that Ray brings."""

    def __init__(self, model: Path, results: Path, threads: int) -> None:
        self.model = oarlock.load(model, threads=threads)
        self.results = results

    def __call__(self, row: dict) -> dict:
        """A picture that cannot be read or run becomes a row with an error, and the job goes on."""
        path, error = Path(row["item"]), ""
        try:
            with Image.open(path) as picture:
                doubled = self.model(drawings.to_batch(picture))
            drawings.to_picture(doubled).save(self.results / f"{path.name}.png")
        except Exception as failure:  # decoders raise errors of many kinds on a damaged file
            error = f"{type(failure).__name__}: {failure}"
        return {"name": path.name, "error": error}


def main(
    pictures: Annotated[Path, typer.Argument(exists=True, file_okay=False, resolve_path=True)],
    results: Annotated[Path, typer.Argument(resolve_path=True)],
    actors: int = 2,
    threads: Annotated[int, typer.Option(help="The cores that each actor reserves and uses.")] = 1,
) -> None:
    results.mkdir(parents=True, exist_ok=True)
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    ray.cloudpickle.register_pickle_by_value(drawings)  # so that the other nodes need no copy of it
    ray.init(os.environ.get("RAY_ADDRESS", "local"), include_dashboard=False)
    paths = ray.data.from_items([str(path) for path in sorted(pictures.iterdir()) if path.is_file()])
    rows = paths.map(
        Upscaler,
        fn_constructor_args=(Path(__file__).resolve().parent / "upscaler", results, threads),
        compute=ray.data.ActorPoolStrategy(min_size=1, max_size=actors),
        num_cpus=threads,
    ).take_all()
    failed = [row for row in rows if row["error"]]
    for row in failed:
        print(f"Skipped {row['name']}: {row['error']}")
    print(f"Upscaled {len(rows) - len(failed)} of {len(rows)} pictures into {results}")


if __name__ == "__main__":
    typer.run(main)
