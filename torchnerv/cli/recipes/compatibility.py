"""Refuses a model, data and task that do not go together, and says which of them to change."""

import inspect
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from lightning import Trainer
from torch import Tensor, nn

from torchnerv.cli.overrides import Config, in_one_line, typed_keys
from torchnerv.cli.recipes import Recipe, recipe_for
from torchnerv.cli.recipes.effect import EffectRecipe
from torchnerv.cli.recipes.forecast import ForecastRecipe
from torchnerv.cli.recipes.images import GoRecipe, ImageRecipe
from torchnerv.cli.recipes.speech import SpeechRecipe
from torchnerv.cli.recipes.spotter import SpotterRecipe
from torchnerv.cli.recipes.text import TextRecipe
from torchnerv.errors import UserError
from torchnerv.models import CharRNN, Effect, Forecaster, GoNet, SpeechDNN, Spotter
from torchnerv.serialization.flat_model import REFUSALS
from torchnerv.serialization.specs import classes_of, target_of
from torchnerv.tasks import (
    EffectTask,
    ForecastTask,
    FrameClassifier,
    ImageClassifier,
    LanguageModel,
    SpotterTask,
    Task,
)
from torchnerv.utils.trees import leaves, mapped


class _Kind(NamedTuple):
    """A kind of data, with what is made for it.

    Attributes:
        sizes: The names in a model's section that it fills in.
        model: Our class of models that takes only this kind, if there is one.
    """

    name: str
    experiments: str
    models: str
    task: type | None = None
    sizes: tuple[str, ...] = ()
    model: type | None = None


_KINDS: dict[type[Recipe], _Kind] = {
    TextRecipe: _Kind("text", "char_rnn or char_rnn_tuned", "char_rnn", LanguageModel, (), CharRNN),
    SpeechRecipe: _Kind(
        "speech",
        "speech_dnn, speech_dnn_binary or speech_lstm",
        "speech_dnn or speech_lstm",
        FrameClassifier,
        ("$width", "$outputs"),
        SpeechDNN,
    ),
    ImageRecipe: _Kind(
        "images",
        "binary_cnn, binary_net, cifar10 or alexnet",
        "binary_cnn, binary_net, cifar10 or alexnet",
        ImageClassifier,
        ("$shape", "$channels", "$outputs"),
    ),
    EffectRecipe: _Kind("pairs of recordings", "effect", "effect", EffectTask, model=Effect),
    ForecastRecipe: _Kind("a table", "forecast", "forecast", ForecastTask, model=Forecaster),
    SpotterRecipe: _Kind("a stream of words", "spotter", "spotter", SpotterTask, model=Spotter),
    GoRecipe: _Kind("Go games", "go", "go", model=GoNet),
}
_NULL_SIZES = ("vocab_size", "input_size", "output_size", "frames")


def _model_misfit(model: Config, kind: _Kind | None) -> str | None:
    """Return what the model is for or lacks, if the data does not suit it."""
    known = {name for other in _KINDS.values() for name in other.sizes}
    if unfilled := known.intersection(leaves(str, model)) - set(kind.sizes if kind else ()):
        givers = (other.name for other in _KINDS.values() if unfilled <= set(other.sizes))
        names = " and ".join(sorted(unfilled))
        return f"takes {names} from {' or '.join(givers) or 'the data'}"
    for other in _KINDS.values():
        if other is kind or other.model not in classes_of(model):
            continue
        if null := [key for key in _NULL_SIZES if key in model and model[key] is None]:
            return f"takes its {null[0]} from {other.name}"
        if kind and target_of(model) is other.model:
            return f"is for {other.name}"
    return None


def _task_misfit(task: Config, kind: _Kind | None) -> str | None:
    named = target_of(task)
    if named is Task:
        return "keeps no vocabulary, classes or statistics" if kind and kind.task else None
    for other in _KINDS.values():
        if other is kind or other.task not in classes_of(task):
            continue
        needs_text = named is LanguageModel and "vocabulary" not in task
        if needs_text or (kind and kind.task):
            return f"is for {other.name}"
    return None


def _foreign_key(name: str, section: Config) -> str | None:
    """Return a key that one of our classes does not take, and that the user has not typed."""
    named = target_of(section)
    if not getattr(named, "__module__", "").startswith("torchnerv.") or not callable(named):
        return None
    parameters = inspect.signature(named).parameters
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return None
    keys = (f"{name}.{key}" for key in section if key not in parameters and key[:1] != "_")
    return next((key for key in keys if key not in typed_keys()), None)


def _shown(name: str, config: Config) -> str:
    return f"the {name} {str(config[name].get('_target_')).rpartition('.')[2]}"


def require_compatible(config: Config) -> None:
    """Refuse sections that are made for different kinds of data, before any data is read."""
    for name in ("model", "data", "task"):
        if not isinstance(config.get(name), dict) or "_target_" not in config[name]:
            raise UserError(f"there is no {name}._target_: choose an experiment, or set that key")
    kind = _KINDS.get(type(recipe_for(config["data"])))
    data = f"the data is {kind.name if kind else config['data']['_target_']}"
    experiments = f"choose experiment={kind.experiments}" if kind else None
    if misfit := _model_misfit(config["model"], kind):
        cure = f"choose model={kind.models}" if kind else "give the model's sizes as numbers"
        raise UserError(
            f"{_shown('model', config)} does not fit: it {misfit}, but {data}. For that data "
            f"{cure}, or else choose the model's own experiment"
        )
    if misfit := _task_misfit(config["task"], kind):
        raise UserError(
            f"{_shown('task', config)} does not fit: it {misfit}, but {data}. For that data "
            f"{experiments or 'set task._target_=torchnerv.tasks.Task'}"
        )
    for name in ("model", "data"):
        if key := _foreign_key(name, config[name]):
            raise UserError(
                f"experiment={config['name']} does not fit {_shown(name, config)}, which takes no "
                f"{key}: {f'{experiments}, or ' if experiments else ''}remove that key with ~{key}"
            )


def _has_own_code(task: nn.Module) -> bool:
    return any(not part.__module__.startswith(("torch.", "torchnerv.")) for part in task.modules())


@contextmanager
def explain_first_batch(trainer: Trainer, task: Task) -> Iterator[None]:
    """Enclose training, and explain why a model that is only configured fails at its first batch.

    An error in the user's own code keeps its traceback.
    """
    try:
        yield
    except REFUSALS as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        steps = (Task.training_step.__code__, Task.validation_step.__code__)
        batches = [frame.f_locals["batch"] for frame in frames if frame.f_code in steps]
        configured = not _has_own_code(task) and "out of memory" not in str(error)
        if isinstance(error, UserError) or trainer.global_step or not (batches and configured):
            raise
        if not isinstance(batch := batches[0], dict) or not {"inputs", "targets"} <= batch.keys():
            raise UserError('a batch must be a dict with "inputs" and "targets"') from error
        inputs, targets = (
            mapped(lambda x: f"{x.dtype} {list(x.shape)}", Tensor, batch[name])
            for name in ("inputs", "targets")
        )
        raise UserError(
            f"the model or the loss does not fit the data, whose batches have inputs of {inputs} "
            f"and targets of {targets}: {in_one_line(error)}"
        ) from error
