"""The commands that need the `train` extra."""

import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from activepose.errors import UserError
from activepose.pipelines.cli.data_commands import NoDepthOption, OutputOption, SceneArgument, SeedOption, SensorOption

app = typer.Typer()


@app.command(
    "train", context_settings={"allow_extra_args": True, "ignore_unknown_options": True}, add_help_option=False
)
def run_train(context: typer.Context) -> None:
    """Train with Lightning: fit, validate or test."""
    _require_train_extra()
    from activepose.training.cli import train

    train(context.args)


@app.command("learn")
def run_learn(
    scene: SceneArgument,
    out: OutputOption,
    method: Annotated[Literal["dense", "itdr"], Option(description="The estimation method.")] = "dense",
    minutes: Annotated[float, Option(description="The wall time for rendering, training and testing.")] = 20.0,
    renderer: Annotated[
        Literal["raster", "blender", "mixed"], Option(description="The source of the training images.")
    ] = "raster",
    seed: SeedOption = 0,
    weights: Annotated[Path | None, Option(description="A file from fetch-weights, instead of a download.")] = None,
    work: Annotated[Path | None, Option(description="Keep the images, logs and checkpoint in this directory.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", description="Replace a model in the output directory.")] = False,
) -> None:
    """Generate a dataset, then train and test a model. The same command resumes an interrupted run."""
    _require_train_extra()
    from activepose.pipelines.learn import learn

    model_directory = learn(
        scene,
        out,
        method=method,
        minutes=minutes,
        renderer=renderer,
        seed=seed,
        weights=weights,
        work=work,
        overwrite=overwrite,
    )
    print(f"Wrote {model_directory}.")


@app.command("adapt")
def run_adapt(
    model: Annotated[Path, Argument(description="A dense model, which is not modified.")],
    data: Annotated[Path, Argument(description="A captured dataset or a BOP directory. Ground truth is not read.")],
    out: OutputOption,
    steps: Annotated[int, Option(description="Training steps. Two cores run about 100 a minute.")] = 500,
    views: Annotated[
        int | None, Option(metavar="K", description="Group size for a BOP directory; 4 by default.")
    ] = None,
    sensor: SensorOption = None,
    no_depth: NoDepthOption = False,
    seed: SeedOption = 0,
) -> None:
    """Fine-tune a model on unlabeled real images, and report the change in cross-view consistency."""
    _require_train_extra()
    from activepose.pipelines.adapt import adapt

    result = adapt(model, data, out, steps=steps, views=views, sensor=sensor, no_depth=no_depth, seed=seed)
    print(
        f"Trained on {result.labeled_image_count:,} model-labeled images, "
        f"and held out {result.held_out_group_count} groups."
    )
    if result.median_discrepancies_mm and result.mean_discrepancy_change:
        print(
            "The median cross-view discrepancy went from {:.2f} to {:.2f} mm.".format(*result.median_discrepancies_mm)
        )
        print(
            "The mean changed by {value:+.2f} mm ({low:+.2f} to {high:+.2f}).".format(**result.mean_discrepancy_change)
        )
    print("The number of views without a pose to compare went from {} to {}.".format(*result.uncompared_view_counts))
    print(f"{result.summary} Wrote {out}.")


@app.command("fetch-weights")
def run_fetch_weights(
    backbone: Annotated[str, Argument(description="A timm model, such as resnet18.tv_in1k.")], out: OutputOption
) -> None:
    """Save pretrained weights, for nodes without network access."""
    _require_train_extra()
    from activepose.training.backbones import fetch_weights

    fetch_weights(backbone, out)
    print(f"Wrote {out}.")


def _require_train_extra() -> None:
    if not all(map(find_spec, ("torch", "pytorch_lightning", "timm"))):
        raise UserError(f"Training requires the train extra. Run: {sys.executable} -m pip install 'activepose[train]'")
