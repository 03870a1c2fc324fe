"""`oarlock.inference`: programs written for Paddle Inference run after changing their import."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import paddle.inference
import pytest

import oarlock
from oarlock import inference
from oarlock.testing.checks import Case, assert_close

FOLDER = Path(__file__).parents[2] / "examples" / "upscaler"
FILES = str(FOLDER / "inference.json"), str(FOLDER / "inference.pdiparams")
PICTURES = Case([[1, 3, 9, 12], [2, 3, 5, 4]]).arrays(0, 1)


def program(library):
    """What PaddleOCR, PaddleX and PaddleDetection do, and all that they can see while they do it."""
    config = library.Config(str(FOLDER), "inference")
    config.disable_gpu()
    config.enable_mkldnn()
    config.set_mkldnn_cache_capacity(10)
    config.disable_mkldnn()
    config.set_cpu_math_library_num_threads(10)
    config.enable_new_ir(True)
    config.enable_new_executor()
    config.set_optimization_level(3)
    config.enable_memory_optim(False)
    config.delete_pass("matmul_transpose_reshape_fuse_pass")
    config.pass_builder().append_pass("fc_fuse_pass")
    config.pass_builder().delete_pass("fc_fuse_pass")
    config.disable_glog_info()
    config.switch_use_feed_fetch_ops(False)
    config.switch_ir_optim(True)
    facts = [
        os.path.normpath(config.prog_file()),  # on Windows, Paddle mixes the separators
        os.path.normpath(config.params_file()),
        config.use_gpu(),
        config.mkldnn_enabled(),
        config.ir_optim(),
        config.glog_info_disabled(),
        config.new_ir_enabled(),
        config.use_xpu(),
        config.model_from_memory(),
        config.tensorrt_engine_enabled(),
        config.use_feed_fetch_ops_enabled(),
        "fc_fuse_pass" in config.pass_builder().all_passes(),
    ]
    facts.append(library.Config(config).cpu_math_library_num_threads())

    predictor = library.create_predictor(config)
    names = predictor.get_input_names(), predictor.get_output_names()
    source, result = predictor.get_input_handle(*names[0]), predictor.get_output_handle(*names[1])
    source.reshape([1, 3, 2, 2])
    facts += [names, source.shape()]
    outputs = []
    for picture in PICTURES:
        buffer = picture.copy()
        source.copy_from_cpu(buffer)
        buffer[:] = 0
        facts.append(predictor.run())
        result.copy_to_cpu()[:] = 0
        outputs.append(result.copy_to_cpu())
        facts += [source.shape(), result.shape(), result.type().name, result.lod()]
    outputs += [y.numpy() for y in predictor.run([paddle.to_tensor(PICTURES[0])])]
    predictor.clear_intermediate_tensor()
    predictor.try_shrink_memory()
    return facts, outputs


def test_one_program_runs_under_both_imports():
    (facts, outputs), (paddle_facts, paddle_outputs) = program(inference), program(paddle.inference)
    assert facts == paddle_facts
    for ours, theirs in zip(outputs, paddle_outputs, strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize("name", ["PrecisionType", "PlaceType", "DataType"])
def test_enumerations_have_paddles_members(name):
    ours, theirs = (getattr(library, name).__members__ for library in (inference, paddle.inference))
    assert {key: member.value for key, member in ours.items()} == {
        key: int(member) for key, member in theirs.items()
    }


@pytest.mark.parametrize("name", ["Config", "Predictor", "Tensor"])
def test_every_method_is_one_of_paddles(name):
    ours, theirs = (set(dir(getattr(library, name))) for library in (inference, paddle.inference))
    assert not {method for method in ours - theirs if not method.startswith("_")}


@pytest.fixture(scope="module")
def pool():
    return inference.PredictorPool(inference.Config(FOLDER), 2)


def test_a_pools_predictors_run_side_by_side(pool):
    def work(index):
        predictor = pool.retrieve(index)
        predictor.get_input_handle("picture").copy_from_cpu(PICTURES[index])
        predictor.run()
        return predictor.get_output_handle(*predictor.get_output_names()).copy_to_cpu()

    with ThreadPoolExecutor(2) as threads:
        for picture, result in zip(PICTURES, list(threads.map(work, [0, 1])), strict=True):
            assert np.array_equal(result, *pool.retrieve(0).run([picture]))


def test_a_model_comes_from_buffers(pool):
    program, parameters = (Path(file).read_bytes() for file in FILES)
    config = inference.Config()
    config.set_model_buffer(program.decode(), len(program), parameters + b"padding", len(parameters))
    assert config.model_from_memory()
    assert len(config.summary()) < 200
    predictor = inference.create_predictor(inference.Config(config)).clone()
    np.testing.assert_array_equal(predictor.run(PICTURES[:1]), pool.retrieve(0).run(PICTURES[:1]))


class Total(paddle.nn.Layer):
    def forward(self, a, b):
        return (a + b).sum(0)


@pytest.fixture(scope="module")
def fixed_sizes(tmp_path_factory):
    """A predictor of each library for a program that declares every size, and has no parameters."""
    prefix = tmp_path_factory.mktemp("fixed") / "model"
    inputs = [paddle.static.InputSpec([1, 4], name=name) for name in "ab"]
    with pytest.warns(UserWarning, match="no variable"):
        paddle.jit.save(paddle.jit.to_static(Total(), inputs, full_graph=True), str(prefix))
    assert not prefix.with_suffix(".pdiparams").exists()
    configs = {x: x.Config(f"{prefix}.json", f"{prefix}.pdiparams") for x in (inference, paddle.inference)}
    for config in configs.values():
        config.disable_glog_info()
        config.disable_mkldnn()
    return [library.create_predictor(config) for library, config in configs.items()]


OTHER_SIZES = {
    "as declared": [[1, 4], [1, 4]],
    "a batch of 3": [[3, 4], [3, 4]],
    "a batch of one input": [[3, 4], [1, 4]],
    "every axis": [[2, 5], [2, 5]],
    "a freed axis that broadcasts": [[2, 5], [2, 1]],
}


@pytest.mark.parametrize("case", OTHER_SIZES)
def test_declared_sizes_are_ignored(case, fixed_sizes):
    tensors = [*map(paddle.to_tensor, Case(OTHER_SIZES[case]).arrays())]
    assert_close(*(predictor.run(tensors)[0].numpy() for predictor in fixed_sizes))


def test_other_batches_share_one_variant_and_ops_still_object(fixed_sizes, builds):
    predictor = fixed_sizes[0]
    for batch in 2, 5, 7:
        assert predictor.run([np.ones((batch, 4), np.float32)] * 2)[0].tolist() == [2 * batch] * 4
    assert len(builds) <= 1
    with pytest.raises(oarlock.OarlockError, match="do not broadcast"):
        predictor.run(Case([[2, 4], [3, 4]]).arrays())


def test_options_reach_the_compiler(monkeypatch, pool):
    calls = []
    monkeypatch.setattr(inference, "load", lambda **options: calls.append(options) or pool.retrieve(0).model)
    config = inference.Config(*FILES)
    for change in (config.disable_gpu, config.enable_mkldnn_bfloat16, lambda: config.enable_use_gpu(500, 1)):
        change()
        inference.create_predictor(config)
    assert [(call["precision"], call["target"]) for call in calls] == [
        ("fp32", "cpu"),
        ("bf16", "cpu"),
        ("fp32", "cuda:1"),
    ]
    assert inference.Config(config).gpu_device_id() == 1


def test_the_manuals_program_runs_from_the_projects_root(monkeypatch):
    monkeypatch.chdir(FOLDER.parents[1])
    page, names = Path("docs/inference.md").read_text(encoding="utf-8"), {}
    exec(page.split("```python\n")[1].split("```")[0], names)
    assert names["large"].shape == (1, 3, 64, 96)


MISTAKES = {
    "TensorRT": lambda predictor: inference.Config().enable_tensorrt_engine(workspace_size=1 << 30),
    "single ops": lambda predictor: inference.Config().set_bfloat16_op({"conv2d"}),
    "Half on a GPU": lambda predictor: inference.Config().enable_use_gpu(
        100, 0, inference.PrecisionType.Half
    ),
    "is said to have 9": lambda predictor: inference.Config().set_model_buffer(b"", 9, b"", 0),
    "names no model": lambda predictor: inference.create_predictor(inference.Config()),
    "does not exist": lambda predictor: inference.create_predictor(inference.Config(FILES[0], "missing")),
    "no input 'x'": lambda predictor: predictor.get_input_handle("x"),
    "'picture' holds no data": lambda predictor: predictor.run(),
    "must be float32": lambda predictor: predictor.get_input_handle("picture").copy_from_cpu(np.ones(1)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_what_cannot_be_done_is_refused(message, pool):
    with pytest.raises(oarlock.OarlockError, match=message):
        MISTAKES[message](pool.retrieve(0).clone())
