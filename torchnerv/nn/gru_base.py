"""The options that `GRU` and `GRUCell` have beyond those of the other recurrent modules."""

from torchnerv.nn.recurrent.parameters import GATES, Bias, Recurrent
from torchnerv.ops.rnn import stored_programs  # noqa: F401 (it registers an operator)


class GRUBase(Recurrent):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: Bias,
        bias_gates: str,
        reset_after: bool,
        backend: str,
    ) -> None:
        super().__init__("GRU", input_size, hidden_size, bias, backend)
        if not set(bias_gates) <= set(GATES) or len(set(bias_gates)) < len(bias_gates):
            raise ValueError(
                f'bias_gates names each of "r", "z" and "n" at most once, got {bias_gates!r}'
            )
        self.bias_gates = "".join(gate for gate in GATES if gate in bias_gates)
        self.reset_after = bool(reset_after)
