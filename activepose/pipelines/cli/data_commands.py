"""The commands that generate and inspect datasets.

A parameter has the name of the library parameter that it feeds, so that `format_error` can find its flag. Docstrings
of commands are their help text.
"""

import json
import logging
import re
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from activepose.errors import UserError

logger = logging.getLogger(__name__)
app = typer.Typer()

SceneArgument = Annotated[
    str, Argument(description="A scene file, or one of: reference, gripper, camera, tabletop, bin, kitchen.")
]
DataArgument = Annotated[Path, Argument(description="A dataset directory.")]
OutputOption = Annotated[Path, Option("-o", "--out", description="The output path.")]
RendererOption = Annotated[
    Literal["blender", "raster"], Option(description="BlenderProc, or the much faster OpenGL rasterizer.")
]
SeedOption = Annotated[int, Option(description="The same seed gives the same result.")]
SensorOption = Annotated[
    str | None, Option(metavar="NAME", description="One of a BOP directory's several sensors, such as cam1.")
]
NoDepthOption = Annotated[bool, Option("--no-depth", description="Ignore any depth images.")]
DepthScaleOption = Annotated[
    float | None, Option(metavar="METERS", description="Meters per unit of the depth images, such as 0.001.")
]
JsonOption = Annotated[bool, Option("--json", description="Print one JSON object and nothing else.")]


@app.command("generate")
def run_generate(
    scene: SceneArgument,
    images: Annotated[int, Option("-n", "--images", description="Image count, rounded up to complete groups.")],
    out: OutputOption,
    renderer: RendererOption = "blender",
    size: Annotated[str | None, Option(metavar="WxH", description="By default 256 wide, or native for test.")] = None,
    seed: SeedOption = 0,
    split: Annotated[Literal["train", "test"], Option(description="test has its own scenes and textures.")] = "train",
    quality: Annotated[
        Literal["fast", "good", "bop"] | None, Option(description="Blender's preset; fast by default.")
    ] = None,
    depth: Annotated[bool, Option("--depth", description="Store depth too.")] = False,
    normals: Annotated[bool, Option("--normals", description="Store surface normals too.")] = False,
    close_ups: Annotated[
        float | None, Option(metavar="N", description="Mean number of object crops per image.")
    ] = None,
    no_close_ups: Annotated[
        bool, Option("--no-close-ups", description="Store no crops. Only itdr trains without.")
    ] = False,
    extra_views: Annotated[
        bool, Option("--extra-views", description="Crop from further camera poses too; rasterize coarser meshes.")
    ] = False,
    workers: Annotated[
        int | None, Option(description="By default one per core. 0 renders in-process, without Ray.")
    ] = None,
    address: Annotated[str | None, Option(description="The HOST:PORT of a running Ray cluster to join.")] = None,
    timeout: Annotated[float | None, Option(description="Seconds after which a shard's worker counts as hung.")] = None,
) -> None:
    """Render a dataset. Running it again resumes, repairs or extends it."""
    from activepose.generator.run import generate
    from activepose.pipelines.progress import format_duration_estimate, open_progress_bar

    with open_progress_bar("images") as progress:
        result = generate(
            scene,
            images,
            out,
            renderer=renderer,
            size=None if size is None else parse_size(size),
            seed=seed,
            split=split,
            quality=quality,
            depth=depth,
            normals=normals,
            close_ups=0.0 if no_close_ups else close_ups,
            extra_views=extra_views,
            workers=workers,
            address=address or None,
            timeout=timeout,
            progress=progress,
            on_estimate=lambda estimate: logger.info(format_duration_estimate(estimate)),
        )
    for cause in result.retry_causes:
        logger.warning("Redone: %s", cause)
    summary = (
        f"{out} holds {result.image_count:,} images; "
        f"{result.rendered_image_count:,} were rendered in {result.elapsed_seconds:.1f} s."
    )
    if result.repaired_shard_count:
        summary += f" Corrupt shards replaced: {result.repaired_shard_count}."
    print(summary)


@app.command("install-blender")
def run_install_blender(
    python: Annotated[
        Path | None, Option(metavar="PATH", description="The Python 3.13 that Blender is to run on.")
    ] = None,
) -> None:
    """Install Blender ahead of its first use, as for an offline node or a container image."""
    from activepose.rendering.assets import prepare_assets
    from activepose.rendering.blender import environment
    from activepose.rendering.blender.client import BlenderRenderer
    from activepose.rendering.quality import QUALITY_PRESETS

    interpreter = environment.install_blender(python)
    # Starting Blender reveals a missing system library now.
    with BlenderRenderer(prepare_assets({}), QUALITY_PRESETS["fast"]) as renderer:
        print(f"Blender {renderer.ensure_process().status['version']} runs on {interpreter}.")


@app.command("inspect")
def run_inspect(data: DataArgument, as_json: JsonOption = False) -> None:
    """Check a dataset against its checksums, and summarize its contents."""
    from activepose.dataset.inspection import inspect_dataset

    result = inspect_dataset(data)
    if as_json:
        document = {
            "images": result.images,
            "groups": result.groups,
            "complete": result.complete,
            "expected_groups": result.expected_groups,
            "shards": result.shards,
            "bytes": result.bytes,
            "missing_groups": result.missing_groups,
            "damaged": result.damaged,
        }
        print(json.dumps(document))
        return
    print(f"{data}: {result.images:,} images in {result.groups:,} of {result.expected_groups:,} groups", end=", ")
    print(f"{result.shards:,} shards, {result.bytes / 1e6:,.1f} MB")
    for filename in result.damaged:
        print(f"damaged: {filename}")
    for first_group, stop_group in result.missing_groups:
        print(f"missing: groups {first_group} to {stop_group - 1}")
    print("Complete." if result.complete else "Incomplete: run the same `activepose generate` again.")


def parse_size(text: str) -> tuple[int, int]:
    """Parse the value of `--size`.

    Args:
        text: A size such as "320x240".

    Returns:
        The width and height in pixels.

    Raises:
        UserError: If `text` has another form.
    """
    match = re.fullmatch(r"(\d+)\s*x\s*(\d+)", text.strip().lower())
    if match is None:
        raise UserError(f'--size: "{text}" is not a size. Give the width and height in pixels, such as 320x240.')
    return int(match[1]), int(match[2])
