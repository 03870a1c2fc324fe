"""Model files from the Hugging Face Hub."""

from glob import escape
from pathlib import Path, PurePosixPath

from oarlock.errors import ModelFileError

_PADDLE_ENDINGS = (".pdmodel", ".json", ".pdiparams")
_ONNX_ENDINGS = (".onnx", ".onnx_data", ".onnx.data")


def download(name: str) -> Path:
    """The local path of "owner/repo[/file]". A file brings its namesakes along: they hold its weights."""
    parts = PurePosixPath(name).parts
    if len(parts) < 2 or ".." in parts or name.startswith("/"):
        raise ModelFileError(f"hf://{name} does not name a repository", hint="write hf://owner/repo[/file]")
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise ModelFileError("hf:// needs huggingface_hub", hint="pip install 'oarlock[hub]'") from None
    repository, inside = "/".join(parts[:2]), PurePosixPath(*parts[2:])
    if inside.suffix in (*_PADDLE_ENDINGS, ".onnx"):
        endings = _ONNX_ENDINGS if inside.suffix == ".onnx" else _PADDLE_ENDINGS
        wanted, deeper = [escape(str(inside.with_suffix(ending))) for ending in endings], []
    else:
        folder = PurePosixPath(escape(str(inside)))
        wanted = [str(folder / f"*{ending}") for ending in _PADDLE_ENDINGS + _ONNX_ENDINGS]
        deeper = [str(folder / "*/*")]
    try:
        return Path(snapshot_download(repository, allow_patterns=wanted, ignore_patterns=deeper), inside)
    except Exception as error:  # the client's own errors, and those of whichever HTTP library it uses
        raise ModelFileError(f"hf://{name} cannot be downloaded: {error}") from error
