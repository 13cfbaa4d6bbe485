"""The commands that convert datasets to and from other formats, and score results in BOP's."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from activepose.pipelines.cli.data_commands import DataArgument, JsonOption, NoDepthOption, OutputOption, SensorOption

app = typer.Typer()

DatasetsArgument = Annotated[list[Path], Argument(description="One or more dataset directories with the same parts.")]
SplitOption = Annotated[Literal["train", "val", "test"] | None, Option(description="Put every image in this split.")]
ValFractionOption = Annotated[float, Option(description="The fraction of training groups that go to val.")]
MinVisibleFractionOption = Annotated[float, Option(description="Omit instances that are less visible than this.")]


@app.command("export-coco")
def run_export_coco(
    data: DatasetsArgument,
    out: OutputOption,
    split: SplitOption = None,
    val_fraction: ValFractionOption = 0.1,
    min_visible_fraction: MinVisibleFractionOption = 0.0,
) -> None:
    """Write images with COCO boxes, masks and keypoints."""
    from activepose.dataset.export.coco import export_coco
    from activepose.pipelines.progress import open_progress_bar

    with open_progress_bar("images") as progress:
        image_counts = export_coco(
            data,
            out,
            split=split,
            val_fraction=val_fraction,
            min_visible_fraction=min_visible_fraction,
            progress=progress,
        )
    _print_image_counts(out, image_counts)


@app.command("export-yolo")
def run_export_yolo(
    data: DatasetsArgument,
    out: OutputOption,
    task: Annotated[
        Literal["detect", "segment", "pose"], Option(description="Boxes, polygons, or boxes with keypoints.")
    ] = "detect",
    split: SplitOption = None,
    val_fraction: ValFractionOption = 0.1,
    min_visible_fraction: MinVisibleFractionOption = 0.0,
) -> None:
    """Write images with YOLO labels, for detection, segmentation or pose."""
    from activepose.dataset.export.yolo import export_yolo
    from activepose.pipelines.progress import open_progress_bar

    with open_progress_bar("images") as progress:
        image_counts = export_yolo(
            data,
            out,
            task=task,
            split=split,
            val_fraction=val_fraction,
            min_visible_fraction=min_visible_fraction,
            progress=progress,
        )
    _print_image_counts(out, image_counts)


def _print_image_counts(output_directory: Path, image_counts: dict[str, int]) -> None:
    summary = ", ".join(f"{count:,} {split}" for split, count in image_counts.items())
    print(f"Wrote {output_directory}: {summary} images.")


@app.command("export-bop")
def run_export_bop(
    data: DataArgument,
    out: OutputOption,
    split: SplitOption = None,
    sensor_depth: Annotated[
        bool, Option("--sensor-depth", description="Write depth with the noise and holes of the scene's sensor.")
    ] = False,
) -> None:
    """Write a dataset in the BOP layout."""
    from activepose.dataset.bop_export import export_bop
    from activepose.pipelines.progress import open_progress_bar

    with open_progress_bar("images") as progress:
        export_bop(data, out, split=split, sensor_depth=sensor_depth, progress=progress)
    print(f"Wrote {out}.")


@app.command("import-bop")
def run_import_bop(
    directory: Annotated[Path, Argument(metavar="DIR", description="A BOP dataset, or one of its splits or scenes.")],
    out: OutputOption,
    views: Annotated[
        int | None, Option(metavar="K", description="Images per group; 4 by default if the camera moves.")
    ] = None,
    sensor: SensorOption = None,
    no_depth: NoDepthOption = False,
) -> None:
    """Create a dataset from images in the BOP layout."""
    from activepose.dataset.bop_import import import_bop

    print(f"{out} holds {import_bop(directory, out, views, sensor=sensor, no_depth=no_depth):,} images.")


@app.command("score-bop")
def run_score_bop(
    directory: Annotated[Path, Argument(metavar="DIR", description="A labeled BOP dataset, split or scene.")],
    results: Annotated[Path, Argument(description="A BOP results CSV, of any method.")],
    sensor: SensorOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compute BOP's average recall of a results file."""
    from activepose.evaluation.bop_scores import score_bop
    from activepose.pipelines.progress import open_progress_bar

    with open_progress_bar("images") as progress:
        scores = score_bop(directory, results, sensor=sensor, progress=progress)
    if as_json:
        print(json.dumps(dataclasses.asdict(scores)))
        return
    print("".join(f"{heading:>10}" for heading in ("object", "instances", "VSD", "MSSD", "MSPD", "AR")))
    for label, recall in [*scores.by_object.items(), ("all", scores.overall)]:
        values = (recall.vsd, recall.mssd, recall.mspd, recall.average)
        cells = [label, recall.instance_count, *("-" if value is None else f"{100 * value:.1f}" for value in values)]
        print("".join(f"{cell:>10}" for cell in cells))
    if scores.overall.vsd is None:
        print("VSD and AR need a depth image for every scored image.")
