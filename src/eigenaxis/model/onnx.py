"""A model's transform as an ONNX graph."""

import json
from typing import Any

import numpy as np

from eigenaxis import __version__
from eigenaxis._typing import FilePath
from eigenaxis.errors import TooLargeError, format_byte_size, import_extra
from eigenaxis.io.filesystem import replace_atomically
from eigenaxis.model.state import ModelState

# Every maintained runtime supports these. The onnx package defaults to its newest versions.
_OPSET, _IR_VERSION = 13, 7

# A protocol buffer is limited to 2 GiB, including the names.
_MAX_GRAPH_BYTES = 2_000_000_000


def write_onnx(model: ModelState, path: FilePath) -> None:
    """Write the result of `build_graph` to ``path``, in the model's precision."""
    helper = import_extra("onnx", "onnx").helper
    exported = helper.make_model(
        build_graph(model, model.directions.dtype),
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", _OPSET)],
        producer_name="eigenaxis",
        producer_version=__version__,
    )
    if model.input_features:
        names = json.dumps(list(map(str, model.input_features)))
        helper.set_model_props(exported, {"features": names})
    with replace_atomically(path) as temporary:
        temporary.write_bytes(exported.SerializeToString())


def build_graph(model: ModelState, precision: np.dtype[Any]) -> Any:
    """Return the graph from ``X`` to ``scores``, both in ``precision``, for any number of rows.

    It computes in float64 and centres before the product, so that neither a large offset nor the
    whitening of a small variance loses accuracy.
    """
    onnx, projection = import_extra("onnx", "onnx"), model._projection
    matrix_count = 2 if projection.whiten == "zca" else 1
    byte_count = 8 * model.n_features * (matrix_count * model.n_components + 1)
    if byte_count > _MAX_GRAPH_BYTES:
        raise TooLargeError(
            f"The graph needs {format_byte_size(byte_count)}, and an ONNX file is limited to "
            f"{format_byte_size(_MAX_GRAPH_BYTES)}. Fit fewer components."
        )
    helper, graph = onnx.helper, GraphBuilder(onnx)
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(precision))
    rows = graph("Cast", "X", to=onnx.TensorProto.DOUBLE)
    if model.preprocessor:
        rows = model.preprocessor.add_to_graph(graph, rows)
    projected = graph("MatMul", graph("Sub", rows, model.centre.high), projection.forward_matrix)
    scores = graph("Sub", projected, model.centre.low @ projection.forward_matrix)
    if projection.whiten == "zca":
        scores = graph("MatMul", scores, projection.basis.T)
    return helper.make_graph(
        [*graph.nodes, helper.make_node("Cast", [scores], ["scores"], to=element_type)],
        "pca",
        [helper.make_tensor_value_info("X", element_type, ["n_rows", model.n_inputs])],
        [helper.make_tensor_value_info("scores", element_type, ["n_rows", len(model.score_names)])],
        graph.constants,
    )


class GraphBuilder:
    """The nodes and constants of a graph that is being built."""

    def __init__(self, onnx: Any) -> None:
        self._onnx = onnx
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node and return its output's name. An input is such a name, or a constant."""
        names = [
            operand if isinstance(operand, str) else self._add_constant(operand)
            for operand in inputs
        ]
        output = f"{operator.lower()}_{len(self.nodes)}"
        self.nodes.append(self._onnx.helper.make_node(operator, names, [output], **attributes))
        return output

    def _add_constant(self, value: Any) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(self._onnx.numpy_helper.from_array(np.asarray(value), name))
        return name
