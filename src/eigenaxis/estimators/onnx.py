"""The shape calculator and converters that the estimators provide to skl2onnx."""

from collections import defaultdict
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from skl2onnx.common.data_types import DoubleTensorType, FloatTensorType

from eigenaxis.backends import is_sparse
from eigenaxis.backends.block import Array
from eigenaxis.errors import OptionError
from eigenaxis.methods.embedding import Embedding, LinearKernel
from eigenaxis.model.onnx import GraphBuilder, build_graph
from eigenaxis.solvers.kernel_functions import GaussianKernel, InnerProductKernel


def set_output_type(operator: Any) -> None:
    """Give the output the input's row count, and float64 if the input has it, else float32."""
    input_variable = operator.inputs[0]
    tensor_type = (
        DoubleTensorType if isinstance(input_variable.type, DoubleTensorType) else FloatTensorType
    )
    component_count = len(operator.raw_operator.get_feature_names_out())
    operator.outputs[0].type = tensor_type([input_variable.get_first_dimension(), component_count])


def add_linear_transform(scope: Any, operator: Any, container: Any) -> None:
    """Add the graph of the estimator's model."""
    graph = build_graph(operator.raw_operator.model_, _get_output_dtype(operator))
    io_names = graph.input[0].name, graph.output[0].name
    _copy_graph(graph.node, graph.initializer, io_names, scope, operator, container)


def add_kernel_transform(
    kernel: Any, embedding: Embedding, scope: Any, operator: Any, container: Any
) -> None:
    """Add the graph of a kernel PCA. Like a model's, it computes in float64."""
    graph = GraphBuilder(onnx)
    rows = graph("Cast", "X", to=TensorProto.DOUBLE)
    if isinstance(kernel, LinearKernel):
        scores = _add_linear_scores(graph, rows, kernel, len(embedding.eigenvalues))
    else:
        centred = graph("Sub", _add_kernel_matrix(graph, rows, kernel), embedding.column_means)
        scores = graph("MatMul", centred, embedding.projection_matrix)
    output = graph("Cast", scores, to=helper.np_dtype_to_tensor_dtype(_get_output_dtype(operator)))
    _copy_graph(graph.nodes, graph.constants, ("X", output), scope, operator, container)


def _add_linear_scores(
    graph: GraphBuilder, rows: str, kernel: LinearKernel, component_count: int
) -> str:
    if kernel.model is None:
        raise OptionError("The fitted rows were all the same, so there is nothing to export.")
    if kernel.cosine:
        norms = graph("Sqrt", _add_squared_norms(graph, rows, kernel.model.n_features))
        rows = graph("Div", rows, graph("Add", norms, np.finfo(float).tiny))
    basis = kernel.model._projection.basis
    padded = np.pad(basis, [(0, 0), (0, len(kernel.signs) - basis.shape[1])]) * kernel.signs
    return graph(
        "MatMul", graph("Sub", rows, kernel.model.centre.high), padded[:, :component_count]
    )


def _add_kernel_matrix(graph: GraphBuilder, rows: str, kernel: Any) -> str:
    if isinstance(kernel, InnerProductKernel):
        products = graph("MatMul", rows, kernel.gamma * _to_dense(kernel.training_rows).T)
        entries = graph("Add", products, float(kernel.offset))
        if kernel.degree is None:
            return graph("Tanh", entries)
        return graph("Pow", entries, float(kernel.degree))
    if not isinstance(kernel, GaussianKernel):
        raise OptionError("A precomputed or callable kernel has no ONNX graph. Use a built-in one.")
    rows = rows if kernel.origin is None else graph("Sub", rows, kernel.origin)
    products = graph("MatMul", rows, 2 * kernel.gamma * _to_dense(kernel.shifted_rows).T)
    squares = graph(
        "Mul", _add_squared_norms(graph, rows, kernel.shifted_rows.shape[1]), float(kernel.gamma)
    )
    entries = graph("Exp", graph("Sub", graph("Sub", products, squares), kernel.squared_norms))
    return graph("Sub", entries, 1.0) if kernel.function is np.expm1 else entries


def _add_squared_norms(graph: GraphBuilder, rows: str, column_count: int) -> str:
    return graph("MatMul", graph("Mul", rows, rows), np.ones((column_count, 1)))


def _to_dense(rows: Any) -> Array:
    return rows.toarray() if is_sparse(rows) else rows


def _get_output_dtype(operator: Any) -> np.dtype[Any]:
    is_double = isinstance(operator.outputs[0].type, DoubleTensorType)
    return np.dtype(np.float64 if is_double else np.float32)


def _copy_graph(
    nodes: Any, constants: Any, io_names: tuple[str, str], scope: Any, operator: Any, container: Any
) -> None:
    """Copy a graph into ``container`` with unique names. ``io_names`` are its input and output."""
    names: dict[str, str] = defaultdict(lambda: scope.get_unique_variable_name("eigenaxis"))
    names[io_names[0]] = operator.inputs[0].full_name
    names[io_names[1]] = operator.outputs[0].full_name
    for tensor in constants:
        content = numpy_helper.to_array(tensor).ravel()
        container.add_initializer(names[tensor.name], tensor.data_type, list(tensor.dims), content)
    for node in nodes:
        container.add_node(
            node.op_type,
            [names[name] for name in node.input],
            [names[name] for name in node.output],
            name=scope.get_unique_operator_name(node.op_type),
            **{item.name: helper.get_attribute_value(item) for item in node.attribute},
        )
