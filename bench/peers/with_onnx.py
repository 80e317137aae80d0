"""ONNX Runtime, which only predicts. Its graph is built here from the weights, and owes nothing to gpubp's export."""

from typing import Any

import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from bench.peers.contestant import Contestant, UnsupportedError
from bench.workloads import Problem


class Onnx(Contestant):
    def __init__(self, problem: Problem, device: str, threads: int = 0) -> None:
        super().__init__(problem)
        workload, depth = self.workload, len(problem.weights)
        if (workload.activation, workload.cost, workload.precision) != ("relu", "log_likelihood", "float32"):
            raise UnsupportedError
        nodes, constants = [], []
        for i, (w, b) in enumerate(zip(problem.weights, problem.biases, strict=True), 1):
            constants += [numpy_helper.from_array(w, f"w{i}"), numpy_helper.from_array(b, f"b{i}")]
            nodes.append(helper.make_node("Gemm", [f"a{i - 1}", f"w{i}", f"b{i}"], [f"z{i}"], transB=1))
            nodes.append(helper.make_node("Relu" if i < depth else "Softmax", [f"z{i}"], [f"a{i}"]))
        x, a = (
            helper.make_tensor_value_info(f"a{i}", TensorProto.FLOAT, ["n", workload.layers[i]]) for i in (0, depth)
        )
        graph = helper.make_graph(nodes, "network", [x], [a], constants)
        model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self.session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        self.outputs = [a.name]

    def predict(self, x: Any) -> Any:
        return self.session.run(self.outputs, {"a0": x})[0]
