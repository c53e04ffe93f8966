"""What `train` and `evaluate` do differently for each kind of data."""

import pkgutil
from typing import Any

from torchnerv.cli.overrides import Config
from torchnerv.cli.recipes.base import Recipe, build_loss
from torchnerv.cli.recipes.images import GoRecipe, ImageRecipe
from torchnerv.cli.recipes.own import OwnRecipe
from torchnerv.cli.recipes.speech import SpeechRecipe
from torchnerv.cli.recipes.text import TextRecipe

__all__ = ["Recipe", "build_loss", "recipe_for"]

_BY_DATA = {
    "TextDataModule": TextRecipe,
    "SpeechDataModule": SpeechRecipe,
    "ImageDataModule": ImageRecipe,
    "GoDataModule": GoRecipe,
}


def recipe_for(data: Config) -> Recipe:
    """By the class that the `data` section names, or one that it derives from."""
    try:
        names = [kind.__name__ for kind in pkgutil.resolve_name(data["_target_"]).__mro__]
    except (ImportError, AttributeError, KeyError, TypeError, ValueError):
        names = []  # it is a function, or building it will say what is wrong
    recipe: Any = next(filter(None, map(_BY_DATA.get, names)), OwnRecipe)
    return recipe()
