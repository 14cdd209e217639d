"""Fields of `kind: value`: one Arrow type for the whole job, inferred from a sample or given."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raypack.core.chunk import RecordColumn
from raypack.errors import ConfigError, InputError
from raypack.tokenize.fields.findings import Findings, Problems
from raypack.tokenize.fields.text import as_list, excerpt, is_unicode

DTYPES = {
    "bool": pa.bool_(),
    "int32": pa.int32(),
    "int64": pa.int64(),
    "float32": pa.float32(),
    "float64": pa.float64(),
    "string": pa.string(),
}
# Only what a number's own spelling could be: "007", "+49" and "1_000" stay text.
_INTEGER = re.compile(r"0|-?[1-9][0-9]*")
_DECIMAL = re.compile(r"-?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?|-?inf|nan|NaN")
_DECIMAL_COMMA = re.compile(r"-?[0-9]+,[0-9]+")
_GROUPED = re.compile(r"-?[1-9][0-9]{0,2}(\.[0-9]{3})+(,[0-9]+)?")
_WRITTEN_NUMBER = re.compile(r"-?[0-9]+(,[0-9]+|(,[0-9]{3})+(\.[0-9]+)?|(\.[0-9]{3})+,[0-9]+)")
_CODE = re.compile(r"(?=.*[0-9])[\w+#:/-]+|[0-9]+(\.[0-9]+){2,}")
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}
_ARROW_ERRORS = (pa.ArrowException, OverflowError, TypeError, ValueError)


def infer_type(name: str, dtype: str, samples: Sequence[tuple[RecordColumn, bool]]) -> pa.DataType:
    """Each sample is a column, and whether its format writes every value as text, as CSV does."""
    columns = [
        [parse_cell(value) for value in column] if isinstance(column, list) and all_text else column
        for column, all_text in samples
    ]
    element = DTYPES.get(dtype)
    kinds = [kind for column in columns if not pa.types.is_null(kind := _type_of(column))]
    if not kinds:
        if element is None and not samples:
            raise InputError(f"The input gives no rows: no record is left to tell the type of field {name} by.")
        if element is None:
            raise ConfigError(f"fields.{name}.dtype: the first records have no value to tell its type by. Give one.")
        return element
    kind = _widest(kinds)
    if element is None and pa.types.is_string(kind):
        _refuse_stray_text(name, [value for column in columns if isinstance(column, list) for value in column])
    if not is_list(kind):
        return element or kind
    if dtype == "string" and all(all_text for _, all_text in samples):
        return pa.string()
    sizes = {size for column in columns for size in _sizes(column)}
    element = element or (pa.float64() if pa.types.is_null(kind.value_type) else kind.value_type)
    # Lists of strings, such as keywords, are of one length only by chance.
    fixed = len(sizes) == 1 and 0 not in sizes and (_is_number(element) or pa.types.is_boolean(element))
    return pa.list_(element, sizes.pop()) if fixed else pa.list_(element)


def _refuse_stray_text(name: str, values: Sequence[Any]) -> None:
    """One "n/a" among scores would make strings of a whole field. Ids and codes such as "007" need just that."""
    numbers = sum(type(value) in (int, float) for value in values)
    texts = [value for value in values if isinstance(value, str)]
    has_fractions = any(type(value) is float for value in values)
    stray = [text for text in texts if has_fractions or not _CODE.fullmatch(text)]
    if stray and (numbers >= len(texts) or all(map(_WRITTEN_NUMBER.fullmatch, texts))):
        fix = "Set input.decimal_mark to ',' or '.'" if _WRITTEN_NUMBER.fullmatch(stray[0]) else "Mend the input"
        raise InputError(
            f"Field {name} seems to hold numbers, but {excerpt(stray[0])} is not read as one. {fix}. To store the "
            f"field as text, set fields.{name}.dtype: string."
        )


def note_number_formats(column: RecordColumn, name: str, findings: Findings) -> None:
    """Notes the numbers in a file with semicolons whose writer may have meant 1200 by `1.200`, and 3.5 by `3,5`."""
    cells = [cell.strip() if isinstance(cell, str) else "" for cell in as_list(column)]
    has_points = any(_DECIMAL.fullmatch(cell) and "." in cell and not _GROUPED.fullmatch(cell) for cell in cells)
    for index, cell in enumerate(cells):
        if _DECIMAL_COMMA.fullmatch(cell) or (
            _GROUPED.fullmatch(cell) and not (has_points and _DECIMAL.fullmatch(cell))
        ):
            words = (
                f"{cell!r} looks like a number with a decimal comma, or with a point between thousands. If so, set "
                'input.decimal_mark: ",", and otherwise input.decimal_mark: ".".'
            )
            findings.add(name, index, "number_format", words)


def parse_cell(cell: Any) -> Any:
    """What a cell of a CSV file spells. Any other value is left as it is.

    >>> [parse_cell(cell) for cell in ("7", "007", "-1.5", "True", "", "[1, 2]", "[Na+]")]
    [7, '007', -1.5, True, None, [1, 2], '[Na+]']
    """
    if not isinstance(cell, str):
        return cell
    text = cell.strip()
    if _INTEGER.fullmatch(text):
        return int(text) if len(text) < 21 and abs(int(text)) < 2**63 else cell
    if _DECIMAL.fullmatch(text):
        return float(text)
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if text.startswith("["):
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            return cell
    return cell if text else None


def _type_of(column: RecordColumn) -> pa.DataType:
    if not isinstance(column, list):
        kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
        return pa.string() if pa.types.is_string_view(kind) else kind
    values = [value for value in column if value is not None]
    types = set(map(type, values))
    if types == {list}:
        return pa.list_(_type_of([element for value in values for element in value]))
    if types == {int}:
        return pa.int64() if -(2**63) <= min(values) <= max(values) < 2**63 else pa.string()
    if types in ({float}, {int, float}):
        return pa.float64()
    return pa.bool_() if types == {bool} else pa.string() if types else pa.null()


def _widest(kinds: Sequence[pa.DataType]) -> pa.DataType:
    if all(kind == kinds[0] for kind in kinds):
        return kinds[0]
    if all(map(is_list, kinds)):
        return pa.list_(_widest([kind.value_type for kind in kinds]))
    if all(map(_is_number, kinds)):
        return pa.int64() if all(map(pa.types.is_integer, kinds)) else pa.float64()
    return pa.string()


def _sizes(column: RecordColumn) -> set[int]:
    if isinstance(column, list):
        return {len(value) for value in column if isinstance(value, list)}
    return set(column.value_lengths().drop_null().unique().to_pylist()) if is_list(column.type) else set()


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind)


def read_values(column: RecordColumn, name: str, kind: pa.DataType, inferred: bool, problems: Problems) -> pa.Array:
    """The column in the field's type, with null for a bad record."""
    if not isinstance(column, list):
        if column.type == kind:
            return column
        if is_list(column.type) and is_list(kind) and column.type.value_type == kind.value_type:
            try:
                return column.cast(kind)
            except _ARROW_ERRORS:
                pass  # the loop below finds the records at fault
    converted, numeric = [], inferred and _is_number(kind)
    for index, value in enumerate(as_list(column)):
        try:
            # Only a given dtype may turn "007" into 7.
            _checked(value, not (numeric and isinstance(value, str) and isinstance(parse_cell(value), str)))
            converted.append(_convert(value, kind))
        except _ARROW_ERRORS:
            sized = pa.types.is_fixed_size_list(kind)
            wanted = f"a vector of {kind.list_size} {kind.value_type} values" if sized else f"of type {kind}"
            problems.setdefault(
                index, f"field {name} is {wanted}, which {excerpt(value)} is not; fields.{name}.dtype sets the type"
            )
            converted.append(None)
    return pa.array(converted, kind)


def read_vectors(columns: list[RecordColumn], name: str, kind: pa.DataType, problems: Problems) -> pa.Array:
    """A vector of floats for each record, from a column for each of its places. A missing number becomes NaN."""
    numbers = [
        read_values(column, name, kind.value_type, False, problems).to_numpy(zero_copy_only=False) for column in columns
    ]
    return pa.FixedSizeListArray.from_arrays(pa.array(np.stack(numbers, axis=1).ravel(), kind.value_type), len(columns))


def _convert(value: Any, kind: pa.DataType) -> Any:
    """The value as `pa.array` takes it for that type. Raises rather than lose anything but a float's precision."""
    if value is None:
        return None
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        plain = isinstance(value, list | dict | int | float)
        text = json.dumps(value, ensure_ascii=False) if plain else str(value)
        return _checked(text, is_unicode(text))
    if isinstance(value, str) and not value.strip():
        return None
    if is_list(kind):
        if isinstance(value, str):
            value = json.loads(value) if value.lstrip().startswith("[") else value.replace(",", " ").split()
        _checked(value, isinstance(value, list) and len(value) == getattr(kind, "list_size", len(value)))
        element_type = kind.value_type
        if element_type == pa.float64() and set(map(type, value)) <= {float}:
            return value
        return [_convert(element, element_type) for element in value]
    if pa.types.is_boolean(kind):
        return _checked(truth := _BOOLEANS.get(str(value).strip().lower().removesuffix(".0")), truth is not None)
    if pa.types.is_integer(kind):
        number = _number(value)
        low = -(2 ** (kind.bit_width - 1)) if pa.types.is_signed_integer(kind) else 0
        return _checked(int(number), number == int(number) and low <= number < low + 2**kind.bit_width)
    if pa.types.is_floating(kind):
        number = float(_number(value))
        return _checked(number, kind.bit_width == 64 or not math.isfinite(number) or abs(number) < 3.4028235e38)
    return pa.scalar(value, kind).as_py()


def _number(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return int(value)
    except ValueError:
        return float(value)


def _checked(value: Any, fits: bool) -> Any:
    if not fits:
        raise ValueError("the value does not fit")
    return value
