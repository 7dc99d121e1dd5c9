"""Storing weight matrices as int8, in standard operators."""

import onnx_graphsurgeon as gs

from stillshape.graph_tools.onnx_files.saving import ExternalDataFile
from stillshape.graph_tools.passes.editing import Builder, Change
from stillshape.graph_tools.passes.int8_matrix import store_int8
from stillshape.graph_tools.passes.matrices import describe_moves, find_products


def store_weights_as_int8(graph: gs.Graph, weights: ExternalDataFile) -> Change:
    products, skipped = find_products(graph)
    build = Builder(graph, "int8")
    for product in products:
        product.node.inputs[1] = store_int8(weights, build.name("weights"), product.bands()).whole(build)
        product.node.attrs.pop("transB", None)
    return describe_moves(len(products), "int8", skipped)
