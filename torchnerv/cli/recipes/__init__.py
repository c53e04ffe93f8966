"""What `train` and `evaluate` do differently for each kind of data."""

from typing import Any

from torchnerv.cli.overrides import Config
from torchnerv.cli.recipes.base import Recipe
from torchnerv.cli.recipes.effect import EffectRecipe
from torchnerv.cli.recipes.forecast import ForecastRecipe
from torchnerv.cli.recipes.images import GoRecipe, ImageRecipe
from torchnerv.cli.recipes.own import OwnRecipe
from torchnerv.cli.recipes.speech import SpeechRecipe
from torchnerv.cli.recipes.spotter import SpotterRecipe
from torchnerv.cli.recipes.text import TextRecipe
from torchnerv.serialization.specs import classes_of

__all__ = ["Recipe", "recipe_for"]

_BY_DATA = {
    "TextDataModule": TextRecipe,
    "SpeechDataModule": SpeechRecipe,
    "ImageDataModule": ImageRecipe,
    "EffectDataModule": EffectRecipe,
    "ForecastDataModule": ForecastRecipe,
    "SpotterDataModule": SpotterRecipe,
    "GoDataModule": GoRecipe,
}


def recipe_for(data: Config) -> Recipe:
    """Return the recipe for the class that the `data` section names, or for a base of it."""
    names = (kind.__name__ for kind in classes_of(data))
    recipe: Any = next(filter(None, map(_BY_DATA.get, names)), OwnRecipe)
    return recipe()
