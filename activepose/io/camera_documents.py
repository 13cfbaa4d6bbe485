"""The syntax of calibration files (YAML, JSON, XML and ROS's oST), and access to their fields at any depth."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from activepose.errors import UserError
from activepose.io.documents import parse_document

type KeyPath = tuple[str, ...]

_MATRIX_KEYS = ("data", "rows", "cols", "dt", "type_id", "sizes", "step")


@dataclass(frozen=True, eq=False)
class CalibrationField:
    """A scalar, list or matrix in a calibration file.

    Attributes:
        path: The file, for error messages.
        keys: The keys that lead from the document's root to the value, as the file spells them.
        value: The parsed value. For a matrix with a `data` key, that key's value.
    """

    path: Path | str
    keys: KeyPath
    value: Any

    @property
    def name(self) -> str:
        """The last key, normalized by `normalize_name`."""
        return normalize_name(self.keys[-1])

    def make_error(self, message: str) -> UserError:
        """Build an error that names the file and the key."""
        return UserError(f"{self.path}: {'.'.join(self.keys)}: {message}")

    def parse_numbers(self, count: int | None = None) -> list[float]:
        """Flatten a scalar, a list, a list of rows, or space-separated text.

        Raises:
            UserError: An element is not a number, or `count` is given and there are not that many.
        """
        value = self.value.split() if isinstance(self.value, str) else self.value
        numbers = []
        for item in np.array(value, object).ravel():
            try:
                numbers.append(float(str(item)))
            except ValueError:
                problem = "is empty" if item is None else f"contains {str(item)[:40]!r}"
                raise self.make_error(f"{problem}. Write numbers there, such as 607.5 or 1e-05.") from None
        if count is not None and len(numbers) != count:
            raise self.make_error(f"has {len(numbers)} numbers. Give {count}, with points for decimal marks.")
        return numbers

    def parse_scalar(self) -> float:
        """Parse exactly one number, as `parse_numbers` does."""
        return self.parse_numbers(1)[0]


def normalize_name(name: object) -> str:
    """Remove case and punctuation from a key or a model name."""
    return re.sub(r"[\W_]", "", str(name)).lower()


def find_field(fields: list[CalibrationField], *names: str) -> CalibrationField | None:
    """Return the first of `fields` that has the first of `names` that occurs. Case and punctuation are ignored."""
    return next((field for name in map(normalize_name, names) for field in fields if field.name == name), None)


def iter_fields(path: Path | str, value: object, keys: KeyPath = ()) -> Iterator[CalibrationField]:
    """Yield every field below the mapping `value`. A mapping in a list has its index as its key."""
    if isinstance(value, dict):
        if keys and "data" in value and not isinstance(value["data"], dict):
            yield CalibrationField(path=path, keys=keys, value=value["data"])
            value = {key: child for key, child in value.items() if key not in _MATRIX_KEYS}
        for key, child in value.items():
            yield from iter_fields(path, child, (*keys, str(key)))
    elif isinstance(value, list) and any(isinstance(child, dict) for child in value):
        yield from iter_fields(path, dict(enumerate(value)), keys)
    else:
        yield CalibrationField(path=path, keys=keys, value=value)


def parse_calibration_document(text: str, path: Path | str) -> object:
    """Parse the `text` of the calibration file `path` into nested dicts, lists and scalars.

    Raises:
        UserError: The text is malformed.
    """
    if re.search(r"^\[image\]\s*$", text, re.MULTILINE):
        return _parse_ost(text, path)
    if text.lstrip().startswith("<"):
        if "<!ENTITY" in text:  # Entities can expand a file a hundredfold, and can name other files.
            raise UserError(f"{path}: declares an XML entity. Write the value in its place.")
        try:
            return _convert_xml_element(ElementTree.fromstring(text.strip()))
        except ElementTree.ParseError as error:
            raise UserError(f"{path}: is not valid XML: {error}. Correct the file there.") from None
        except RecursionError:
            raise UserError(f"{path}: is nested too deeply. Check that it is the intended file.") from None
    # Remove FileStorage's nonstandard directive and tags, and the empty document that ends a ROS topic echo.
    standard_text = re.sub(r"^%YAML[: ]1\.\d|!!opencv-[\w-]+|^---\s*\Z", "", text, flags=re.MULTILINE)
    return parse_document(standard_text, path)


def _convert_xml_element(element: ElementTree.Element) -> object:
    if len(element) == 0:
        return (element.text or "").strip().strip('"')
    if element[0].tag == "_":  # FileStorage's tag for sequence items.
        return [_convert_xml_element(child) for child in element]
    return {child.tag: _convert_xml_element(child) for child in element}


def _parse_ost(text: str, path: Path | str) -> dict[str, Any]:
    """Parse ROS's ost.txt: `[section]` lines, key lines, and below each key its lines of numbers."""
    document: dict[str, Any] = {}
    section = document
    key = None
    for line_number, raw_line in enumerate(text.splitlines(), 1):
        line = raw_line.partition("#")[0].strip()
        if line.startswith("["):
            section = document.setdefault(line, {})
            key = None
        elif line[:1].isalpha():
            key = line
            if key in section and section is not document.get("[image]"):  # A stereo file repeats [image].
                raise UserError(f'{path}: line {line_number}: found duplicate key "{key}". Keep one of them.')
            section[key] = None
        elif line and key is None:
            raise UserError(f"{path}: line {line_number}: has numbers with no key above them. Add the key.")
        elif line and key is not None:
            section[key] = f"{section[key] or ''} {line}"
    return document
