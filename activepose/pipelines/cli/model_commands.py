"""The commands that run and evaluate models."""

import math
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from activepose.errors import UserError
from activepose.geometry.units import UNIT_TO_METERS
from activepose.pipelines.cli.data_commands import NoDepthOption, OutputOption, SeedOption, SensorOption

if TYPE_CHECKING:
    from activepose.estimation.model import Model
    from activepose.evaluation.rejections import RejectionCount

app = typer.Typer()

DataArgument = Annotated[Path, Argument(description="A dataset, or a directory in the BOP layout.")]
DeviceOption = Annotated[str, Option(description="Where the model's networks run: cpu, cuda or cuda:N.")]

_UNIT_TO_MILLIMETERS = {unit: 1000 * meters for unit, meters in UNIT_TO_METERS.items()}
_UNIT_TO_RADIANS = {"rad": 1.0, "deg": math.pi / 180}


@app.command("calibrate-confidence")
def run_calibrate_confidence(
    model: Annotated[Path, Argument(description="A model directory. Its confidence.json is written.")],
    minutes: Annotated[float, Option(description="The wall time limit.")] = 2.0,
    max_groups: Annotated[int, Option(description="The limit on rendered groups.")] = 500,
    seed: SeedOption = 0,
) -> None:
    """Test a model on held-out renders, and fit its score and covariance to them."""
    from activepose.pipelines.confidence import calibrate_confidence

    report = calibrate_confidence(model, minutes=minutes, max_groups=max_groups, seed=seed)
    print(report.table)
    print(report.summary)


@app.command("evaluate")
def run_evaluate(
    models: Annotated[list[Path], Argument(metavar="MODEL...", description="One or more model directories.")],
    data: DataArgument,
    out: OutputOption,
    tolerance_mm: Annotated[
        str, Option("--tolerance", metavar="MM", description="The bound on the 95th percentile of the position error.")
    ] = "5mm",
    tolerance_rad: Annotated[
        str | None,
        Option("--angle-tolerance", metavar="RAD", description="The same for the angle, such as 0.05 or 3deg."),
    ] = None,
    views: Annotated[
        int | None, Option(metavar="K", description="Images per group of BOP data; 4 if the camera moves.")
    ] = None,
    sensor: SensorOption = None,
    no_depth: NoDepthOption = False,
    device: DeviceOption = "cpu",
) -> None:
    """Score every subset of the views, and report the smallest that meets the tolerance."""
    from activepose.evaluation.report.pages import format_consistency_summary, format_recommendation
    from activepose.evaluation.run import REPORT_FILENAME, evaluate
    from activepose.pipelines.progress import open_progress_bar

    millimeters = parse_millimeters(tolerance_mm)
    radians = None if tolerance_rad is None else parse_radians(tolerance_rad)
    with open_progress_bar("images") as progress:
        results = evaluate(
            models,
            data,
            out,
            tolerance_mm=millimeters,
            tolerance_rad=radians,
            views=views,
            sensor=sensor,
            no_depth=no_depth,
            device=device,
            progress=progress,
        )
    if results["label"] is None:
        for consistency_result in results["models"]:
            print(f"{consistency_result['title']}: {format_consistency_summary(consistency_result)}")
            _print_rejections(consistency_result["rejections"])
    else:
        for model_result in results["models"]:
            recommendation = format_recommendation(model_result["recommendation"], results["tolerance"])
            print(f"{model_result['title']}: {recommendation}")
            _print_rejections(model_result["rejections"])
        print(f"Groups scored: {results['groups']:,}; excluded: {sum(results['left_out'].values()):,}.")
    print(f"Wrote {out / REPORT_FILENAME}.")


def open_optional_model(directory: Path | None, device: str) -> AbstractContextManager[Model | None]:
    """Open the model that a command's `--model` names.

    Args:
        directory: The value of `--model`, or None.
        device: The value of `--device`.

    Returns:
        A context manager for the model, or for None.

    Raises:
        UserError: The model cannot be opened on `device`, or there is no model and `device` is not the default.
    """
    if directory is None:
        if device != "cpu":
            raise UserError("--device applies to --model. Give that too.")
        return nullcontext()
    from activepose.estimation.model import Model

    return Model(directory, device=device)


def _print_rejections(rejections: list[RejectionCount]) -> None:
    from activepose.evaluation.rejections import format_verdict

    for rejection in rejections:
        verdict_text = format_verdict(rejection["verdict"], rejection["cause"])
        print(f"  Groups rejected with all views: {rejection['groups']:,} {verdict_text}.")


def parse_millimeters(tolerance: str) -> float:
    """Parse the value of `--tolerance`, such as "2" or "0.2cm", to millimeters. Raise UserError if it is invalid."""
    return _parse_quantity("--tolerance", tolerance, _UNIT_TO_MILLIMETERS)


def parse_radians(angle_tolerance: str) -> float:
    """Parse the value of `--angle-tolerance`, such as "3deg", to radians. Raise UserError if it is invalid."""
    return _parse_quantity("--angle-tolerance", angle_tolerance, _UNIT_TO_RADIANS)


def _parse_quantity(flag: str, text: str, scale_by_unit: dict[str, float]) -> float:
    """Convert `text` to the first unit of `scale_by_unit`, which is also the unit of a bare number."""
    unit = next((unit for unit in scale_by_unit if text.endswith(unit)), "")
    try:
        return float(text.removesuffix(unit)) * scale_by_unit.get(unit, 1.0)
    except ValueError:
        raise UserError(
            f'{flag}: "{text}" is not a quantity. Give a number of {next(iter(scale_by_unit))}, '
            f"or a number and one of: {', '.join(scale_by_unit)}."
        ) from None
