"""`evaluate`: score models on a dataset, and write results.json, errors.csv and report.html."""

import itertools
import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from activepose.arguments import validate_arguments
from activepose.dataset.bop.reader import DEFAULT_VIEW_COUNT
from activepose.dataset.bop_import import import_bop_groups
from activepose.dataset.reader import Dataset
from activepose.dataset.view_source import BopDirectory, open_view_source
from activepose.errors import UserError
from activepose.estimation.model import Model
from activepose.evaluation.cross_view_consistency import ConsistencyResults, compute_consistency_result
from activepose.evaluation.groups import collect_evaluation_groups, list_transform_names
from activepose.evaluation.metrics import LabelKind, get_label_kind
from activepose.evaluation.model_opening import open_model
from activepose.evaluation.paper_tables import identify_experiment
from activepose.evaluation.report.errors_csv import CSV_HEADER, format_errors_csv
from activepose.evaluation.report.failure_cases import collect_failure_cases
from activepose.evaluation.report.pages import render_consistency_report, render_evaluation_report
from activepose.evaluation.results import EvaluationResults, build_model_result
from activepose.evaluation.scoring import SubsetScorer
from activepose.evaluation.subsets import MAX_EXHAUSTIVE_VIEWS, Tolerance, score_subsets
from activepose.io.atomic import PARTIAL_SUFFIX, report_disk_full, write_atomic

RESULTS_FILENAME = "results.json"
ERRORS_FILENAME = "errors.csv"
REPORT_FILENAME = "report.html"

type ProgressCallback = Callable[[int, int], None]

_GENERATOR = "activepose evaluate"
# An output file of an earlier evaluation has its signature within the first `_SIGNATURE_SEARCH_BYTES`.
_FILE_SIGNATURES = {
    RESULTS_FILENAME: _GENERATOR,
    ERRORS_FILENAME: ",".join(CSV_HEADER[:4]),
    REPORT_FILENAME: _GENERATOR,
}
_SIGNATURE_SEARCH_BYTES = 256
_MAX_FAILURE_CASES_PER_MODEL = 6
_MAX_FAILURE_CASES = 18


@validate_arguments
def evaluate(
    models: Sequence[Model | Path | str],
    data: Dataset | Path | str,
    out: Path | str,
    *,
    tolerance_mm: float,
    tolerance_rad: float | None = None,
    views: int | None = None,
    sensor: str | None = None,
    no_depth: bool = False,
    device: str = "cpu",
    progress: ProgressCallback = lambda done, total: None,
) -> EvaluationResults | ConsistencyResults:
    """Score models on the same groups, under every subset of the views.

    Data without ground truth is scored by its cross-view consistency instead.

    Args:
        models: Open models or model directories, all of the same parts. Open models stay open.
        data: An open dataset, or the directory of a dataset or of BOP data.
        out: The directory for results.json, errors.csv and report.html. An earlier evaluation in it is replaced.
        tolerance_mm: The bound on the 95th percentile of the recommended subset's position error.
        tolerance_rad: The same bound for the angle error, or None for no bound.
        views: The group size for BOP data: by default 4 if the camera moves, else 1. It must be None for a dataset.
        sensor: The sensor of BOP data that has several, such as cam1.
        no_depth: Whether to ignore the depth images in `data`.
        device: Where the networks of the model directories run, as for `Model`.
        progress: Called with the completed and total image counts, summed over the models.

    Returns:
        The contents of results.json. `label` is None if and only if they are `ConsistencyResults`.

    Raises:
        UserError: If an argument is invalid, a model is incompatible with the data, no group can be scored, or `out`
            holds other files with the output names.
        DiskFullError: If the disk is full. An earlier evaluation in `out` is unchanged.
    """
    tolerance = Tolerance(position_mm=tolerance_mm, angle_rad=tolerance_rad)
    if not models:
        raise UserError("models is empty. Give at least one model directory.", parameters=["models"])
    with ExitStack() as stack:
        open_models = [stack.enter_context(open_model(model, device)) for model in models]
        source = open_view_source(data, views, sensor=sensor)
        if isinstance(source, Dataset):
            if views is not None:
                raise UserError(
                    f"views applies only to BOP data, got {views} for a dataset, which has its own groups. Omit it.",
                    parameters=["views"],
                )
            dataset = source
            dropped_image_count = 0
        else:
            for model in open_models:
                model.check_data(source)
            _prepare_output_directory(Path(out))
            temporary_directory = stack.enter_context(_create_temporary_directory(Path(out)))
            dataset, dropped_image_count = _import_bop_source(source, views, temporary_directory / "imported", no_depth)
        for model in open_models:
            model.check_data(dataset)

        has_multi_view_groups = len(dataset) > len(dataset.group_keys)
        if has_multi_view_groups and not dataset.get_row_counts("truth").any():
            return _evaluate_consistency(open_models, dataset, Path(out), progress, no_depth)
        return _evaluate_accuracy(open_models, dataset, Path(out), tolerance, progress, dropped_image_count, no_depth)


def _import_bop_source(
    source: BopDirectory, view_count: int | None, directory: Path, no_depth: bool
) -> tuple[Dataset, int]:
    """Import BOP groups as a dataset in `directory`, and return it with the number of images dropped."""
    # Without truncation, "all views" would be a subset that only the few longest groups have.
    groups = [group[: view_count or DEFAULT_VIEW_COUNT] for group in source.groups]
    dropped_image_count = sum(map(len, source.groups)) - sum(map(len, groups))
    import_bop_groups(source.source, groups, directory, no_depth=no_depth)
    return Dataset(directory, source=source.source), dropped_image_count


def _evaluate_accuracy(
    models: list[Model],
    dataset: Dataset,
    output_directory: Path,
    tolerance: Tolerance,
    progress: ProgressCallback,
    dropped_image_count: int,
    no_depth: bool,
) -> EvaluationResults:
    groups, exclusion_counts = collect_evaluation_groups(dataset, models)
    _prepare_output_directory(output_directory)

    scene = models[0].scene
    view_names = list_transform_names(dataset, groups)
    label_kinds = {get_label_kind(scene, part) for part in scene.parts.values()}
    label_kind: LabelKind = label_kinds.pop() if len(label_kinds) == 1 and dataset.has_cell_poses else "full"
    is_greedy = len(view_names) > MAX_EXHAUSTIVE_VIEWS
    experiment = identify_experiment(groups, view_names, label_kind, dataset.manifest.scene.fixtures)

    image_count = sum(len(group.views) for group in groups)
    on_image = _create_image_counter(progress, image_count * len(models))
    scorers = [SubsetScorer(model, dataset, groups, on_image, no_depth=no_depth) for model in models]
    model_errors = [score_subsets(scorer, view_names, tolerance) for scorer in scorers]
    titles = _make_unique_titles(models)
    results = EvaluationResults(
        generator=_GENERATOR,
        data=dataset.source.resolve().name,
        part=", ".join(scene.parts),
        relative_to=dataset.manifest.scene.relative_to,
        label=label_kind,
        transforms=view_names,
        search="greedy" if is_greedy else "exhaustive",
        groups=len(groups),
        images=image_count,
        left_out=exclusion_counts,
        images_left_over=dropped_image_count,
        tolerance=tolerance.to_json(),
        models=[
            build_model_result(
                scorers[index],
                model_errors[index],
                title=title,
                baseline_errors=model_errors[0] if index else None,
                experiment=experiment,
                tolerance=tolerance,
                is_greedy=is_greedy,
            )
            for index, title in enumerate(titles)
        ],
    )

    case_count = max(1, min(_MAX_FAILURE_CASES_PER_MODEL, _MAX_FAILURE_CASES // len(models)))
    failure_cases = [collect_failure_cases(scorer, dataset, case_count) for scorer in scorers]
    errors_csv = format_errors_csv(dict(zip(titles, model_errors, strict=True)), groups)
    _write_outputs(output_directory, results, errors_csv, render_evaluation_report(results, failure_cases))
    return results


def _evaluate_consistency(
    models: list[Model], dataset: Dataset, output_directory: Path, progress: ProgressCallback, no_depth: bool
) -> ConsistencyResults:
    _prepare_output_directory(output_directory)
    on_image = _create_image_counter(progress, len(dataset) * len(models))
    results = ConsistencyResults(
        generator=_GENERATOR,
        data=dataset.source.resolve().name,
        part=", ".join(models[0].scene.parts),
        label=None,
        groups=len(dataset.group_keys),
        images=len(dataset),
        models=[
            compute_consistency_result(model, dataset, title, on_image, no_depth=no_depth)
            for model, title in zip(models, _make_unique_titles(models), strict=True)
        ],
    )
    _write_outputs(output_directory, results, format_errors_csv({}, []), render_consistency_report(results))
    return results


def _create_image_counter(progress: ProgressCallback, total_count: int) -> Callable[[], None]:
    counter = itertools.count(1)
    return lambda: progress(next(counter), total_count)


def _make_unique_titles(models: Sequence[Model]) -> list[str]:
    """Return the models' names, each with its 1-based position if any name is repeated."""
    names = [model.name for model in models]
    if len(set(names)) == len(names):
        return names
    return [f"{name} ({position})" for position, name in enumerate(names, 1)]


def _prepare_output_directory(directory: Path) -> None:
    """Create `directory`, and check that the outputs would overwrite nothing but an earlier evaluation."""
    try:
        with report_disk_full(directory):
            directory.mkdir(parents=True, exist_ok=True)
        for filename, signature in _FILE_SIGNATURES.items():
            path = directory / filename
            if not path.exists():
                continue
            with path.open("rb") as file:
                if signature.encode() not in file.read(_SIGNATURE_SEARCH_BYTES):
                    raise UserError(f"{path} exists and is not from an evaluation. Choose another directory.")
    except OSError as error:
        raise UserError(f"{error.filename}: cannot be written: {error.strerror}. Choose another directory.") from None


@contextmanager
def _create_temporary_directory(output_directory: Path) -> Iterator[Path]:
    """Yield a temporary directory inside `output_directory`, for which a full disk in the block is reported."""
    with (
        report_disk_full(output_directory),
        tempfile.TemporaryDirectory(suffix=PARTIAL_SUFFIX, prefix=".", dir=output_directory) as directory_name,
    ):
        yield Path(directory_name)


def _write_outputs(
    directory: Path, results: EvaluationResults | ConsistencyResults, errors_csv: bytes, report_html: bytes
) -> None:
    contents = {
        RESULTS_FILENAME: json.dumps(results, indent=1, allow_nan=False).encode(),
        ERRORS_FILENAME: errors_csv,
        REPORT_FILENAME: report_html,
    }
    # All three are written before any is replaced, so that a full disk cannot mix the files of two runs.
    with _create_temporary_directory(directory) as staging_directory:
        for filename, content in contents.items():
            write_atomic(staging_directory / filename, content)
        for filename in contents:
            (staging_directory / filename).replace(directory / filename)
