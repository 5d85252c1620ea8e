"""Files of recipes: for each suite, the arguments of `collect` for each of its datasets."""

import tomllib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, TypeAdapter, ValidationError, model_validator

from maskedrl.envs.actors import Actor
from maskedrl.envs.collection import collect, dataset_size
from maskedrl.envs.policies import Source
from maskedrl.errors import UserError
from maskedrl.paths import holds_files, user_path


class Recipe(BaseModel):
    model_config = ConfigDict(extra="forbid")

    policies: list[Source] = Field(min_length=1)
    env: str | None = None
    env_kwargs: dict[str, JsonValue] = {}
    steps: int | None = Field(None, ge=1, strict=True)
    successes: int | None = Field(None, ge=1, strict=True)

    @model_validator(mode="after")
    def _one_size(self) -> Self:
        dataset_size(self.steps, self.successes)
        return self


FolderName = Annotated[str, Field(pattern=r"^\w[-.\w]*$")]
SUITES = TypeAdapter(dict[str, dict[FolderName, Recipe]])


def read_suite(file: str | Path, suite: str | None) -> dict[str, Recipe]:
    """A suite's recipes, by the names of their datasets."""
    try:
        suites = SUITES.validate_python(tomllib.loads(user_path(file).read_text("utf-8")))
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"{file}, {'.'.join(map(str, first['loc']))}: {first['msg']}.") from error
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {file}: {error}") from error
    if suite not in suites:
        raise UserError(f"Choose a suite of {file} with --suite: {', '.join(suites)}.")
    return suites[suite]


def collect_suite(
    file: str | Path,
    suite: str | None,
    *,
    out: str | Path,
    actors: str | Path = ".",
    seed: int = 0,
    progress: bool = False,
) -> Iterator[tuple[Path, bool]]:
    """Collect the suite's datasets that `out` lacks, yielding each one's folder and whether it is new.

    The recipes' actor files are in the folder `actors`.
    """
    recipes = {user_path(out) / name: recipe for name, recipe in read_suite(file, suite).items()}
    lacking = {
        folder: [_located(source, user_path(actors)) for source in recipe.policies]
        for folder, recipe in recipes.items()
        if not holds_files(folder)
    }
    for folder, recipe in recipes.items():
        if folder in lacking:
            options = recipe.model_dump(exclude={"policies", "env"})
            collect(lacking[folder], recipe.env, out=folder, seed=seed, progress=progress, **options)
        yield folder, folder in lacking


def _located(source: Source, actors: Path) -> Source:
    if source.file is None:
        return source
    path = actors / source.file
    Actor(path)  # a missing or damaged file is reported before anything is collected
    return replace(source, policy=path)
