"""Quantises small networks with Paddle 2's own tools: `python paddle_tools.py FOLDER`.

Paddle 3 can run only some of them. Each model gets a folder, with an input and Paddle's output for it.
"""

import sys
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import inference, nn, quantization, static
from paddle.base.framework import IrGraph, core
from paddle.quantization import observers, quanters
from paddle.static import quantization as tools

LAYERS = ["conv2d", "depthwise_conv2d", "conv2d_transpose", "mul", "matmul", "matmul_v2"]
FOR_ONEDNN = {"conv2d", "fused_conv2d", "pool2d", "concat", "fc", "matmul", "fused_matmul"}


def normalized(inputs, outputs, kernel, groups=1):
    convolution = nn.Conv2D(inputs, outputs, kernel, padding="SAME", groups=groups, bias_attr=False)
    return nn.Sequential(convolution, nn.BatchNorm2D(outputs))


class Convolutional(nn.Layer):
    shape = (2, 3, 24, 24)

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(normalized(3, 16, 3), nn.ReLU(), nn.MaxPool2D(2))
        self.block = nn.Sequential(normalized(16, 16, 3, groups=16), nn.ReLU6(), normalized(16, 16, 1))
        self.left, self.right = normalized(16, 24, 1), normalized(16, 8, 3)
        self.mix = nn.Conv2D(32, 32, 3, stride=2)
        self.head = nn.Sequential(
            nn.AvgPool2D(2), nn.Flatten(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10)
        )

    def forward(self, x):
        x = self.stem(x)
        x = F.relu(x + self.block(x))
        x = paddle.concat([F.relu(self.left(x)), F.relu(self.right(x))], 1)
        return self.head(F.hardswish(self.mix(x)))


class Attending(nn.Layer):
    shape = (2, 12, 32)

    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(32, 4, 64, dropout=0, activation="gelu")

    def forward(self, x):
        return self.encoder(x)


def samples(shape, count=4):
    return list(np.random.default_rng(0).standard_normal((count, *shape), np.float32))


def made(kind):
    """With biases that are not zeros."""
    paddle.seed(0)
    network = kind()
    for vector in filter(lambda parameter: parameter.ndim == 1, network.parameters()):
        vector.set_value(vector + paddle.uniform(vector.shape, min=-0.3, max=0.3))
    return network


def save(network, folder, batch=None):
    network.eval()
    paddle.jit.save(network, str(folder / "model"), [static.InputSpec([batch, *network.shape[1:]], name="x")])


def after_training(source, folder, shape, **options):
    rows = [[x] for x in np.concatenate(samples(shape))]
    loader = paddle.io.DataLoader(rows, [static.data("x", shape)], return_list=False, batch_size=shape[0])
    quantizer = tools.PostTrainingQuantization(
        static.Executor(paddle.CPUPlace()),
        str(source),
        model_filename="model.pdmodel",
        params_filename="model.pdiparams",
        data_loader=loader,
        **{"algo": "abs_max", "quantizable_op_type": LAYERS, **options},
    )
    quantizer.quantize()
    quantizer.save_quantized_model(str(folder), "model.pdmodel", "model.pdiparams")


def for_onednn(source, folder, skipped=()):
    executor, scope = static.Executor(paddle.CPUPlace()), static.Scope()
    with static.scope_guard(scope):
        program, inputs, outputs = static.load_inference_model(str(source / "model"), executor)
        converter = tools.Quant2Int8MkldnnPass(FOR_ONEDNN, _scope=scope, _place=paddle.CPUPlace(), _core=core)
        converter._conv_ops.append("fused_conv2d")  # or it finds no scales for a convolution with batch norm
        apply = converter._apply_pass
        converter._apply_pass = lambda graph, name, *rest: (
            graph if name in skipped else apply(graph, name, *rest)
        )
        program = converter.apply(IrGraph(core.Graph(program.desc), for_test=True)).to_program()
        block = program.global_block()
        inputs, outputs = [block.var(name) for name in inputs], [block.var(y.name) for y in outputs]
        static.save_inference_model(
            str(folder / "model"), inputs, outputs, executor, program=program, clip_extra=False
        )


def weights_only(source, folder):
    """Its test model has the same weights as floats."""
    files = "model.pdmodel", "model.pdiparams"
    layers = ["conv2d", "depthwise_conv2d"]
    tools.WeightQuantization(str(source), *files).quantize_weight_to_int(
        str(folder), *files, layers, generate_test_model=True
    )


def in_training(kind, folder, tool):
    network = made(kind)
    if tool == "ImperativeQuantAware":
        trainer = quantization.ImperativeQuantAware(weight_quantize_type="channel_wise_abs_max")
        trainer.quantize(network)
    else:
        watcher = quanters.FakeQuanterWithAbsMaxObserver() if tool == "QAT" else observers.AbsmaxObserver()
        trainer = getattr(quantization, tool)(quantization.QuantConfig(activation=watcher, weight=watcher))
        (network.train if tool == "QAT" else network.eval)()
        network = trainer.quantize(network)
    for x in samples(kind.shape):
        network(paddle.to_tensor(x))
    network.eval()
    if tool == "ImperativeQuantAware":
        trainer.save_quantized_model(network, str(folder / "model"), [static.InputSpec(kind.shape, name="x")])
    else:
        save(network := trainer.convert(network), folder, kind.shape[0])
    return network


def record(folder, shape, onednn=False):
    config = inference.Config(str(folder / "model.pdmodel"), str(folder / "model.pdiparams"))
    config.disable_glog_info()
    config.switch_ir_optim(False)
    if onednn:
        config.enable_mkldnn()
    predictor, x = inference.create_predictor(config), samples(shape, 5)[-1]
    predictor.get_input_handle("x").copy_from_cpu(x)
    predictor.run()
    np.savez(
        folder / "run.npz", x=x, y=predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()
    )


IN_TRAINING = ["QAT", "PTQ", "ImperativeQuantAware"]
AFTER_TRAINING = {
    "frozen": {},
    "frozen by tensor": dict(
        weight_quantize_type="abs_max", activation_quantize_type="moving_average_abs_max"
    ),
    "frozen fully": dict(is_full_quantize=True),
    "linear": dict(onnx_format=True),
    "linear fully": dict(onnx_format=True, is_full_quantize=True),
}


def main(root):
    for kind in (Convolutional, Attending):
        home = root / kind.__name__
        save(made(kind), home / "float")
        record(home / "float", kind.shape)
        for tool in IN_TRAINING:
            in_training(kind, home / tool, tool)
            paddle.disable_static()
            record(home / tool, kind.shape)
        paddle.enable_static()
        for name, options in AFTER_TRAINING.items():
            with static.program_guard(static.Program()), static.scope_guard(static.Scope()):
                after_training(home / "float", home / name, kind.shape, **options)
            record(home / name, kind.shape)
        for_onednn(home / "frozen fully", home / "oneDNN", ["params_quantization_mkldnn_pass"])
        record(home / "oneDNN", kind.shape, onednn=True)
        for_onednn(home / "frozen fully", home / "oneDNN with bytes")
        weights_only(home / "float", home / "weights")
        record(home / "weights" / "test_model", kind.shape)
        paddle.disable_static()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
