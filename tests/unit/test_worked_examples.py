"""Examples from lecture notes on convolutional networks."""

import lamina
from lamina.nn import functional as F


def test_max_pooling_of_a_4_by_4_grid_and_its_gradient():
    grid = lamina.Tensor([[[1, 1, 2, 4], [5, 6, 7, 8], [3, 2, 1, 0], [1, 2, 3, 4]]]).requires_grad_()
    pooled = F.max_pool2d(grid, 2)
    pooled.sum().backward()
    assert pooled.tolist() == [[[6, 8], [3, 4]]]
    assert grid.grad[0].nonzero().tolist() == [[1, 1], [1, 3], [2, 0], [3, 3]]


def test_three_padded_kernels_of_27_weights_give_3_by_6_by_6():
    kernels = lamina.ones(3, 1, 3, 3)
    output = F.conv2d(lamina.ones(1, 6, 6), kernels, padding=1)
    assert (output.shape, kernels.numel()) == ((3, 6, 6), 27)
    assert output[0, :2, :2].tolist() == [[4, 6], [6, 9]]


def test_a_convolution_is_a_dense_layer_whose_6561_weights_repeat_9():
    kernel = lamina.arange(1.0, 10).view(1, 1, 3, 3)
    dense = F.conv2d(lamina.eye(81).view(81, 1, 9, 9), kernel, padding=1).flatten(1)
    assert (dense.numel(), len(dense[dense.abs() > 0.5].round().unique())) == (6561, 9)


def test_a_convolution_is_im2col_and_a_matrix_product():
    lamina.manual_seed(0)
    images, kernels = lamina.randn(2, 3, 5, 7), lamina.randn(4, 3, 3, 3)
    product = kernels.flatten(1) @ F.unfold(images, 3)
    assert product.view(2, 4, 3, 5).allclose(F.conv2d(images, kernels), atol=1e-4)


def test_same_padding_with_a_stride_puts_the_odd_pixel_last():
    counts = F.conv2d(lamina.ones(1, 4, 5), lamina.ones(1, 1, 3, 2), stride=2, padding="same")
    assert counts.tolist() == [[[6, 6, 3], [4, 4, 2]]]
    assert F.conv1d(lamina.ones(1, 8), lamina.ones(1, 1, 1), stride=3, padding="same").shape == (1, 3)
