import pytest
import torch

from torchnerv.models import CharRNN
from torchnerv.models.sampling import sample
from torchnerv.models.vocabulary import Vocabulary

ABC = Vocabulary("abc")


def test_temperature_zero_follows_the_model_over_the_whole_text():
    model = CharRNN(3, 16, init_range=2.0).eval()
    text = "ab" + "".join(sample(model, ABC, "ab", 30, temperature=0))
    logits, _ = model(ABC.encode(text)[:, None])
    assert ABC.decode(logits[1:-1, 0].argmax(-1)) == text[2:]
    assert len(set(text[2:])) > 1


@pytest.mark.parametrize("temperature", [1, 0.5])
def test_frequencies_and_spare_ids(temperature):
    model, odds = CharRNN(4, 2).eval(), torch.tensor([1.0, 2.0, 4.0, 1000.0])
    model.output.weight.data.zero_()
    model.output.bias.data = odds.log()
    text = "".join(sample(model, ABC, length=3000, temperature=temperature, seed=0))
    expected = odds[:3] ** (1 / temperature)
    shares = [text.count(character) / 3000 for character in "abc"]
    assert shares == pytest.approx((expected / expected.sum()).tolist(), abs=0.03)
