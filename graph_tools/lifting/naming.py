"""Giving a graph's weights the names and shapes that they had in transformers, as the architecture's patch has them."""

from collections.abc import Sequence

import numpy as np

from stillshape.errors import StillshapeError
from stillshape.graph_tools.lifting.matrices import Matrix, flipped, in_memory, stacked
from stillshape.graph_tools.lifting.operations import Norm, Operations, Product, Table
from stillshape.graph_tools.lifting.skeleton import Skeleton, exactly_one
from stillshape.patches import steps, wiring
from stillshape.patches.architecture import Architecture
from stillshape.patches.description import Description, Part


def name_tensors(operations: Operations, skeleton: Skeleton, description: Description) -> dict[str, Matrix]:
    model, wanted, path = description.architecture, description.tensors, operations.path
    products = _name_products(skeleton, model)
    tensors = {wanted["embedding.weight"][0].name: skeleton.embedding.matrix}
    if model.learned_positions:
        (part,) = wanted["positions.weight"]
        tables = [table for table in operations.of_kind(Table) if not table.by_token]
        fitting = [table for table in tables if table.matrix.shape == part.shape]
        tensors[part.name] = exactly_one(fitting, f"tables of positions of shape {list(part.shape)}").matrix

    for modules, found in products.items():
        weights = [part for module in modules for part in wanted[f"{module}.weight"]]
        tensors |= _split_rows([product.matrix for product in found], weights)
        biases = [np.zeros(each.matrix.shape[0], np.float32) if each.bias is None else each.bias for each in found]
        if parts := [part for module in modules for part in wanted.get(f"{module}.bias", [])]:
            tensors |= _split_rows([in_memory(path, bias) for bias in biases], parts)
        elif any(bias.any() for bias in biases):
            raise StillshapeError(f"It adds a bias in {modules[0]}, and its architecture has none there.")

    for module, norm in _name_norms(operations, skeleton, description, products).items():
        (weight,) = wanted[f"{module}.weight"]
        tensors[weight.name] = in_memory(path, norm.weight - np.float32(weight.added))  # a graph has it added already
        for bias in wanted.get(f"{module}.bias", []):
            tensors[bias.name] = in_memory(path, np.zeros_like(norm.weight) if norm.bias is None else norm.bias)
    return tensors


def _name_products(skeleton: Skeleton, model: Architecture) -> dict[tuple[str, ...], list[Product]]:
    """Modules that read one input go together, since a graph and a checkpoint may each have them joined or apart."""
    if bool(skeleton.projections) != bool(model.projected_embedding):
        raise StillshapeError("It and its config disagree on whether the embedding is projected.")
    named: dict[tuple[str, ...], list[Product]] = {("head",): [skeleton.head]}
    for module, product in zip(("project_in", "project_out"), skeleton.projections, strict=False):
        named[module,] = [product]
    for index, layer in enumerate(skeleton.layers):
        at = f"layers.{index}"
        widening = (f"{at}.gate", f"{at}.up") if model.gated else (f"{at}.up",)
        named |= {(f"{at}.qkv",): layer.qkv, (f"{at}.out",): [layer.out]}
        named |= {widening: layer.widening, (f"{at}.down",): [layer.down]}
    return named


def _name_norms(
    operations: Operations, skeleton: Skeleton, description: Description, products: dict[tuple[str, ...], list[Product]]
) -> dict[str, Norm]:
    """Each is known by its place: just before a product or attention, or the first after a product."""
    by_module = {module: found[0] for modules, found in products.items() for module in modules}
    first_after: dict[Product, Norm] = {}
    for norm in operations.of_kind(Norm):
        for product in operations.sources(norm.node.inputs, Product, Norm):
            first_after.setdefault(product, norm)

    candidates: dict[str | None, list[Norm]] = {}
    for step in (step for stage in wiring.stages(description.architecture) for step in stage):
        match step:
            case steps.Linear():
                candidates[step.norm] = operations.sources(by_module[step.name].node.inputs[:1], Norm, Product)
            case steps.Attend():
                operands = skeleton.layers[step.cache].attention.operands
                for name, tensor in zip((step.q_norm, step.k_norm), operands, strict=False):
                    candidates[name] = operations.sources([tensor], Norm, Product)
            case steps.Norm():
                candidates[step.name] = [first_after[by_module[step.x]]] if by_module[step.x] in first_after else []
    return {
        module: exactly_one(found, f"norms in the place of {module}")
        for module, found in candidates.items()
        if module and description.tensors[f"{module}.weight"][0].fill is None
    }


def _split_rows(found: Sequence[Matrix], parts: Sequence[Part]) -> dict[str, Matrix]:
    """The rows that the graph has, cut into the tensors that a checkpoint would have."""
    tensors = list({part.name: part for part in parts}.values())
    sizes = [part.shape[0] for part in tensors]
    if sum(sizes) != (rows := sum(matrix.shape[0] for matrix in found)):
        names = " and ".join(part.name for part in tensors)
        raise StillshapeError(f"It has {rows} outputs for {names}, and its config implies {sum(sizes)}.")
    if sizes != [matrix.shape[0] for matrix in found]:
        whole, ends = stacked(found), np.cumsum(sizes).tolist()
        cuts = [slice(end - size, end) for size, end in zip(sizes, ends, strict=True)]
        found = [whole.select((cut,)) for cut in cuts] if len(cuts) > 1 else [whole]
    return {part.name: flipped(each) if part.transposed else each for part, each in zip(tensors, found, strict=True)}
