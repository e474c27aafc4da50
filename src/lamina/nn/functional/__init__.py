"""The layers as functions, with PyTorch's names and arguments."""

from typing import TYPE_CHECKING

from lamina.nn.functional.activations import dropout as dropout
from lamina.nn.functional.activations import dropout1d as dropout1d
from lamina.nn.functional.activations import dropout2d as dropout2d
from lamina.nn.functional.activations import elu as elu
from lamina.nn.functional.activations import gelu as gelu
from lamina.nn.functional.activations import hardsigmoid as hardsigmoid
from lamina.nn.functional.activations import hardswish as hardswish
from lamina.nn.functional.activations import hardtanh as hardtanh
from lamina.nn.functional.activations import leaky_relu as leaky_relu
from lamina.nn.functional.activations import log_softmax as log_softmax
from lamina.nn.functional.activations import logsigmoid as logsigmoid
from lamina.nn.functional.activations import mish as mish
from lamina.nn.functional.activations import prelu as prelu
from lamina.nn.functional.activations import relu as relu
from lamina.nn.functional.activations import relu6 as relu6
from lamina.nn.functional.activations import relu_ as relu_
from lamina.nn.functional.activations import selu as selu
from lamina.nn.functional.activations import sigmoid as sigmoid
from lamina.nn.functional.activations import silu as silu
from lamina.nn.functional.activations import softmax as softmax
from lamina.nn.functional.activations import softplus as softplus
from lamina.nn.functional.activations import tanh as tanh
from lamina.nn.functional.convolution import conv1d as conv1d
from lamina.nn.functional.convolution import conv2d as conv2d
from lamina.nn.functional.convolution import conv_transpose1d as conv_transpose1d
from lamina.nn.functional.convolution import conv_transpose2d as conv_transpose2d
from lamina.nn.functional.convolution import coord_conv2d as coord_conv2d
from lamina.nn.functional.convolution import embedding as embedding
from lamina.nn.functional.convolution import fold as fold
from lamina.nn.functional.convolution import linear as linear
from lamina.nn.functional.convolution import unfold as unfold
from lamina.nn.functional.grid_sampling import affine_grid as affine_grid
from lamina.nn.functional.grid_sampling import grid_sample as grid_sample
from lamina.nn.functional.losses import binary_cross_entropy as binary_cross_entropy
from lamina.nn.functional.losses import binary_cross_entropy_with_logits as binary_cross_entropy_with_logits
from lamina.nn.functional.losses import cross_entropy as cross_entropy
from lamina.nn.functional.losses import huber_loss as huber_loss
from lamina.nn.functional.losses import kl_div as kl_div
from lamina.nn.functional.losses import l1_loss as l1_loss
from lamina.nn.functional.losses import mse_loss as mse_loss
from lamina.nn.functional.losses import nll_loss as nll_loss
from lamina.nn.functional.losses import one_hot as one_hot
from lamina.nn.functional.losses import smooth_l1_loss as smooth_l1_loss
from lamina.nn.functional.losses import triplet_margin_loss as triplet_margin_loss
from lamina.nn.functional.normalization import batch_norm as batch_norm
from lamina.nn.functional.normalization import cosine_similarity as cosine_similarity
from lamina.nn.functional.normalization import group_norm as group_norm
from lamina.nn.functional.normalization import instance_norm as instance_norm
from lamina.nn.functional.normalization import layer_norm as layer_norm
from lamina.nn.functional.normalization import local_response_norm as local_response_norm
from lamina.nn.functional.normalization import normalize as normalize
from lamina.nn.functional.normalization import pairwise_distance as pairwise_distance
from lamina.nn.functional.pooling import adaptive_avg_pool1d as adaptive_avg_pool1d
from lamina.nn.functional.pooling import adaptive_avg_pool2d as adaptive_avg_pool2d
from lamina.nn.functional.pooling import adaptive_max_pool1d as adaptive_max_pool1d
from lamina.nn.functional.pooling import adaptive_max_pool2d as adaptive_max_pool2d
from lamina.nn.functional.pooling import avg_pool1d as avg_pool1d
from lamina.nn.functional.pooling import avg_pool2d as avg_pool2d
from lamina.nn.functional.pooling import global_avg_pool2d as global_avg_pool2d
from lamina.nn.functional.pooling import global_max_pool2d as global_max_pool2d
from lamina.nn.functional.pooling import max_pool1d as max_pool1d
from lamina.nn.functional.pooling import max_pool2d as max_pool2d
from lamina.nn.functional.pooling import max_unpool1d as max_unpool1d
from lamina.nn.functional.pooling import max_unpool2d as max_unpool2d
from lamina.nn.functional.resizing import interpolate as interpolate
from lamina.nn.functional.resizing import pad as pad
from lamina.nn.functional.resizing import pixel_shuffle as pixel_shuffle
from lamina.nn.functional.resizing import pixel_unshuffle as pixel_unshuffle
from lamina.nn.functional.resizing import upsample as upsample

if not TYPE_CHECKING:  # type checkers read the imports, and cannot evaluate this
    __all__ = [name for name, value in globals().items() if callable(value)]
