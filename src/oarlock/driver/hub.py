"""Model files from the Hugging Face Hub."""

import re
from collections.abc import Sequence
from contextlib import suppress
from glob import escape
from pathlib import Path, PurePath, PurePosixPath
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
    model = files.locate(root / inside)
    if missing := [path for path in _named_by(model) if not path.exists()]:
        # With the program again, in case the branch has moved meanwhile.
        root = repository.fetch([str(_escaped(path.relative_to(root))) for path in (model.program, *missing)])
    return root / inside


class _Repository:
    def __init__(self, name: str, repository: str, revision: str | None) -> None:
        try:
            import huggingface_hub
        except ImportError:
            raise ModelFileError("hf:// needs huggingface_hub", hint="pip install 'oarlock[hub]'") from None
        self._client, self._name = huggingface_hub, name
        self._repository, self._revision = repository, revision

    def fetch(self, wanted: Sequence[str], unwanted: Sequence[str] = ()) -> Path:
        """The folder of the whole snapshot."""
        try:
            patterns = {"allow_patterns": [*wanted], "ignore_patterns": [*unwanted]}
            return Path(self._client.snapshot_download(self._repository, revision=self._revision, **patterns))
        except Exception as error:  # the client's own errors, and those of whichever HTTP library it uses
            raise ModelFileError(f"hf://{self._name} cannot be downloaded: {error}") from error

    def fetch_model(self, place: PurePosixPath) -> Path:
        """Asks for ever more, until there is a model. The variants beside a main one can take gigabytes."""
        pattern, folders = _escaped(place), (place, place / files.ONNX_FOLDER)
        if place.suffix.lower() in (*_PADDLE_SUFFIXES, ".onnx"):
            return self.fetch(_patterns(pattern))
        root = self.fetch([*_patterns(pattern), str(pattern / files.MAIN_ONNX)], [str(pattern / "*/*")])
        if not files.holds_model(root / place):
            # With what has come already, since the client warns if nothing matches.
            there = [path.relative_to(root) for path in (root / place).glob("*.json")]
            root = self.fetch([str(_escaped(path)) for path in (folders[1] / files.MAIN_ONNX, *there)])
        for folder in folders:
            if not any(files.holds_model(root / other) for other in folders):
                self._require_one_export(folder)
                anything = _escaped(folder) / "*"
                root = self.fetch([f"{anything}{_in_any_case('.onnx')}"], [str(anything / "*")])
        return root

    def _require_one_export(self, folder: PurePosixPath) -> None:
        try:
            names = self._client.list_repo_files(self._repository, revision=self._revision)
        except Exception:  # offline, the cache will tell
            return
        paths = sorted(map(PurePosixPath, names))
        if len(exports := [p for p in paths if p.parent == folder and p.suffix.lower() == ".onnx"]) > 1:
            message = f"hf://{self._name} holds several models: {', '.join(path.name for path in exports)}"
            raise ModelFileError(message, hint=f"name one, as in hf://{self._repository}/{exports[0]}")


def _escaped(path: PurePath) -> PurePosixPath:
    return PurePosixPath(escape(path.as_posix()))


def _patterns(path: PurePosixPath) -> list[str]:
    """For the program that `path` names as a file or a prefix, or Paddle's in it, and for parameters."""
    suffix = path.suffix.lower()
    if suffix == ".onnx":
        return [str(path)]
    if suffix in _PADDLE_SUFFIXES:
        namesakes = [f"{path.with_suffix('')}{_in_any_case(other)}" for other in _PADDLE_SUFFIXES]
        return [*namesakes, *(str(path.with_name(plain)) for plain in files.PARAMETER_NAMES)]
    folders = [path, path.parent] if path.name in _PLAIN_NAMES else [path]
    plain = [str(folder / name) for folder in folders for name in _PLAIN_NAMES]
    suffixed = [f"{stem}{_in_any_case(other)}" for stem in (path, path / "*") for other in _PADDLE_SUFFIXES]
    return [str(path), *plain, *suffixed, f"{path}{_in_any_case('.onnx')}"]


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
