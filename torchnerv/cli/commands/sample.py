"""`torchnerv sample`: the prompt and its continuation, on standard output."""

from torchnerv.cli.overrides import Config
from torchnerv.errors import UserError
from torchnerv.models.sampling import sample
from torchnerv.serialization.checkpoint import Checkpoint


def run(config: Config) -> None:
    checkpoint = Checkpoint.read(config["checkpoint"])
    if not checkpoint.vocabulary:
        raise UserError(f"{checkpoint.path} holds no language model")
    model = checkpoint.model(config["trust_checkpoint"]).eval()
    options = {key: config[key] for key in ("prompt", "length", "temperature", "seed")}
    characters = sample(model, checkpoint.vocabulary, **options)
    print(config["prompt"], end="")
    for character in characters:
        print(character, end="", flush=True)
    print()
