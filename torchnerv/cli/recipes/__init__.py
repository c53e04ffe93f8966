"""What `train` and `evaluate` do differently for each kind of data."""

import pkgutil
from typing import Any

from torchnerv.cli.overrides import Config
from torchnerv.cli.recipes.base import Recipe
from torchnerv.cli.recipes.images import GoRecipe, ImageRecipe
from torchnerv.cli.recipes.own import OwnRecipe
from torchnerv.cli.recipes.speech import SpeechRecipe
from torchnerv.cli.recipes.text import TextRecipe

__all__ = ["Recipe", "recipe_for"]

_BY_DATA = {
    "TextDataModule": TextRecipe,
    "SpeechDataModule": SpeechRecipe,
    "ImageDataModule": ImageRecipe,
    "GoDataModule": GoRecipe,
}


def recipe_for(data: Config) -> Recipe:
    """Return the recipe for the class that the `data` section names, or for a base of it."""
    try:
        names = [kind.__name__ for kind in pkgutil.resolve_name(data["_target_"]).__mro__]
    except (ImportError, AttributeError, KeyError, TypeError, ValueError):
        names = []  # it is a function, or building it will say what is wrong
    recipe: Any = next(filter(None, map(_BY_DATA.get, names)), OwnRecipe)
    return recipe()
