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
    repository = _Repository(name, match["repository"], match["revision"] and unquote(match["revision"]))
    inside = PurePosixPath(match["inside"] or "")
    root = repository.fetch_model(inside)
    if not inside.suffix and not files.holds_model(root / inside):
        root = repository.fetch_model(inside / files.ONNX_FOLDER)
    model = files.locate(root / inside)
    if missing := [path for path in _named_by(model) if not path.exists()]:
        # With the program again, in case the branch has moved meanwhile.
        paths = (path.relative_to(root).as_posix() for path in (model.program, *missing))
        root = repository.fetch([*map(escape, paths)])
    return root / inside


class _Repository:
    def __init__(self, name: str, repository: str, revision: str | None) -> None:
        try:
            import huggingface_hub
        except ImportError:
            raise ModelFileError("hf:// needs huggingface_hub", hint="pip install 'oarlock[hub]'") from None
        self._client, self._name, self._repository, self._revision = (
            huggingface_hub,
            name,
            repository,
            revision,
        )

    def fetch(self, wanted: Sequence[str], unwanted: Sequence[str] = ()) -> Path:
        """The folder of the whole snapshot."""
        try:
            patterns = {"allow_patterns": [*wanted], "ignore_patterns": [*unwanted]}
            return Path(self._client.snapshot_download(self._repository, revision=self._revision, **patterns))
        except Exception as error:  # the client's own errors, and those of whichever HTTP library it uses
            raise ModelFileError(f"hf://{self._name} cannot be downloaded: {error}") from error

    def fetch_model(self, place: PurePosixPath) -> Path:
        """A folder's main model comes alone, because the variants beside it can take gigabytes."""
        pattern = PurePosixPath(escape(str(place)))
        if not place.suffix:
            root = self.fetch([str(pattern / files.MAIN_ONNX)])
            if (root / place / files.MAIN_ONNX).is_file():
                return root
        if place.name == files.ONNX_FOLDER and len(exports := self._exports_in(place)) > 1:
            hint = f"name one, as in hf://{self._repository}/{exports[0]}"
            names = ", ".join(path.name for path in exports)
            raise ModelFileError(f"hf://{self._name} holds several models: {names}", hint)
        return self.fetch(_patterns(pattern), [str(pattern / "*/*")])

    def _exports_in(self, folder: PurePosixPath) -> list[PurePosixPath]:
        with suppress(Exception):  # offline, what the cache holds will tell
            paths = map(
                PurePosixPath, self._client.list_repo_files(self._repository, revision=self._revision)
            )
            return sorted(path for path in paths if path.parent == folder and path.suffix.lower() == ".onnx")
        return []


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
