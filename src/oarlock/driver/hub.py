"""Model files from the Hugging Face Hub."""

import re
from collections.abc import Sequence
from contextlib import suppress
from glob import escape
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from oarlock.errors import ModelFileError
from oarlock.frontends import external, files

_NAME = re.compile(
    r"(?P<repository>[^/@]+/[^/@]+)(@(?P<revision>refs/(pr|convert)/[^/]+|[^/]+))?(/+(?P<inside>.*))?"
)
_PADDLE_SUFFIXES = (".pdmodel", ".json", ".pdiparams")
_PLAIN_NAMES = (*files.PROGRAM_NAMES, *files.PARAMETER_NAMES)


def download(name: str) -> Path:
    """The local path of "owner/repo[@revision][/file or folder]", with the files that its model needs."""
    match = _NAME.fullmatch(name)
    if not match or ".." in re.split(r"[/\\]", name):
        hint = "write hf://owner/repo[@revision][/file]"
        raise ModelFileError(f"hf://{name} does not name a repository", hint)
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise ModelFileError("hf:// needs huggingface_hub", hint="pip install 'oarlock[hub]'") from None
    inside, revision = PurePosixPath(match["inside"] or ""), match["revision"] and unquote(match["revision"])

    def fetch(wanted: Sequence[str], unwanted: Sequence[str] = ()) -> Path:
        try:
            patterns = {"allow_patterns": [*wanted], "ignore_patterns": [*unwanted]}
            return Path(snapshot_download(match["repository"], revision=revision, **patterns))
        except Exception as error:  # the client's own errors, and those of whichever HTTP library it uses
            raise ModelFileError(f"hf://{name} cannot be downloaded: {error}") from error

    pattern = PurePosixPath(escape(str(inside)))
    root = fetch(_patterns(pattern), [str(pattern / "*/*")])
    model = files.locate(root / inside)
    if missing := [path for path in _named_by(model) if not path.exists()]:
        # With the program again, in case the branch has moved meanwhile.
        root = fetch([escape(path.relative_to(root).as_posix()) for path in (model.program, *missing)])
    return root / inside


def _patterns(path: PurePosixPath) -> list[str]:
    """For the program that `path` names, as a file, a prefix or a folder, and for Paddle's parameters."""
    suffix, suffixes = path.suffix.lower(), (*_PADDLE_SUFFIXES, ".onnx")
    if suffix == ".onnx":
        return [str(path)]
    if suffix in _PADDLE_SUFFIXES:
        namesakes = [f"{path.with_suffix('')}{_in_any_case(other)}" for other in _PADDLE_SUFFIXES]
        return [*namesakes, *(str(path.with_name(plain)) for plain in files.PARAMETER_NAMES)]
    folders = [path, path.parent] if path.name in _PLAIN_NAMES else [path]
    plain = [str(folder / name) for folder in folders for name in _PLAIN_NAMES]
    suffixed = [f"{stem}{_in_any_case(other)}" for stem in (path, path / "*") for other in suffixes]
    return [str(path), *plain, *suffixed]


def _in_any_case(suffix: str) -> str:
    return "".join(f"[{c}{c.upper()}]" if c.isalpha() else c for c in suffix)


def _named_by(model: files.ModelFiles) -> list[Path]:
    """The files that only the program can tell of: ONNX's external data, or a file for each parameter."""
    if model.format == "onnx":
        locations = external.locations_in(files.read_bytes(model.program))
    elif model.format == "legacy" and not (model.parameters and model.parameters.is_file()):
        from oarlock.frontends import paddle

        locations = [parameter.name for parameter in paddle.parse(model).parameters]
    else:
        return []
    paths = []
    for location in locations:
        with suppress(ModelFileError):  # reading the model refuses it
            paths.append(external.path_of(location, model.program))
    return paths
