"""Post-training quantization of the dense graphs to INT8, which halves their time on a CPU."""

import logging
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static
from onnxruntime.quantization.quant_utils import add_pre_process_metadata

from activepose.estimation.metadata import DETECTOR_FILENAME, NETWORK_FILENAME, QUANTIZED_FILENAMES
from activepose.geometry.poses import Array
from activepose.training.datasets.dense import DenseDataset

type GraphInputs = dict[str, Array]

_RECORDS_PER_BATCH = 8
_MAX_BATCH_COUNT = 6  # The last one validates the result, and the others calibrate the ranges of the activations.
_MAX_RELATIVE_ERROR = 0.1  # Of each output: the root-mean-square change, relative to its standard deviation.
_QUANTIZED_OPERATORS = ("Conv", "Add", "Relu", "MaxPool")

_logger = logging.getLogger(__name__)


class _CalibrationReader(CalibrationDataReader):
    def __init__(self, batches: Sequence[GraphInputs]) -> None:
        self._batches = iter(batches)

    def get_next(self) -> GraphInputs:
        return next(self._batches, {})


def quantize_dense_graphs(graphs: Mapping[str, bytes], dataset: DenseDataset) -> dict[str, bytes]:
    """Quantize the detector and the correspondence network.

    Args:
        graphs: The float32 graphs, by file name.
        dataset: The training examples. Their augmentation widens the calibrated ranges to those of real images.

    Returns:
        The INT8 graphs by file name, without any whose outputs changed too much. There are none for a backbone
        with grouped convolutions, which quantization is not known to speed up.
    """
    if len(dataset) < 2 or _has_grouped_convolution(onnx.load_from_string(graphs[DETECTOR_FILENAME]).graph):
        return {}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        record_count = min(len(dataset), _RECORDS_PER_BATCH * _MAX_BATCH_COUNT)
        record_indices = np.linspace(0, len(dataset) - 1, record_count).astype(int)
        batches = [
            dataset.collate_records([dataset[index] for index in indices.tolist()])
            for indices in np.array_split(record_indices, max(2, record_count // _RECORDS_PER_BATCH))
        ]
    inputs_by_filename = {
        DETECTOR_FILENAME: [{"picture": batch["image"].numpy()} for batch in batches],
        NETWORK_FILENAME: [
            {"picture": batch["crop_image"].flatten(0, 1).numpy(), "body": batch["crop_object_index"].flatten().numpy()}
            for batch in batches
        ],
    }
    quantized_graphs = {}
    for filename, (*calibration_batches, validation_batch) in inputs_by_filename.items():
        quantized_graph = quantize_graph(graphs[filename], calibration_batches)
        error = compute_relative_error(graphs[filename], quantized_graph, validation_batch)
        if error <= _MAX_RELATIVE_ERROR:
            quantized_graphs[QUANTIZED_FILENAMES[filename]] = quantized_graph
        else:
            _logger.info("%s stays in float32, since INT8 changes its outputs by %.0f%%.", filename, 100 * error)
    return quantized_graphs


def quantize_graph(graph: bytes, calibration_batches: Sequence[GraphInputs]) -> bytes:
    """Quantize a graph's hidden convolutions. Its output layers stay in float32.

    Args:
        graph: A serialized float32 graph.
        calibration_batches: Typical inputs.

    Returns:
        The serialized graph, with the same inputs and outputs.
    """
    model = onnx.load_from_string(graph)
    add_pre_process_metadata(model)  # The exporter has folded the batch norms, so the quantizer need not warn.
    with tempfile.TemporaryDirectory() as directory, _prevent_root_logger_setup():
        path = Path(directory, "graph.onnx")
        quantize_static(
            model,
            path,
            _CalibrationReader(calibration_batches),
            op_types_to_quantize=list(_QUANTIZED_OPERATORS),
            nodes_to_quantize=_find_hidden_nodes(model.graph),
            activation_type=QuantType.QUInt8,
            weight_type=QuantType.QInt8,
            per_channel=True,
            reduce_range=True,  # With 8-bit weights, AVX2's sums of two products would saturate.
        )
        return path.read_bytes()


def compute_relative_error(graph: bytes, quantized_graph: bytes, inputs: GraphInputs) -> float:
    """Return the largest root-mean-square difference of any output, relative to its standard deviation in `graph`."""
    expected_outputs, outputs = (
        onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"]).run(None, inputs)
        for content in (graph, quantized_graph)
    )
    errors = [
        np.sqrt(np.square(output - expected).mean()) / (expected.std() + 1e-9)
        for output, expected in zip(map(np.asarray, outputs), map(np.asarray, expected_outputs), strict=True)
    ]
    return float(np.max(errors))


@contextmanager
def _prevent_root_logger_setup() -> Iterator[None]:
    """The quantizer calls `logging.info`, which installs a permanent root handler if the root logger has none."""
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)


def _has_grouped_convolution(graph: onnx.GraphProto) -> bool:
    return any(attribute.name == "group" and attribute.i > 1 for node in graph.node for attribute in node.attribute)


def _find_hidden_nodes(graph: onnx.GraphProto) -> list[str]:
    """Return the names of the quantizable nodes from which a later convolution with a spatial kernel is computed."""
    kernel_sizes = {tensor.name: tensor.dims[-1] for tensor in graph.initializer if len(tensor.dims) == 4}
    hidden_tensors: set[str] = set()
    names = []
    for node in reversed(graph.node):  # ONNX sorts the nodes topologically.
        is_spatial_convolution = node.op_type == "Conv" and kernel_sizes.get(node.input[1], 1) > 1
        if is_spatial_convolution or not hidden_tensors.isdisjoint(node.output):
            hidden_tensors.update(node.input)
            if node.op_type in _QUANTIZED_OPERATORS:
                names.append(node.name)
    return names
