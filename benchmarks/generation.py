"""`python -m benchmarks.generation` times a token of 4-bit SmolLM2-135M in a stream, and in llama.cpp.

llama.cpp gets the model's shape with random weights in Q4_0, and its own cache of float16. Each engine runs
this module in a process of its own, and so imports what it needs itself.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

CONTEXTS = 32, 2000
TOKENS, TURNS, THREADS = 48, 3, 2
LAYERS, WIDTH, HIDDEN, HEADS, SHARED_HEADS, WORDS = 30, 576, 1536, 9, 3, 49152


def oarlock_steps(path: str):
    import oarlock

    stream, seen = oarlock.load(path, threads=THREADS).stream(), 0

    def step(tokens: list[int]) -> None:
        nonlocal seen
        positions, seen = np.arange(seen, seen + len(tokens)), seen + len(tokens)
        stream(np.array([tokens]), np.ones((1, seen), np.int64), positions[None])

    return step


def llama_cpp_steps(path: str):
    import llama_cpp

    if not Path(path).exists():
        write_gguf(path)
    llama_cpp.llama_backend_init()
    model = llama_cpp.llama_model_load_from_file(path.encode(), llama_cpp.llama_model_default_params())
    options = llama_cpp.llama_context_default_params()
    options.n_ctx, options.n_threads, options.n_threads_batch = max(CONTEXTS) + TOKENS, THREADS, THREADS
    context = llama_cpp.llama_init_from_model(model, options)

    def step(tokens: list[int]) -> None:
        numbers = (llama_cpp.llama_token * len(tokens))(*tokens)
        if llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(numbers, len(tokens))):
            raise RuntimeError("llama.cpp could not decode")
        llama_cpp.llama_get_logits(context)

    return step


def write_gguf(path: str) -> None:
    import gguf

    writer, rng, shared = (
        gguf.GGUFWriter(path, "llama"),
        np.random.default_rng(0),
        WIDTH // HEADS * SHARED_HEADS,
    )
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(WORDS)
    writer.add_context_length(8192)
    writer.add_block_count(LAYERS)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(SHARED_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    layer = dict(attn_norm=(WIDTH,), attn_q=(WIDTH, WIDTH), attn_k=(shared, WIDTH), attn_v=(shared, WIDTH))
    layer |= dict(attn_output=(WIDTH, WIDTH), ffn_norm=(WIDTH,), ffn_down=(WIDTH, HIDDEN))
    layer |= dict(ffn_gate=(HIDDEN, WIDTH), ffn_up=(HIDDEN, WIDTH))
    shapes = dict(token_embd=(WORDS, WIDTH), output=(WORDS, WIDTH), output_norm=(WIDTH,))
    shapes |= {f"blk.{i}.{name}": shape for i in range(LAYERS) for name, shape in layer.items()}
    for name, shape in shapes.items():
        kind = gguf.GGMLQuantizationType.Q4_0 if len(shape) == 2 else gguf.GGMLQuantizationType.F32
        weights = rng.standard_normal(shape, np.float32) / 30
        writer.add_tensor(f"{name}.weight", gguf.quants.quantize(weights, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


STEPS = {"Oarlock": oarlock_steps, "llama.cpp": llama_cpp_steps}


def take_turn(engine: str, path: str) -> None:
    """Prints the median milliseconds of a token after each context."""
    step, seen = STEPS[engine](path), 0
    for context in CONTEXTS:
        step([1000] * (context - seen))
        seconds, seen = [], context + TOKENS
        for token in range(TOKENS):
            start = time.perf_counter()
            step([token])
            seconds.append(time.perf_counter() - start)
        print(1e3 * statistics.median(seconds))


def main() -> None:
    from benchmarks import zoo

    with tempfile.TemporaryDirectory() as scratch:
        engines = {
            "Oarlock": (sys.executable, zoo.path("smollm2-4bit")),
            "llama.cpp": (zoo.llama_cpp_python(), Path(scratch, "model.gguf")),
        }
        turns = {engine: [] for engine in engines}
        for _ in range(TURNS):
            for engine, (python, path) in engines.items():
                command = [python, "-m", "benchmarks.generation", engine, path]
                printed = subprocess.run(command, cwd=zoo.REPOSITORY, capture_output=True, check=True).stdout
                turns[engine].append([*map(float, printed.split())])
    for engine, times in turns.items():
        print(
            f"{engine}:",
            ", ".join(f"{ms:.2f} ms after {n:,}" for ms, n in zip(np.median(times, 0), CONTEXTS)),
        )


if __name__ == "__main__":
    take_turn(*sys.argv[1:]) if sys.argv[1:] else main()
