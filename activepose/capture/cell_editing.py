"""Round-trip editing of a cell file, which preserves its comments and key order."""

import dataclasses
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq

from activepose.capture.cell import Cell, build_cell, load_cell
from activepose.io.atomic import write_atomic
from activepose.io.documents import parse_document, read_document, read_text
from activepose.scenes.fields import Section
from activepose.scenes.validation import parse_scene

# `load_scene` copies these sections verbatim, so changing them cannot affect a mesh.
_VERBATIM_SECTIONS = {"cell", "transform_sets", "transform_set"}


def edit_cell[Key: str | tuple[str, ...]](
    path: Path, changes: Mapping[Key, Any], loaded_cell: Cell | None = None
) -> Cell:
    """Apply changes to a cell file atomically.

    Args:
        path: The YAML file.
        changes: New values by dotted field name, or by tuple of keys. None removes the field.
        loaded_cell: The cell as previously loaded from `path`. Its meshes are reused unless `changes` can affect them.

    Returns:
        The updated cell.

    Raises:
        UserError: If the file or the result violates the schema. The file is then unchanged.
    """
    parse_scene(read_document(path), str(path))  # The user may have edited the file since it was loaded.
    changes_by_keys = {
        tuple(field.split(".") if isinstance(field, str) else field): value for field, value in changes.items()
    }
    text = _apply_changes(read_text(path), changes_by_keys)
    spec = parse_scene(parse_document(text, "cell.yaml"), str(path))
    write_atomic(path.resolve(), text.encode())

    changed_sections = {keys[0] for keys in changes_by_keys}
    if (
        loaded_cell is None
        or not changed_sections <= _VERBATIM_SECTIONS
        or list(loaded_cell.scene.bodies) != [*spec.parts, *spec.fixtures]
    ):
        return load_cell(path)
    updated_sections = {section: getattr(spec, section) for section in _VERBATIM_SECTIONS}
    updated_spec = loaded_cell.scene.spec.model_copy(update=updated_sections)
    return build_cell(path, dataclasses.replace(loaded_cell.scene, spec=updated_spec))


def _apply_changes(text: str, changes: Mapping[tuple[str, ...], Any]) -> str:
    yaml = YAML()
    yaml.width = 1000
    yaml.preserve_quotes = True
    document = yaml.load(text.replace("\r\n", "\n"))  # ruamel.yaml drops blank lines that end in CRLF.
    for (*parent_keys, key), value in changes.items():
        section = document
        for parent_key in parent_keys:
            if section.get(parent_key) is None:
                section[parent_key] = CommentedMap()
            section = section[parent_key]
        if value is None:
            section.pop(key, None)
        else:
            section[key] = _to_yaml_node(value)
    output = io.StringIO()
    yaml.dump(document, output)
    return output.getvalue()


def _to_yaml_node(value: Any) -> Any:
    """Convert a value for dumping, with poses and sequences in flow style so that each takes one line."""
    if isinstance(value, Section):
        value = CommentedMap(value.model_dump(mode="json", exclude_none=True))
        value.fa.set_flow_style()
    elif isinstance(value, dict):
        value = {key: _to_yaml_node(child) for key, child in value.items()}
    elif isinstance(value, list | tuple) and any(isinstance(child, Section) for child in value):
        value = [_to_yaml_node(child) for child in value]
    elif isinstance(value, list | tuple):
        value = CommentedSeq(value)
        value.fa.set_flow_style()
    return value
