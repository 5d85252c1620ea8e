"""Operators: each file holds a plain-PyTorch reference, the choice of back end and an autograd Function."""

from maskedrl.ops import backend
from maskedrl.ops.attention import attention
from maskedrl.ops.conv1d import masked_conv1d, packed_conv1d, packed_linear
from maskedrl.ops.conv_spec import ConvSpec
from maskedrl.ops.dropout import Dropout
from maskedrl.ops.dropout_add_norm import dropout_add_norm
from maskedrl.ops.expand import expand
from maskedrl.ops.group_norm_mish import group_norm_mish
from maskedrl.ops.linear import linear
from maskedrl.ops.nearest_code import nearest_code

__all__ = [
    "ConvSpec",
    "Dropout",
    "attention",
    "backend",
    "dropout_add_norm",
    "expand",
    "group_norm_mish",
    "linear",
    "masked_conv1d",
    "nearest_code",
    "packed_conv1d",
    "packed_linear",
]
