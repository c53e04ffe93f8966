import pytest
import torch
import torch.nn.functional as F

from torchnerv.nn import ImageInput


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("options", "size"), [({"crop": 3}, (3, 3)), ({"pad": 1}, (4, 5))])
def test_training_draws_every_crop_and_flip_and_evaluation_none(device, options, size):
    image = torch.arange(1, 41, dtype=torch.uint8, device=device).view(2, 4, 5)
    layer = ImageInput(2, flip=True, **options).to(device)
    layer.normalize.set(mean := torch.tensor([1.0, 2.0]), std := torch.tensor([2.0, 4.0]))
    whole = (F.pad(image, [layer.pad] * 4).cpu() - mean[:, None, None]) / std[:, None, None]
    crops = whole.unfold(1, size[0], 1).unfold(2, size[1], 1).movedim(0, 2)

    def distinct(images):
        return {tuple(row) for row in images.flatten(1).tolist()}

    drawn, every = layer(image.expand(400, -1, -1, -1)), crops.flatten(0, 1)
    assert distinct(drawn) == distinct(every) | distinct(every.flip(-1))
    assert drawn.is_contiguous(memory_format=torch.channels_last)
    centre = crops[(len(crops) - 1) // 2, 1]
    assert torch.equal(layer.eval()(image[None])[0].cpu(), centre)


def test_images_that_do_not_fit():
    with pytest.raises(ValueError, match=r"must be \[B, 3, H, W\]"):
        ImageInput(3)(torch.zeros(1, 8, 8, 3))
    with pytest.raises(ValueError, match="crop=9 is larger"):
        ImageInput(3, 9)(torch.zeros(1, 3, 8, 8))
