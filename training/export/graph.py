"""A trained network as ONNX graphs."""

import io
import math
import warnings

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper

from model_store.bundle.reader import Bundle
from model_store.common.compiled import FloatMatrix
from model_store.features.schema import Schema
from model_store.scoring.runtime import IDS, INPUT, OUTPUT, TABLE, WEIGHTS
from model_store.scoring.scorer import MAX_LOGIT, Calibrations
from training.models.click_model import Network
from training.models.layers.folding import for_inference

_RECORDS = "records"


def export_graph(network: Network, largest_norm: float = math.inf) -> onnx.ModelProto:
    """From embeddings (records, fields, width) to logits, as `Network` gives them."""
    example = torch.zeros(3, network.fields, sum(network.widths))
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        # The tracing exporter, since the torch.export one takes seconds for the same graph.
        torch.onnx.export(
            for_inference(network, largest_norm),
            (example,),
            file,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=18,
            input_names=[INPUT],
            output_names=[OUTPUT],
            dynamic_axes={INPUT: {0: _RECORDS}, OUTPUT: {0: _RECORDS}},
        )
    return onnx.load_from_string(file.getvalue())


def add_constants(model: onnx.ModelProto, **arrays: np.ndarray) -> None:
    model.graph.initializer.extend(
        numpy_helper.from_array(array, name) for name, array in arrays.items()
    )


def with_lookup(
    network: onnx.ModelProto, schema: Schema, table_shape: tuple[int, ...]
) -> onnx.ModelProto:
    """The same graph with the table, ids and weights as its inputs."""
    model = onnx.load_from_string(network.SerializeToString())
    graph = model.graph
    first_slots = schema.first_slots
    pooling = np.repeat(np.eye(len(schema.fields), dtype=np.float32), np.diff(first_slots), axis=1)
    add_constants(model, slot_pooling=pooling, last_axis=np.array([2]))
    nodes = [
        helper.make_node("Gather", [TABLE, IDS], ["slot_rows"]),
        helper.make_node("Unsqueeze", [WEIGHTS, "last_axis"], ["slot_weights"]),
        helper.make_node("Mul", ["slot_rows", "slot_weights"], ["slot_vectors"]),
        helper.make_node("MatMul", ["slot_pooling", "slot_vectors"], [INPUT]),
        *graph.node,
    ]
    inputs = [
        helper.make_tensor_value_info(TABLE, TensorProto.FLOAT, table_shape),
        helper.make_tensor_value_info(IDS, TensorProto.INT32, [_RECORDS, first_slots[-1]]),
        helper.make_tensor_value_info(WEIGHTS, TensorProto.FLOAT, [_RECORDS, first_slots[-1]]),
    ]
    graph.CopyFrom(helper.make_graph(nodes, graph.name, inputs, graph.output, graph.initializer))
    return model


def _probability_nodes(
    model: onnx.ModelProto, logits: str, name: str, scale: float, shift: float
) -> None:
    numbers = {f"{name}.scale": scale, f"{name}.shift": shift}
    add_constants(model, **{key: np.array(n, np.float32) for key, n in numbers.items()})
    model.graph.node.extend(
        [
            helper.make_node("Mul", [logits, f"{name}.scale"], [f"{name}.scaled"]),
            helper.make_node("Add", [f"{name}.scaled", f"{name}.shift"], [f"{name}.calibrated"]),
            helper.make_node(
                "Clip", [f"{name}.calibrated", "lowest", "highest"], [f"{name}.clipped"]
            ),
            helper.make_node("Sigmoid", [f"{name}.clipped"], [name]),
        ]
    )


def self_contained(lookup: onnx.ModelProto, table: FloatMatrix, bundle: Bundle) -> onnx.ModelProto:
    """Make a lookup graph hold its table and return calibrated probabilities, in place."""
    limits = {
        "lowest": np.array(-MAX_LOGIT, np.float32),
        "highest": np.array(MAX_LOGIT, np.float32),
    }
    add_constants(lookup, **{TABLE: table}, **limits)
    graph = lookup.graph
    del graph.input[0], graph.output[0]
    names = ["probability", *(outcome.column for outcome in bundle.schema.outcomes)]
    settings = Calibrations(bundle.manifest, bundle.schema).settings
    for at, (name, (scale, shift, after_click)) in enumerate(zip(names, settings, strict=True)):
        logits = OUTPUT
        if len(names) > 1:
            logits = f"logits.{at}"
            add_constants(lookup, **{f"column.{at}": np.array(at)})
            graph.node.append(
                helper.make_node("Gather", [OUTPUT, f"column.{at}"], [logits], axis=1)
            )
        _probability_nodes(lookup, logits, f"share.{at}" if after_click else name, scale, shift)
        if after_click:
            graph.node.append(helper.make_node("Mul", [f"share.{at}", names[0]], [name]))
        graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [_RECORDS]))
    return lookup
