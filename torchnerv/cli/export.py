"""`torchnerv export`: the model alone, with one bit for each binary weight."""

from torchnerv import exported
from torchnerv.checkpoint import KEY, Checkpoint
from torchnerv.cli.outputs import output_file
from torchnerv.cli.overrides import DATA_PATHS, Config
from torchnerv.cli.trainer import note
from torchnerv.nn import PackedConv2d, pack_binary
from torchnerv.nn.binary import stored_bytes


def run(config: Config) -> None:
    checkpoint = Checkpoint.read(config["checkpoint"])
    output = output_file(config, {exported.SUFFIX: "a model"})
    packed = pack_binary(model := checkpoint.model(config["trust_checkpoint"]))
    entry = {key: value for key, value in checkpoint.contents[KEY].items() if key != "ranks"}
    kept = {name: entry["config"].get(name) for name in ("name", "model", "task", "loss", "data")}
    kept["data"] = {k: None if k in DATA_PATHS else v for k, v in (kept["data"] or {}).items()}
    output.parent.mkdir(parents=True, exist_ok=True)
    exported.write(output, entry | {"config": kept}, packed.state_dict())
    layers = sum(isinstance(module, PackedConv2d) for module in packed.modules())
    note(
        f"Wrote {output.stat().st_size:,} bytes to {output}, from a model of "
        f"{stored_bytes(model):,}, with {layers} layers packed.\n"
        f"Load it with torchnerv.load({str(output)!r})"
    )
