import cv2
import numpy as np
import pytest

from activepose.dataset.reader import Dataset
from activepose.evaluation.groups import collect_evaluation_groups
from activepose.evaluation.report.failure_cases import collect_failure_cases
from activepose.evaluation.run import evaluate
from activepose.evaluation.scoring import SubsetScorer


@pytest.fixture(scope="module")
def markup_dataset(generate_dataset):
    """The names of the part and the views contain HTML and mathtext."""
    return generate_dataset({"<b>": (-0.17, 0.17), '"><i>$^$': (0.17, 0.17)}, 8, part_name="<b>", image_size=(160, 120))


@pytest.fixture
def collect_cases(markup_dataset, fake_model):
    """Collects the failure cases of a model whose x error is proportional to the group index."""

    def collect_for_error(error_mm_per_group, max_count):
        dataset = Dataset(markup_dataset)
        model = fake_model(markup_dataset, lambda group_index, _: (error_mm_per_group * group_index, 0, 0))
        groups, _ = collect_evaluation_groups(dataset, [model])
        scorer = SubsetScorer(model, dataset, groups, on_image=lambda: None)
        scorer.evaluate_subsets([])
        return collect_failure_cases(scorer, dataset, max_count)

    return collect_for_error


def find_contour_column(color_response):
    """Return the median column of the 100 pixels with the strongest response."""
    return np.median(np.argsort(color_response, axis=None)[-100:] % color_response.shape[1])


@pytest.mark.slow
def test_report_opens_offline_with_the_recommendation_first_and_names_escaped(
    markup_dataset, fake_model, tmp_path, open_in_browser
):
    models = [
        fake_model(markup_dataset, lambda _, view_name: (1 if view_name == "<b>" else 9, 0, 0), name="<u>accurate"),
        fake_model(markup_dataset, lambda group_index, _: (30, 0, 0.3) if group_index else None, name="inaccurate"),
    ]
    evaluate(models, markup_dataset, tmp_path, tolerance_mm=2)
    with open_in_browser(tmp_path / "report.html") as page:
        assert page.locator("#answer h2").all_inner_texts() == [
            "One view meets 2 mm: <b>.",
            "No subset of the views meets 2 mm. Rejections rule out any tolerance: at best, 1 of 4 selection groups "
            "are rejected, where 5% may be. The accepted poses miss it too.",
        ]
        bounding_box = page.locator("#answer").bounding_box()
        assert bounding_box["y"] + bounding_box["height"] < 720
        assert page.title().startswith("<b>")
        assert "The pose of <b> relative" in page.inner_text("main")
        assert page.locator("b, i, u, script").count() == 0
        image_widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert len(image_widths) == 2 + 2 * 6 * 2  # Two charts, and two views of each model's six cases.
        assert min(image_widths) > 0
        page.locator("#worst summary").last.click()
        assert "rejected" in page.inner_text("#worst")


def test_failure_cases_are_sorted_by_descending_error(collect_cases):
    cases = collect_cases(10, max_count=3)
    assert [(case.group_index, round(case.position_mm)) for case in cases] == [(7, 70), (6, 60), (5, 50)]


@pytest.mark.parametrize("error_mm_per_group", [10, -10])
def test_estimated_contour_is_offset_in_the_direction_of_the_error(collect_cases, error_mm_per_group):
    (case,) = collect_cases(error_mm_per_group, max_count=1)
    overlay = cv2.imdecode(np.frombuffer(case.images["<b>"], np.uint8), cv2.IMREAD_COLOR_RGB).astype(int)
    red, green, blue = overlay.transpose(2, 0, 1)
    # The table's x axis is parallel to the image's.
    offset_pixels = find_contour_column(red + blue - 2 * green) - find_contour_column(green - red)
    assert np.sign(error_mm_per_group) * offset_pixels > 20
