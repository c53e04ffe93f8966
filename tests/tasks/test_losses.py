"""What a task's loss is given, and which outputs and targets are refused."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning import Trainer
from torch import nn

from tests.helpers import QUIET
from torchnerv.errors import UserError
from torchnerv.tasks import Task

pytestmark = pytest.mark.filterwarnings("ignore")


def trained(loss, outputs, targets, **fields):
    """Return the loss of training on these outputs, and its gradient."""
    outputs = outputs.detach().requires_grad_()
    batch = {"inputs": outputs, "targets": targets} | fields
    value = Task(nn.Identity(), loss=loss).training_step(batch, 0)
    return value.detach(), torch.autograd.grad(value, outputs)[0]


def expected(loss, outputs):
    value = loss(outputs := outputs.detach().requires_grad_())
    return value.detach(), torch.autograd.grad(value, outputs)[0]


def validated(loss, *batches):
    task = Task(nn.Identity(), loss=loss)
    return Trainer(**QUIET).validate(task, iter(batches), verbose=False)[0]


def emphasised(outputs, targets):
    error = outputs - targets
    return (error[1:] - 0.95 * error[:-1]).square().mean()


def spectral(outputs, targets):
    window = torch.hann_window(8)
    spectra = [
        x[..., 0].t().stft(8, window=window, return_complex=True) for x in (outputs, targets)
    ]
    return (spectra[0].abs() - spectra[1].abs()).abs().mean()


def squared(outputs, targets):
    return ((outputs - targets) ** 2).mean()


@pytest.mark.parametrize("loss", [emphasised, spectral, torch.compile(emphasised, backend="eager")])
@pytest.mark.parametrize("fields", [{}, {"lengths": torch.tensor([12] * 3)}], ids=["bare", "full"])
def test_an_own_loss_gets_time_and_lanes(loss, fields):
    x, y = torch.randn(2, 12, 3, 1)
    torch.testing.assert_close(trained(loss, x, y, **fields), expected(lambda x: loss(x, y), x))
    scores = validated(loss, {"inputs": x, "targets": y} | fields)
    assert scores == pytest.approx({"val/loss": loss(x, y).item()})


@pytest.mark.parametrize("loss", [emphasised, spectral])
def test_an_own_loss_never_sees_padding(loss):
    (x, y), lengths = torch.randn(2, 12, 5, 1), [12, 7, 0, 7, 9]
    padding = torch.arange(12)[:, None] >= torch.tensor(lengths)
    x[padding] = y[padding] = torch.nan

    def by_sequence(x):
        return sum(n * loss(x[:n, [b]], y[:n, [b]]) for b, n in enumerate(lengths) if n) / 35

    lengths_given = {"lengths": torch.tensor(lengths)}
    torch.testing.assert_close(trained(loss, x, y, **lengths_given), expected(by_sequence, x))
    scores = validated(loss, {"inputs": x, "targets": y} | lengths_given)
    assert scores["val/loss"] == pytest.approx(by_sequence(x).item())


@pytest.mark.parametrize("loss", [emphasised, spectral])
def test_a_stretch_too_short_for_the_loss_goes_on_with_zeros(loss):
    x, y = torch.randn(2, 12, 2, 1)
    first = (torch.arange(12) == 0).view(12, 1, 1)

    def extended(x):
        return (12 * loss(x[:, :1], y[:, :1]) + loss(x[:, 1:] * first, y[:, 1:] * first)) / 13

    found = trained(loss, x, y, lengths=torch.tensor([12, 1]))
    torch.testing.assert_close(found, expected(extended, x))


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.sampled_from([(6,), (6, 3), (6, 3, 1), (6, 3, 2)]), st.integers(0, 999), st.booleans())
def test_an_own_mean_is_the_mean_of_what_counts(shape, seed, with_lengths):
    torch.manual_seed(seed)
    (x, y), mask = torch.randn(2, 6, 3, 2, dtype=torch.float64), torch.rand(shape) < 0.7
    fields, counts = {"mask": mask}, mask.view(*shape, *[1] * (3 - len(shape))).expand_as(x)
    if with_lengths and len(shape) > 1:
        fields["lengths"] = torch.randint(7, [3])
        counts = counts & (torch.arange(6)[:, None] < fields["lengths"])[..., None]
    right = expected(lambda x: ((x - y)[counts] ** 2).sum() / max(1, counts.sum()), x)
    for loss in (squared, nn.MSELoss(), F.mse_loss):
        torch.testing.assert_close(trained(loss, x, y, **fields), right)


def test_an_own_loss_gets_the_fields_that_it_names():
    (x, y, weights), gains = torch.rand(3, 4, 3, 1), torch.rand(3, 1)
    fields = {"lengths": torch.tensor([2, 4, 2]), "weights": weights, "gains": gains}
    real = torch.arange(4)[:, None] < fields["lengths"]

    def weighted(outputs, targets, weights=1, gains=1):
        return (weights * gains * (outputs - targets)).mean()

    right = expected(lambda x: (weights * gains * (x - y))[real].mean(), x)
    torch.testing.assert_close(trained(weighted, x, y, **fields), right)

    def by_mask(outputs, targets, mask):
        return (outputs - targets).square().sum() / targets[mask].square().sum()

    def by_lengths(outputs, targets, lengths):
        return by_mask(outputs, targets, torch.arange(4)[:, None] < lengths)

    right = expected(lambda x: (x - y)[real].square().sum() / y[real].square().sum(), x)
    x[~real] = torch.nan
    for loss in (by_mask, by_lengths):
        torch.testing.assert_close(trained(loss, x, y, **fields), right)


def test_an_own_loss_may_take_targets_of_another_layout():
    def ctc(outputs, targets, lengths):
        return F.ctc_loss(outputs.log_softmax(-1), targets, lengths, torch.tensor([2] * 3))

    x, y, lengths = torch.randn(6, 3, 4), torch.randint(1, 4, (3, 2)), torch.tensor([6, 4, 5])
    right = expected(lambda x: ctc(x, y, lengths), x)
    torch.testing.assert_close(trained(ctc, x, y, lengths=lengths), right)
    scores = validated(ctc, {"inputs": x, "targets": y, "lengths": lengths})
    assert scores == pytest.approx({"val/loss": right[0].item()})


@pytest.mark.parametrize("lanes", [1, 3, 4])
@pytest.mark.parametrize("short", [0, 2])
@pytest.mark.parametrize(
    ("loss", "ids"),
    [
        (lambda x, y: F.cross_entropy(x, y), True),
        (lambda x, y: -x.log_softmax(-1)[torch.arange(len(y)), y].view(len(y)).mean(), True),
        (lambda x, y: F.cross_entropy(x, y), False),
        (lambda x, y: -(y * F.log_softmax(x, dim=1)).mean(), False),
        (lambda x, y: ((x - y) ** 2).sum(1).mean(), False),
        (lambda x, y: -F.cosine_similarity(x, y).mean(), False),
    ],
)
def test_a_loss_that_needs_rows_is_told_how_to_get_them(loss, ids, lanes, short):
    x = torch.randn(5, lanes, 4)
    y = torch.randint(4, (5, lanes)) if ids else torch.rand(5, lanes, 4)
    lengths = torch.tensor([5] * (lanes - 1) + [5 - short])
    with pytest.raises(UserError, match=r"needs rows .* outputs.flatten\(0, 1\)"):
        trained(loss, x, y, lengths=lengths)
    real = torch.arange(5)[:, None] < lengths
    found = trained(lambda x, y: loss(x.flatten(0, 1), y.flatten(0, 1)), x, y, lengths=lengths)
    torch.testing.assert_close(found, expected(lambda x: loss(x[real], y[real]), x))


def test_a_loss_that_moves_its_axes_is_not_taken_for_one_of_rows():
    def loss(outputs, targets):
        return F.cross_entropy(outputs.transpose(1, 2), targets)

    x, y, lengths = torch.randn(4, 4, 4), torch.randint(4, (4, 4)), torch.tensor([4, 4, 2, 1])
    y[0, 0] = y[0, 3] = -100
    right = trained(None, x, y, lengths=lengths)
    torch.testing.assert_close(trained(loss, x, y, lengths=lengths), right)


def test_an_own_losss_other_errors_stay_its_own():
    with pytest.raises(KeyError, match="mine"):
        trained(lambda x, y: {}["mine"], *torch.randn(2, 4, 3, 1), lengths=torch.tensor([1, 2, 3]))


@pytest.mark.parametrize("rows", [(6,), (3, 3), (6, 1), (6, 2)], ids=str)
@pytest.mark.parametrize(
    ("loss", "plain"),
    [
        (nn.MSELoss(), F.mse_loss),
        (F.l1_loss, F.l1_loss),
        (partial(F.huber_loss, delta=0.1), partial(F.huber_loss, delta=0.1)),
        (nn.BCEWithLogitsLoss(), F.binary_cross_entropy_with_logits),
        (squared, F.mse_loss),
        (lambda x, y: F.mse_loss(x, y), F.mse_loss),
        (lambda x, y: F.binary_cross_entropy_with_logits(x, y), F.binary_cross_entropy_with_logits),
        (lambda x, y: squared(x.squeeze(-1), y), F.mse_loss),
    ],
)
def test_a_last_axis_of_one_is_matched(loss, plain, rows):
    x, y = torch.randn(*rows, 1), torch.rand(rows)
    right = expected(lambda x: plain(x[..., 0], y), x)
    torch.testing.assert_close(trained(loss, x, y), right)
    if len(rows) == 1:
        torch.testing.assert_close(trained(loss, x[..., 0], y[..., None])[0], right[0])
        scores = validated(loss, {"inputs": x, "targets": y})
        assert scores == pytest.approx({"val/loss": right[0].item()})


def test_a_scripted_loss_needs_matching_shapes():
    loss, (x, y) = torch.jit.script(nn.MSELoss()), torch.randn(2, 6, 1)
    torch.testing.assert_close(trained(loss, x, y), expected(lambda x: F.mse_loss(x, y), x))
    with pytest.raises(UserError, match="give them one shape"):
        trained(loss, x, y[:, 0])


def test_integers_are_values_to_a_regression_and_have_no_accuracy():
    x, y = torch.randn(6, 1), torch.tensor([0, 3, -100, 1, 0, 2])
    right = expected(lambda x: F.mse_loss(x[:, 0], y.float()), x)
    torch.testing.assert_close(trained(nn.MSELoss(), x, y), right)
    for loss in (nn.MSELoss(), squared):
        scores = validated(loss, {"inputs": x, "targets": y})
        assert scores == pytest.approx({"val/loss": right[0].item()})


@pytest.mark.parametrize(
    ("loss", "outputs", "targets"),
    [
        (nn.MSELoss(), [3, 3], torch.ones(3)),
        (nn.L1Loss(), [4, 1], torch.ones(4, 3)),
        (F.mse_loss, [4, 2, 1], torch.ones(2, 4, 1)),
        (None, [4, 2, 3], torch.ones(2, 4).long()),
        (None, [4, 3], torch.ones(4)),
    ],
)
def test_other_shapes_are_refused(loss, outputs, targets):
    with pytest.raises(UserError, match="needs targets of"):
        trained(loss, torch.randn(outputs), targets)


@pytest.mark.parametrize("loss", [None, nn.CrossEntropyLoss(), F.cross_entropy])
@pytest.mark.parametrize(
    ("outputs", "targets"),
    [([4, 1], [4, 1]), ([4, 1], [4]), ([4], [4]), ([4, 2, 1], [4, 2]), ([9, 2], [9, 2])],
)
def test_cross_entropy_refuses_a_regression(loss, outputs, targets):
    x, y = torch.randn(outputs), torch.rand(targets) - int(outputs[-1] == 2)
    with pytest.raises(UserError, match="Choose the task's `loss`"):
        trained(loss, x, y)
    with pytest.raises(UserError, match="Choose the task's `loss`"):
        validated(loss, {"inputs": x, "targets": y})


def test_cross_entropy_takes_probabilities_and_if_chosen_any_weights():
    x, y = torch.rand(2, 5, 3)
    for loss, targets in [(None, y.softmax(1)), (nn.CrossEntropyLoss(), y + 1)]:
        torch.testing.assert_close(trained(loss, x, targets)[0], F.cross_entropy(x, targets))
    with pytest.raises(UserError, match="do not sum to 1"):
        trained(None, x, y + 1)


@pytest.mark.parametrize(
    "loss",
    [
        F.cross_entropy,
        partial(F.cross_entropy, weight=torch.tensor([1.0, 5, 9])),
        nn.CrossEntropyLoss(reduction="sum"),
        lambda x, y: F.cross_entropy(x, y),
    ],
)
def test_validation_does_not_depend_on_the_batches(loss):
    x, y = torch.randn(7, 3), torch.tensor([0, -100, 2, 1, 1, -100, 0])
    parts = [{"inputs": x[rows], "targets": y[rows]} for rows in (slice(2), slice(2, 7), [5])]
    mean = loss(x, y) / (5 if getattr(loss, "reduction", None) == "sum" else 1)
    right = {"val/loss": mean.item(), "val/accuracy": (x.argmax(1) == y).sum().item() / 5}
    assert validated(loss, *parts) == pytest.approx(right)


@pytest.mark.parametrize(
    ("width", "loss"),
    [
        (2, lambda x, y: ((x[:, :1] - y) ** 2 / x[:, 1:].exp()).mean()),
        (1, lambda x, y: (torch.maximum(x, y) - torch.minimum(x, y)).mean()),
        (1, lambda x, y: torch.where(y > 2, x, -x).mean()),
        (1, lambda x, y: -torch.distributions.Poisson(x.exp()).log_prob(y).mean()),
    ],
)
def test_no_own_loss_pairs_each_row_with_all_others(width, loss):
    x, y = torch.randn(6, width), torch.arange(6.0)
    torch.testing.assert_close(trained(loss, x, y), expected(lambda x: loss(x, y[:, None]), x))


def test_a_column_of_the_outputs_is_matched_or_else_refused():
    x, y = torch.randn(6, 2), torch.randn(6, 1)
    right = expected(lambda x: squared(x[:, :1], y), x)
    torch.testing.assert_close(trained(lambda x, y: squared(x[:, 0], y), x, y), right)
    with pytest.raises(UserError, match="each row with all the others"):
        trained(lambda x, y: squared(x[:, 0], y) + squared(x[:, 1:], y), x, y)


def test_a_loss_that_indexes_lanes_for_features_is_refused_but_not_one_of_each_lane():
    (x, y), lengths = torch.randn(2, 5, 3, 2), torch.tensor([5] * 3)
    with pytest.raises(UserError, match="needs rows"):
        trained(lambda x, y: squared(x[:, 0] * x[:, 1].exp(), y[:, 0]), x, y, lengths=lengths)

    def by_lane(x, y):
        return sum(emphasised(x[:, lane], y[:, lane]) for lane in range(x.shape[1])) / x.shape[1]

    right = expected(lambda x: emphasised(x, y), x)
    torch.testing.assert_close(trained(by_lane, x, y, lengths=lengths), right)


@pytest.mark.parametrize("outputs", [[4], [4, 1]])
def test_cross_entropy_refuses_labels_for_one_output(outputs):
    with pytest.raises(UserError, match="BCEWithLogitsLoss"):
        trained(None, torch.randn(outputs), torch.tensor([0, 1, 1, 0]))


def test_complex_targets_stay_complex():
    def distance(x, y):
        return (x - y).abs().mean()

    x, y = torch.randn(2, 6, 3, dtype=torch.complex64)
    torch.testing.assert_close(trained(distance, x, y), expected(lambda x: distance(x, y), x))
    scores = validated(distance, {"inputs": x, "targets": y})
    assert scores == pytest.approx({"val/loss": distance(x, y).item()})
