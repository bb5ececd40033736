"""A builder that records an ONNX graph as plain data, so that it needs no `onnx` package."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

INT64, STRING, DOUBLE = 7, 8, 11  # TensorProto.DataType, fixed by the ONNX specification


@dataclass(repr=False)
class OnnxGraph:
    """The inputs, constants and nodes of a graph. A value is identified by its name."""

    reserved_names: set[str]  # the inputs have the columns' names, so no other value may
    inputs: dict[str, tuple[int, int]] = field(default_factory=dict)  # element type, column count
    constants: dict[str, np.ndarray] = field(default_factory=dict)
    # The operator, input names, output names and attributes of each node.
    nodes: list[tuple[str, list[str], list[str], dict[str, Any]]] = field(default_factory=list)

    def add_input(self, name: str, element_type: int, column_count: int = 1) -> str:
        """Declare an input of shape (rows, column_count). Several features can declare the same."""
        self.inputs[name] = element_type, column_count
        return name

    def add_node(
        self,
        operator: str,
        *inputs: Any,
        output_name: str = "",
        unused_output_count: int = 0,
        **attributes: Any,
    ) -> str:
        """Return the name of the first output. Each input is a value's name, or a constant."""
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        output = self._escape_name(output_name or f"value_{len(self.nodes)}")
        unused = [self._escape_name(f"{output}_{index}") for index in range(unused_output_count)]
        self.nodes.append((operator, names, [output, *unused], attributes))
        return output

    def strip_spaces(self, column: str) -> str:
        """Return a string column of shape (rows, 1) as (rows,), with no surrounding spaces."""
        # With only blanks, StringSplit's last axis would be empty. A temporary row prevents that.
        padded = self.add_node("Concat", np.array([["x"]], object), column, axis=0)
        stripped = self.add_node("StringSplit", padded, unused_output_count=1, maxsplit=0)
        return self.add_node(
            "Slice", self.add_node("Reshape", stripped, [-1]), [1], [np.iinfo(np.int64).max]
        )

    def _add_constant(self, value: Any) -> str:
        name = self._escape_name(f"constant_{len(self.constants)}")
        self.constants[name] = np.asarray(value)
        return name

    def _escape_name(self, name: str) -> str:
        while name in self.reserved_names:
            name += "_"
        return name
