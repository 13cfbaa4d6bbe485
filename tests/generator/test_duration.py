"""The duration that `generate` announces."""

import pytest

from activepose.generator.duration import DurationEstimate, estimate_duration
from activepose.generator.planning import make_generation_config, make_job
from activepose.generator.run import generate
from activepose.pipelines.progress import format_duration_estimate
from activepose.scenes.loading import load_scene


def test_estimate_precedes_rendering_and_covers_only_missing_images(tmp_path):
    events = []
    for image_count in (8, 136, 136):
        generate(
            "reference",
            image_count,
            tmp_path / "data",
            renderer="raster",
            size=(64, 48),
            close_ups=0,
            workers=0,
            on_estimate=lambda estimate: events.append((estimate.image_count, len(list(tmp_path.glob("data/*.h5"))))),
        )
    assert events == [(8, 0), (128, 1)]


def test_blender_estimate_matches_the_benchmark_without_starting_blender(tmp_path):
    scene = load_scene("reference")
    job = make_job(scene, make_generation_config(scene, quality="good", close_ups=0))
    estimate = estimate_duration(job, 1000, tmp_path / "data", workers=1, address=None)
    assert estimate.seconds == pytest.approx(4000 * 1.022, rel=0.05)


@pytest.mark.parametrize(("seconds", "expected"), [(0.2, "1 s"), (42, "42 s"), (600, "10 min"), (9000, "2.5 h")])
def test_duration_is_stated_in_a_suitable_unit(seconds, expected):
    estimate = DurationEstimate(image_count=2000, seconds=seconds, core_count=2, has_gpu=False)
    assert format_duration_estimate(estimate) == f"Rendering 2,000 images takes about {expected} on 2 CPU cores."
