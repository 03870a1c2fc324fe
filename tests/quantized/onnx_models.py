"""Builds small ONNX models from calls, and runs them on ONNX Runtime with its optimiser off."""

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper


class Builder:
    """An operand is a name, an array that becomes a constant, or None."""

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self.feeds, self._nodes, self._constants = {}, [], []

    def input(self, array):
        self.feeds[name := f"x{len(self.feeds)}"] = array
        return name

    def op(self, name, *operands, outputs=1, **attributes):
        domain, _, op_type = name.rpartition(".")
        results = [f"y{len(self._nodes)}_{i}" for i in range(outputs)]
        names = list(map(self._name, operands))
        self._nodes.append(helper.make_node(op_type, names, results, domain=domain, **attributes))
        return results if outputs > 1 else results[0]

    def dequantized(self, codes, scale, zero=None, **attributes):
        return self.op("DequantizeLinear", codes, scale, zero, **attributes)

    def rounded(self, x, scale, zero, **attributes):
        return self.dequantized(
            self.op("QuantizeLinear", x, scale, zero, **attributes), scale, zero, **attributes
        )

    def model(self, *outputs):
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.feeds.items()
        ]
        results = list(map(helper.make_empty_tensor_value_info, outputs))
        graph = helper.make_graph(self._nodes, "quantised", inputs, results, self._constants)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets)

    def on_onnxruntime(self, *outputs):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        options.add_session_config_entry("session.x64quantprecision", "1")
        return onnxruntime.InferenceSession(self.model(*outputs).SerializeToString(), options).run(
            None, self.feeds
        )

    def _name(self, operand):
        if operand is None or isinstance(operand, str):
            return operand or ""
        self._constants.append(numpy_helper.from_array(np.asarray(operand), f"c{len(self._constants)}"))
        return self._constants[-1].name
