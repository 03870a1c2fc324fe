"""A 3x3 convolution forward and backward in each framework: (x, w, dy) to (y, dx, dw)."""

from benchmarks.engines import Feeds, Runner, Settings


def on_oarlock(settings: Settings, example: Feeds) -> Runner:
    import oarlock

    builder = oarlock.NetBuilder("convolution")
    x, w = (builder.create_input("float32", list(example[name].shape), name) for name in "xw")
    graph = oarlock.vjp(builder.build([builder.conv2d(x, w, paddings=[1, 1])]), wrt=["x", "w"])
    model = oarlock.compile(graph, threads=settings.threads)
    return lambda feeds: list(model(*feeds.values()))


def on_paddle(settings: Settings, example: Feeds) -> Runner:
    import paddle

    paddle.base.core.set_num_threads(settings.threads)
    x, w, dy = (paddle.to_tensor(array, stop_gradient=name == "dy") for name, array in example.items())

    def run(feeds: Feeds) -> list:
        y = paddle.nn.functional.conv2d(x, w, padding=1)
        return [tensor.numpy() for tensor in (y, *paddle.grad(y, [x, w], dy))]

    return run


def on_torch(settings: Settings, example: Feeds) -> Runner:
    import torch

    torch.set_num_threads(settings.threads)
    x, w, dy = (torch.from_numpy(array).requires_grad_(name != "dy") for name, array in example.items())

    def run(feeds: Feeds) -> list:
        y = torch.nn.functional.conv2d(x, w, padding=1)
        return [tensor.detach().numpy() for tensor in (y, *torch.autograd.grad(y, [x, w], dy))]

    return run


LOADERS = {"oarlock": on_oarlock, "paddle": on_paddle, "torch": on_torch}
"""The peers get their inputs as tensors of their own, made before the clock starts."""
