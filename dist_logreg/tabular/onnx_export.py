"""Export of a table model and its encoding as an ONNX graph, which also computes in float64.

The schema adds the nodes that compute the logits; this module adds the probabilities and the
prediction. It is the only module that imports `onnx`, an optional dependency.
"""

import json
import os
from itertools import count

import numpy as np
from scipy.special import logit

from dist_logreg._utils.atomic import open_atomic
from dist_logreg._utils.urls import (
    StorageOptions,
)
from dist_logreg.tabular.encoding.onnx_graph import DOUBLE, INT64, OnnxGraph
from dist_logreg.tabular.predictor import TablePredictor

try:
    from onnx import helper, numpy_helper
except ImportError as error:
    raise ImportError("export needs the onnx package: install dist-logreg[onnx]") from error

_OPSETS, _IR_VERSION = {"": 20, "ai.onnx.ml": 3}, 9
_MAX_PROTOBUF_BYTES = 2_000_000_000


def write_onnx(
    predictor: TablePredictor, path: str | os.PathLike[str], storage_options: StorageOptions
) -> None:
    schema, linear = predictor.schema, predictor.linear
    if schema.na_values:
        raise ValueError(
            "an ONNX graph cannot apply `na_values`; "
            "train on data in which those values are already missing"
        )
    if linear.coef.nbytes + schema.get_term_names().nbytes > _MAX_PROTOBUF_BYTES:
        raise ValueError("the model is larger than 2 GB, the limit of an ONNX file")
    graph = OnnxGraph(set(schema.input_columns))
    logits = graph.add_node("Sum", *schema.export_onnx(graph, linear.coef.T), linear.intercept)
    class_values = _list_class_values(predictor)
    prediction, probabilities = _add_outputs(graph, logits, predictor, class_values)
    graph_proto = helper.make_graph(
        [
            helper.make_node(operator, inputs, outputs, **attributes)
            for operator, inputs, outputs, attributes in graph.nodes
        ],
        "dist-logreg",
        inputs=[
            helper.make_tensor_value_info(name, element_type, ["rows", column_count])
            for name, (element_type, column_count) in graph.inputs.items()
        ],
        outputs=[
            helper.make_tensor_value_info(
                prediction, helper.np_dtype_to_tensor_dtype(class_values.dtype), ["rows"]
            ),
            helper.make_tensor_value_info(probabilities, DOUBLE, ["rows", len(linear.classes)]),
        ],
        initializer=[
            numpy_helper.from_array(value, name) for name, value in graph.constants.items()
        ],
    )
    model = helper.make_model(
        graph_proto,
        opset_imports=[helper.make_opsetid(*opset) for opset in _OPSETS.items()],
        ir_version=_IR_VERSION,
        producer_name="dist-logreg",
    )
    helper.set_model_props(model, {"classes": json.dumps(linear.classes.tolist())})
    with open_atomic(path, storage_options) as file:
        file.write(model.SerializeToString())


def _list_class_values(predictor: TablePredictor) -> np.ndarray:
    """Return the classes, followed by the sentinel that is predicted for an invalid row."""
    classes, schema = predictor.linear.classes, predictor.schema
    if isinstance(classes[0], str):
        return np.append(classes, "")
    if classes.dtype == bool and schema.allows_missing and not schema.offset_columns:
        return np.append(classes, False)
    # A boolean has no third value, so here False and True become 0 and 1.
    values = classes.astype(np.int64) if classes.dtype == bool else classes
    used_values = set(values.tolist())
    candidates = count(0) if values.dtype.kind == "u" else count(-1, -1)
    sentinel = next(value for value in candidates if value not in used_values)
    return np.append(values, np.array(sentinel, values.dtype))


def _add_outputs(
    graph: OnnxGraph, logits: str, predictor: TablePredictor, class_values: np.ndarray
) -> tuple[str, str]:
    """Add the outputs `prediction` and `probabilities`, and return their names."""
    add_node, linear = graph.add_node, predictor.linear
    # z − z is NaN if z is NaN or infinite, and else 0. Adding it makes the whole row NaN.
    zero_or_nan = add_node("ReduceSum", add_node("Sub", logits, logits), [1])
    logits = add_node("Add", logits, zero_or_nan)
    if linear.threshold is not None:
        scores = add_node("Squeeze", logits, [1])
        indices = add_node("Cast", add_node("Greater", scores, logit(linear.threshold)), to=INT64)
        logits = add_node("Mul", logits, [-0.5, 0.5])  # softmax(−z/2, z/2) = (1 − σ(z), σ(z))
    else:
        indices = add_node("ArgMax", logits, axis=1, keepdims=0)
    if linear.threshold is None and linear.one_vs_rest:
        # log σ(z) = min(z, 0) − log(1 + exp(−|z|)), which cannot overflow.
        odds = add_node("Exp", add_node("Neg", add_node("Abs", logits)))
        logits = add_node(
            "Sub", add_node("Min", logits, 0.0), add_node("Log", add_node("Add", odds, 1.0))
        )
    is_invalid = add_node("IsNaN", add_node("Squeeze", zero_or_nan, [1]))
    indices = add_node("Where", is_invalid, len(linear.classes), indices)
    return (
        add_node("Gather", class_values, indices, output_name="prediction"),
        add_node("Softmax", logits, axis=1, output_name="probabilities"),
    )
