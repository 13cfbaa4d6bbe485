"""`manifest.json`: a dataset's scene, size and generation settings. Field names are JSON keys."""

from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from activepose.rendering.quality import QualityName, RendererName
from activepose.scenes.fields import Name
from activepose.scenes.sampling.sampler import Split
from activepose.scenes.schema import PartSpec, SceneFile
from activepose.scenes.storage import StoredScene

MANIFEST_FILENAME = "manifest.json"
FORMAT_3_BLENDER_VERSION = "4.2.23"  # The only version that formats 1 to 3 were rendered with. They do not record it.


class GenerationConfig(BaseModel):
    """The settings that, with the scene, determine every rendered group.

    Attributes:
        seed: The random seed.
        split: Selects the random stream and the textures.
        size: The image width and height in pixels.
        renderer: The renderer's name.
        quality: Blender's quality preset, or None for the rasterizer.
        depth: Whether depth images are stored.
        sampler_version: The value of `SAMPLER_VERSION`.
        close_ups: The mean number of object crops per image.
        normals: Whether normal images are stored.
        extra_views: Whether crops may come from additional camera poses of a group.
    """

    model_config = ConfigDict(frozen=True)

    seed: int
    split: Split
    size: tuple[int, int]
    renderer: RendererName
    quality: QualityName | None
    depth: bool
    sampler_version: int
    close_ups: float = 0.0
    normals: bool = False
    extra_views: bool = False


class BlenderVersionRange(BaseModel):
    """Consecutive groups that one version of Blender renders."""

    model_config = ConfigDict(frozen=True)

    first: int
    stop: int  # one past the last group
    version: str


def merge_version_ranges(ranges: Iterable[BlenderVersionRange]) -> list[BlenderVersionRange]:
    """Sort disjoint ranges, drop the empty ones, and join adjacent ones of the same version."""
    merged: list[BlenderVersionRange] = []
    for version_range in sorted(ranges, key=lambda version_range: version_range.first):
        if version_range.first >= version_range.stop:
            continue
        if merged and (merged[-1].stop, merged[-1].version) == (version_range.first, version_range.version):
            merged[-1] = merged[-1].model_copy(update={"stop": version_range.stop})
        else:
            merged.append(version_range)
    return merged


class PartlessSceneFile(SceneFile):
    """The scene of imported images whose source defines no parts, such as a ROS bag."""

    parts: dict[Name, PartSpec] = Field(default_factory=dict, max_length=0)


class Manifest(StoredScene):
    """The contents of `manifest.json`.

    Attributes:
        format_version: The dataset format's version.
        groups: The number of groups in the complete dataset.
        recipe: The generation settings, or None for real images.
        blender_versions: The Blender version of each group. Empty unless Blender is the renderer.
    """

    FILENAME = MANIFEST_FILENAME
    KIND = "dataset"
    CREATE_COMMAND = "activepose generate"
    VERSION = 5

    format_version: int = VERSION
    groups: int = Field(ge=0)
    recipe: GenerationConfig | None
    blender_versions: list[BlenderVersionRange] = Field(default_factory=list)

    @field_validator("scene", mode="before")
    @classmethod
    def _parse_partless_scene(cls, scene: Any) -> Any:
        is_partless = isinstance(scene, dict) and scene.get("parts") == {}
        return PartlessSceneFile.model_validate(scene) if is_partless else scene

    @model_validator(mode="before")
    @classmethod
    def _add_implicit_blender_version(cls, document: Any) -> Any:
        if not isinstance(document, dict) or document.get("format_version", cls.VERSION) > 3:
            return document
        recipe = document.get("recipe")
        if not isinstance(recipe, dict) or recipe.get("renderer") != "blender":
            return document
        version_range = {"first": 0, "stop": document.get("groups"), "version": FORMAT_3_BLENDER_VERSION}
        return document | {"blender_versions": [version_range]}

    def list_differences(self, other: Manifest) -> list[str]:
        """Describe each field that differs from `other`, apart from the group count, the versions and `acceptance`."""
        ignored_fields: dict[str, Any] = dict.fromkeys(("groups", "format_version", "blender_versions"), True)
        ignored_fields["scene"] = {"acceptance"}  # No image depends on it.
        omitted_fields: dict[str, Any] = {"scenery_digests": {}, "asset_digests": {}}  # when they are empty
        actual = omitted_fields | self.model_dump(mode="json", exclude=ignored_fields)
        expected = omitted_fields | other.model_dump(mode="json", exclude=ignored_fields)
        return _list_differences("", actual, expected)


def _list_differences(field: str, actual: Any, expected: Any) -> list[str]:
    if isinstance(actual, dict) and isinstance(expected, dict):
        # The order of parts and transforms is significant.
        if actual.keys() == expected.keys() and list(actual) != list(expected):
            return [f"{field} has {', '.join(actual)}, not {', '.join(expected)}"]
        differences = []
        for key in actual | expected:
            child_field = f"{field}.{key}".lstrip(".")
            if key not in actual:
                differences.append(f"{child_field} is not set, but the request sets it")
            elif key not in expected:
                differences.append(f"{child_field} is set, but the request omits it")
            else:
                differences += _list_differences(child_field, actual[key], expected[key])
        return differences
    return [] if actual == expected else [f"{field} is {actual!s:.40}, not {expected!s:.40}"]
