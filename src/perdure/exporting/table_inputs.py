"""A table's columns as the inputs of an ONNX graph, which looks up the categories itself."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from perdure.data.table_encoding import Column, TableEncoding
from perdure.exporting.input_formats import MADE_UP_ROWS, Arrays, InputFormat
from perdure.exporting.source import ExportSource
from perdure.storage.files import to_json

COLUMNS_FILE = "columns.json"
_ENCODED = "/columns/encoded"  # a name that no column has


class TableColumns(InputFormat):
    """A table of numbers is one matrix, `x`. One with categories has an input for each column, by its name."""

    def __init__(self, source: ExportSource) -> None:
        super().__init__(source)
        assert source.saved.shape.table is not None
        self._columns = TableEncoding.of(source.saved.shape.table).columns
        self._is_matrix = all(column.is_number for column in self._columns)

    def made_up_rows(self) -> list[Any]:
        return [{column.name: self._cell(column) for column in self._columns} for _ in range(4 * MADE_UP_ROWS)]

    def _cell(self, column: Column) -> str | float | None:
        if column.gaps and self.random.random() < 0.25:
            return None
        if column.values or not column.is_number:
            value = str(self.random.choice(column.values or [""]))
            return float(value) if column.is_number else value
        return column.mean + self.random.normal() / (column.factor or 1)

    def write(self, place: Path) -> None:
        described = [
            {"name": column.name} | ({} if column.is_number else {"categories": column.values})
            for column in self._columns
        ]
        (place / COLUMNS_FILE).write_text(to_json(described))

    def arrays(self, place: Path, rows: Sequence[Any]) -> Arrays:
        arrays = {
            column.name: np.array([row[column.name] for row in rows], np.float32 if column.is_number else object)
            for column in self._columns
        }
        return {"x": np.stack(list(arrays.values()), axis=1)} if self._is_matrix else arrays

    def arrays_to_trace(self, arrays: Arrays) -> Arrays:
        return arrays if self._is_matrix else {_ENCODED: np.zeros((2, len(self._columns)), np.float32)}

    def network_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return inputs if self._is_matrix else {"x": inputs[_ENCODED]}

    def leading_nodes(self) -> list[Any]:
        from onnx.helper import make_node

        if self._is_matrix:
            return []
        nodes = [make_node("Constant", [], ["/columns/axis"], value_ints=[1])]
        for number, column in enumerate(self._columns):
            name = column.name
            if not column.is_number:
                codes, name = {"": -1} | column.spellings(), f"/columns/{number}/code"
                lookup = {"keys_strings": list(codes), "values_floats": list(map(float, codes.values()))}
                nodes.append(
                    make_node("LabelEncoder", [column.name], [name], domain="ai.onnx.ml", default_float=-1.0, **lookup)
                )
            nodes.append(make_node("Unsqueeze", [name, "/columns/axis"], [f"/columns/{number}"]))
        parts = [f"/columns/{number}" for number in range(len(self._columns))]
        return [*nodes, make_node("Concat", parts, [_ENCODED], axis=1)]
