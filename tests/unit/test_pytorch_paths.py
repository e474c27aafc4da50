"""Names that PyTorch programs import besides the layers themselves."""

from types import SimpleNamespace

import numpy as np
import pytest

import lamina
from lamina import datasets, nn, transforms
from lamina.errors import UnsupportedError
from lamina.nn.layers import normalization
from lamina.utils.data import DataLoader


def test_nn_modules_has_the_layers_and_their_base_classes():
    from lamina.nn.modules.batchnorm import _BatchNorm
    from lamina.nn.modules.utils import _pair

    from lamina.nn.modules import Conv2d, Module

    assert (Conv2d, Module, nn.modules.linear.Identity) == (nn.Conv2d, nn.Module, nn.Identity)
    assert isinstance(nn.BatchNorm2d(2), _BatchNorm) and not isinstance(nn.InstanceNorm2d(2), _BatchNorm)
    assert isinstance(nn.ConvTranspose1d(1, 1, 1), nn.modules.conv._ConvNd)
    assert (_pair(3), _pair([1, 2])) == ((3, 3), (1, 2))


def test_sync_batch_norm_trains_only_on_one_rank(monkeypatch):
    x, layer = lamina.randn(4, 2, 3, 3), nn.SyncBatchNorm(2)
    assert lamina.equal(layer(x), nn.BatchNorm2d(2)(x))
    assert nn.SyncBatchNorm.convert_sync_batchnorm(layer) is layer
    monkeypatch.setattr(normalization, "get_process_group", lambda: SimpleNamespace(size=2))
    for call in lambda: layer(x), lambda: nn.SyncBatchNorm.convert_sync_batchnorm(layer):
        with pytest.raises(UnsupportedError, match="2 ranks"):
            call()
    assert layer.eval()(x).shape == x.shape


@pytest.mark.parametrize("channel_count", [1, 3])
def test_fake_data_depends_only_on_the_index(channel_count):
    data = datasets.FakeData(5, (channel_count, 4, 6), 3, transforms.ToTensor())
    images, labels = next(iter(DataLoader(data, 5)))
    assert images.shape == (5, channel_count, 4, 6) and set(labels.tolist()) <= {0, 1, 2} and len(list(data)) == 5
    shifted = datasets.FakeData(5, data.image_size, 3, transforms.ToTensor(), random_offset=2)
    np.testing.assert_array_equal(shifted[0][0], images[2])
    assert not lamina.equal(images[0], images[1])
