"""Parsing of small user-written YAML and JSON files into dicts, lists and scalars."""

import json
import re
import warnings
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer, ComposerError
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError, YAMLWarning
from ruamel.yaml.nodes import Node, ScalarNode

from activepose.errors import UserError

MAX_DOCUMENT_BYTES = 1_000_000
MAX_JSON_DEPTH = 200
_NO_BREAK_SPACE = "\xa0"


def read_document(path: Path | str) -> object:
    """Read a JSON file, if `path` ends in .json, or else a YAML file.

    Returns:
        Nested dicts, lists and scalars. None for an empty YAML file.

    Raises:
        UserError: The file is unreadable, too large or malformed, or has a duplicate key.
    """
    return parse_document(read_text(path), path)


def read_text(path: Path | str) -> str:
    """Read a UTF-8 file, with or without a byte order mark.

    Raises:
        UserError: The file is unreadable, larger than `MAX_DOCUMENT_BYTES`, or not UTF-8.
    """
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_DOCUMENT_BYTES + 1)
    except FileNotFoundError:
        raise UserError(f"{path}: no such file. Check the path.") from None
    except OSError as error:
        raise UserError(f"{path}: cannot be read: {error.strerror}. Give the path of a readable file.") from None
    if len(content) > MAX_DOCUMENT_BYTES:
        raise UserError(
            f"{path}: is over 1 MB, too large for a configuration file. Check that it is the intended file."
        )
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}: line {line_number}: is not UTF-8 text. Save the file as UTF-8.") from None


def parse_document(text: str, path: Path | str) -> object:
    """Parse JSON or YAML.

    Args:
        text: The document.
        path: Its source, for error messages. The suffix .json selects JSON, and any other YAML.

    Returns:
        Nested dicts, lists and scalars. None for an empty YAML document.

    Raises:
        UserError: The document is malformed, has a duplicate key, or is too large once its aliases are expanded.
    """
    parse = _parse_json if Path(path).suffix.lower() == ".json" else _parse_yaml
    try:
        return parse(text, path)
    except RecursionError:
        raise UserError(f"{path}: is nested too deeply. Check that it is the intended file.") from None


def _parse_json(text: str, path: Path | str) -> object:
    def build_unique_mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping = {}
        for key, value in pairs:
            if key in mapping:
                raise UserError(f'{path}: found duplicate key "{key}". Keep one of them.')
            mapping[key] = value
        return mapping

    _check_json_depth(text)
    try:
        return json.loads(text, object_pairs_hook=build_unique_mapping)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}: line {error.lineno}: {error.msg}. Correct the JSON there.") from None
    except ValueError:  # Python limits the length of an integer.
        raise UserError(f"{path}: has an integer of thousands of digits. Correct the file.") from None


def _check_json_depth(text: str) -> None:
    """Raise RecursionError beyond `MAX_JSON_DEPTH`. The C parser accepts depths that Python code cannot traverse."""
    depth = 0
    for token in re.findall(r'"(?:[^"\\]|\\.)*+"?|[][{}]', text):  # Brackets inside a string belong to its token.
        if token in ("[", "{"):
            depth += 1
        elif token in ("]", "}"):
            depth -= 1
        if depth > MAX_JSON_DEPTH:
            raise RecursionError


class _SizeLimitedComposer(Composer):
    """Limits a document's size with its aliases expanded, since a few lines of aliases can expand to gigabytes."""

    def __init__(self, loader: Any = None) -> None:
        super().__init__(loader)
        self._expanded_size = 0
        self._node_sizes: dict[Node, int] = {}

    def compose_node(self, parent: Node | None, index: object) -> Node:
        initial_size = self._expanded_size
        start_mark = self.parser.peek_event().start_mark
        node: Node = super().compose_node(parent, index)
        if node.end_mark is None:
            raise ComposerError(problem="this alias is recursive", problem_mark=start_mark)
        scalar_length = len(node.value) if isinstance(node, ScalarNode) else 0
        self._expanded_size += self._node_sizes.get(node, 1 + scalar_length)
        self._node_sizes.setdefault(node, self._expanded_size - initial_size)
        if self._expanded_size > MAX_DOCUMENT_BYTES:
            raise ComposerError(problem="with its aliases expanded, the file is over 1 MB", problem_mark=start_mark)
        return node


class ZeroPaddedInt(int):
    """A YAML integer with leading zeros, which matter if it is an identifier such as a serial number.

    Attributes:
        text: The digits as they were typed.
    """

    text: str


class _ZeroPreservingConstructor(SafeConstructor):
    def construct_yaml_int(self, node: ScalarNode) -> int:
        value = super().construct_yaml_int(node)
        if re.fullmatch(r"0\d+", node.value):
            value = ZeroPaddedInt(value)
            value.text = node.value
        return value


_ZeroPreservingConstructor.add_constructor("tag:yaml.org,2002:int", _ZeroPreservingConstructor.construct_yaml_int)


def _parse_yaml(text: str, path: Path | str) -> object:
    yaml = YAML(typ="safe", pure=True)
    yaml.Composer = _SizeLimitedComposer
    yaml.Constructor = _ZeroPreservingConstructor
    try:
        with warnings.catch_warnings(action="ignore", category=YAMLWarning):
            return yaml.load(text)
    except DuplicateKeyError as error:
        problem = str(error.problem).partition(" with value")[0]
        raise UserError(f"{path}: line {error.problem_mark.line + 1}: {problem}. Keep one of them.") from None
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        context = ""
        # The parser detects an unclosed bracket or quote only on a later line.
        if error.context_mark and error.context_mark.line != mark.line:
            context = f" ({error.context} from line {error.context_mark.line + 1})"
        hint = _select_yaml_hint(text, str(error.problem))
        raise UserError(f"{path}: line {mark.line + 1}: {error.problem}{context}. {hint}") from None
    except (YAMLError, ValueError, TypeError) as error:  # Control characters, invalid dates, or mappings as keys.
        raise UserError(f"{path}: is not valid YAML: {str(error).splitlines()[0]}. Correct the file.") from None


def _select_yaml_hint(text: str, problem: str) -> str:
    """Suggest the remedy for the most likely cause of the syntax error `problem`."""
    if title := re.match(r"(?:\s*#.*\n)*\s*([^\W\d][^:\r\n]*)\r?\n", text):
        hint = f'If "{title[1][:40]}" is a title, put # before it. A field needs a colon.'
    elif "escape" in problem:
        hint = "Write a path with / or without double quotes."
    elif "'\\t'" in problem:
        hint = "Use spaces, not tabs."
    else:
        hint = "Correct the YAML there."
    if _NO_BREAK_SPACE in text:  # Invisible, and common in text that was copied from a web page.
        line_number = text.count("\n", 0, text.index(_NO_BREAK_SPACE)) + 1
        hint += f" Line {line_number} has a no-break space: type an ordinary one."
    return hint
