"""GGUF files of random blocks, in the architectures of the samples that llama.cpp's converter wrote."""

import gguf
import numpy as np

from tests.graph_tools.checkpoint.gguf_samples.make import HERE

# Where a type's float scales lie in a block, if not at its start, and how many there are.
_FLOAT_SCALES = {"Q2_K": (80, 2), "Q3_K": (108, 1), "Q6_K": (208, 1), "TQ1_0": (52, 1), "TQ2_0": (64, 1)}
_FLOAT_SCALES |= dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2))


def random_blocks(name, shape, seed=0):
    """The bytes of a tensor of this type. Its scales are set so that its weights are about 0.05 in size."""
    kind, random = gguf.GGMLQuantizationType[name], np.random.default_rng(seed)
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (np.prod(shape) // size, block_bytes), np.uint8)
    if name == "MXFP4":
        blocks[:, 0] = random.integers(119, 122, len(blocks))
    elif name == "NVFP4":
        blocks[:, :4] = random.choice([*range(20), 0x7F], (len(blocks), 4))
    elif name == "IQ1_M":  # the top nibbles of its last two words hold its scale's exponent
        blocks[:, 55], blocks[:, 53] = blocks[:, 55] & 15 | 0x10, blocks[:, 53] & 15 | 0xE0
    else:
        at, count = _FLOAT_SCALES.get(name, (0, 1))
        scales = blocks[:, at : at + 2 * count].view("<f2")
        scales[:] = 1
        scales[:] = random.uniform(0.03, 0.07, scales.shape) / gguf.dequantize(blocks, kind).std()
    return blocks.reshape(*shape[:-1], -1), kind


def write_gguf(target, values, tensors):
    """`tensors` has each one's data and type."""
    writer = gguf.GGUFWriter(target, values["general.architecture"])
    for name, value in values.items():
        if value is not None and name != "general.architecture":
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return target


def read_gguf(source):
    """What `write_gguf` takes."""
    reader = gguf.GGUFReader(source)
    values = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    return values, {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}


def as_floats(tensors):
    """By the gguf package, with each matrix times the scale that may lie beside it."""
    floats = {name: gguf.dequantize(data, kind) if kind else data for name, (data, kind) in tensors.items()}
    for name in [name for name in floats if name.endswith(".scale")]:
        matrix = floats[name.replace(".scale", ".weight")]
        floats[name.replace(".scale", ".weight")] = matrix * floats.pop(name).reshape(-1, *[1] * (matrix.ndim - 1))
    return {name: (values, None) for name, values in floats.items()}


def with_types(sample, kind_of):
    """A sample whose matrices are random, each of the type that `kind_of` gives for its name."""
    values, tensors = read_gguf(HERE / f"{sample}.gguf")
    for seed, (name, stored) in enumerate(tensors.items()):
        if stored[1].name not in ("F32", "F16") and (kind := kind_of(name)):
            tensors[name] = random_blocks(kind, gguf.dequantize(*stored).shape, seed)
    return values, tensors
