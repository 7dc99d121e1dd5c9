"""Moving weight matrices onto Stillshape's Linear operator, which only our ONNX Runtime engine has."""

import onnx
import onnx_graphsurgeon as gs

from stillshape.arrays import Floats
from stillshape.graph_tools.compression.columns import Columns, common_row, row_sums, scale_for_gains
from stillshape.graph_tools.fused.layout import OPERATOR_DOMAIN
from stillshape.graph_tools.onnx_files.reading import map_values
from stillshape.graph_tools.onnx_files.saving import ExternalDataFile
from stillshape.graph_tools.passes.editing import Builder, Change, as_constant, producer
from stillshape.graph_tools.passes.flow import Flow
from stillshape.graph_tools.passes.interface import read_interface
from stillshape.graph_tools.passes.matrices import Product, describe_moves, find_products
from stillshape.graph_tools.weights.encodings import ENCODINGS
from stillshape.graph_tools.weights.pack import pack

_RESHAPES = ("Cast", "Identity", "Reshape", "Slice")


def move_weights_to_kernels(graph: gs.Graph, weights: ExternalDataFile, precision: str) -> Change:
    products, skipped = find_products(graph)
    last = Flow(graph).before([read_interface(graph).logits], ["MatMul", "Gemm"])
    build = Builder(graph, "kernels")
    for product in products:
        outputs, inputs = product.shape
        result = product.node.outputs[0]
        # The head is treated as in a fused model: 8 bits, with its columns evened out.
        is_head = result.name in last and outputs == read_interface(graph).logits.shape[-1]
        encoding = "int8" if is_head else precision
        columns = _head_columns(product) if is_head else Columns()
        offset, length = weights.append(
            pack(columns.to_stored(band), ENCODINGS[encoding]).tobytes() for band in product.bands()
        )
        packed = weights.refer(build.name("weights"), "uint8", [length], offset, length)

        given = {7: columns.scale, 8: columns.offset}
        optional = [gs.Variable.empty() if given.get(port) is None else given[port] for port in range(2, 9)]
        y = build(
            "Linear",
            product.x,
            packed,
            *(optional if is_head else []),
            domain=OPERATOR_DOMAIN,
            inputs=inputs,
            outputs=outputs,
            encoding=encoding,
        )
        # The operator declares no output shape. Stating it lets ONNX Runtime fold the shape arithmetic that follows.
        leading = build("Slice", build("Shape", product.x), [0], [-1])
        y = build("Reshape", y, build("Concat", leading, [outputs], axis=0))
        bias = product.bias
        product.node.op, product.node.inputs = "Add" if bias else "Identity", [y, *bias]
        product.node.attrs.clear()
    graph.import_domains = [*graph.import_domains, onnx.helper.make_opsetid(OPERATOR_DOMAIN, 1)]
    return describe_moves(len(products), f"{precision} kernels", skipped)


def _head_columns(product: Product) -> Columns:
    gains = _norm_gains(product.x, product.shape[1])
    return Columns(None if gains is None else scale_for_gains(gains), common_row(map(row_sums, product.bands())))


def _norm_gains(tensor: gs.Tensor, width: int) -> Floats | None:
    """The gains of the norm that computes a tensor, whether it is one operator or spelled out."""
    node = producer(tensor, through=_RESHAPES)
    if node is None or node.op not in ("LayerNormalization", "Mul", "Add"):
        return None
    vectors = [constant for constant in map(as_constant, node.inputs) if constant and list(constant.shape) == [width]]
    if vectors and node.op == "Add":  # the norm's bias
        return _norm_gains(node.inputs[1 if as_constant(node.inputs[0]) else 0], width)
    return map_values(vectors[0]) if vectors else None
