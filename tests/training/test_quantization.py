"""INT8 quantization of a graph, on a small convolutional network."""

import logging

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from activepose.training.quantization import compute_relative_error, quantize_graph

SHAPE = (4, 8, 12, 12)


@pytest.fixture(scope="module")
def graph():
    rng = np.random.default_rng(0)
    weights = [
        numpy_helper.from_array(rng.normal(0, 0.1, (8, 8, size, size)).astype(np.float32), name)
        for name, size in (("hidden_weight", 3), ("output_weight", 1))
    ]
    nodes = [
        helper.make_node("Conv", ["input", "hidden_weight"], ["hidden"], name="hidden"),
        helper.make_node("Relu", ["hidden"], ["activation"], name="activation"),
        helper.make_node("Conv", ["activation", "output_weight"], ["output"], name="output"),
    ]
    inputs, outputs = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in ("input", "output"))
    model = helper.make_model(
        helper.make_graph(nodes, "test", inputs, outputs, weights),
        opset_imports=[helper.make_opsetid("", 18)],
        ir_version=10,
    )
    return model.SerializeToString()


def sample_inputs(seed, scale=1.0):
    return {"input": np.random.default_rng(seed).uniform(0, scale, SHAPE).astype(np.float32)}


def test_hidden_weights_have_seven_bits_and_the_output_layer_stays_in_float32(graph):
    quantized_model = onnx.load_from_string(quantize_graph(graph, [sample_inputs(0)]))
    kernels = [numpy_helper.to_array(tensor) for tensor in quantized_model.graph.initializer if len(tensor.dims) == 4]
    kernels_by_size = {kernel.shape[-1]: kernel for kernel in kernels}
    assert (kernels_by_size[3].dtype, kernels_by_size[1].dtype) == (np.int8, np.float32)
    assert 2 * 255 * np.abs(kernels_by_size[3].astype(int)).max() < 2**15  # AVX2 adds two products in an int16.


def test_quantizer_installs_no_root_log_handler(graph, monkeypatch, caplog):
    model = onnx.load_from_string(graph)
    model.graph.initializer.append(numpy_helper.from_array(np.full(8, 1e6, np.float32), "bias"))
    model.graph.node[0].input.append("bias")
    with caplog.at_level(logging.INFO):
        quantize_graph(model.SerializeToString(), [sample_inputs(0)])
    assert any(record.name == "root" for record in caplog.records)  # The bias overflows int32, which is logged.
    with monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", [])
        quantize_graph(model.SerializeToString(), [sample_inputs(0)])
        assert logging.root.handlers == []


def test_relative_error_reveals_inputs_outside_the_calibrated_range(graph):
    quantized_graph = quantize_graph(graph, [sample_inputs(0)])
    assert 0 < compute_relative_error(graph, quantized_graph, sample_inputs(1)) < 0.05
    assert compute_relative_error(graph, quantized_graph, sample_inputs(1, scale=3.0)) > 0.5
