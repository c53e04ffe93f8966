"""LightningModules, and what they are trained with."""

from torchnerv.tasks.checkpoints import Checkpoints
from torchnerv.tasks.effect import EffectTask
from torchnerv.tasks.forecast import ForecastTask
from torchnerv.tasks.frame_classifier import FrameClassifier
from torchnerv.tasks.image_classifier import ImageClassifier
from torchnerv.tasks.language_model import LanguageModel
from torchnerv.tasks.progress import Progress
from torchnerv.tasks.schedule import WarmupCosine
from torchnerv.tasks.spotter import SpotterTask
from torchnerv.tasks.task import Task

__all__ = [
    "Checkpoints",
    "EffectTask",
    "ForecastTask",
    "FrameClassifier",
    "ImageClassifier",
    "LanguageModel",
    "Progress",
    "SpotterTask",
    "Task",
    "WarmupCosine",
]
