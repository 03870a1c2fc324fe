"""Model files from the Hugging Face Hub."""

from glob import escape
from pathlib import Path, PurePosixPath

from oarlock.errors import ModelFileError

_PADDLE_FILES = ("*.pdmodel", "*.pdiparams", "*.json", "__model__", "__params__")
_ONNX_FILES = ("*.onnx", "*.onnx?data")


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
    if inside.suffix in (".onnx", ".json", ".pdmodel", ".pdiparams"):
        wanted, deeper = [f"{escape(str(inside.with_suffix('')))}.*"], []
    else:
        folder = PurePosixPath(escape(str(inside)))
        wanted, deeper = [str(folder / name) for name in _PADDLE_FILES + _ONNX_FILES], [str(folder / "*/*")]
    try:
        return Path(snapshot_download(repository, allow_patterns=wanted, ignore_patterns=deeper), inside)
    except Exception as error:  # the client's own errors, and those of whichever HTTP library it uses
        raise ModelFileError(f"hf://{name} cannot be downloaded: {error}") from error
