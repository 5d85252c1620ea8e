"""Writing a report in the format that its name asks for."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from maskedrl.data.optional import require
from maskedrl.errors import UserError
from maskedrl.paths import user_path
from maskedrl.report.comparison import Suite
from maskedrl.training.storage.folder import Folder, writing

# Each has `render(suites) -> bytes`, and a `SIGNATURE` that its files hold in their first `HEAD` bytes.
FORMATS = {".html": "page", ".csv": "sheet", ".png": "picture"}
HEAD = 256


def write_report(suites: Sequence[Suite], *files: Folder) -> None:
    """Write each .html, .csv or .png file. An earlier report is replaced, and any other file refused."""
    paths = [user_path(file) for file in files]
    formats = [_format(path) for path in paths]
    for path, module in zip(paths, formats, strict=True):
        content, target = module.render(suites), path.resolve()
        with writing(path):
            target.parent.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(dir=target.parent) as folder:
                (draft := Path(folder, "draft")).write_bytes(content)
                draft.replace(target)


def _format(path: Path) -> Any:
    if path.suffix.lower() not in FORMATS:
        raise UserError(f"{path}: a report's name ends in .html, .csv or .png.")
    module = require(f"{__package__}.{FORMATS[path.suffix.lower()]}", "A report")
    with writing(path):
        if path.exists() and not (path.is_file() and _is_replaceable(path, module.SIGNATURE)):
            raise UserError(f"{path} is not a report, and is never overwritten. Choose another name.")
    return module


def _is_replaceable(path: Path, signature: bytes) -> bool:
    with path.open("rb") as file:
        head = file.read(HEAD)
    return not head or signature in head
