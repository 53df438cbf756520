"""The operators, by name."""

from tvmops.ops.addmm import ADDMM
from tvmops.ops.attention import ATTENTION
from tvmops.ops.batch_dot import BATCH_DOT
from tvmops.ops.batchnorm import BATCHNORM
from tvmops.ops.conv2d import CONV2D
from tvmops.ops.conv2d_gradients import CONV2D_DGRAD, CONV2D_WGRAD
from tvmops.ops.cross_entropy import CROSS_ENTROPY
from tvmops.ops.dense import DENSE
from tvmops.ops.dot import DOT
from tvmops.ops.elementwise import ADD, COPY, MUL
from tvmops.ops.groupnorm import GROUPNORM
from tvmops.ops.layernorm import LAYERNORM
from tvmops.ops.log_softmax import LOG_SOFTMAX
from tvmops.ops.operator import Operator
from tvmops.ops.rmsnorm import RMSNORM
from tvmops.ops.softmax import SOFTMAX
from tvmops.ops.sum import MEAN, SUM

BUILT_IN: dict[str, Operator] = {
    operator.name: operator
    for operator in [
        DOT,
        BATCH_DOT,
        DENSE,
        ADDMM,
        CONV2D,
        CONV2D_DGRAD,
        CONV2D_WGRAD,
        ATTENTION,
        SOFTMAX,
        LOG_SOFTMAX,
        LAYERNORM,
        RMSNORM,
        GROUPNORM,
        BATCHNORM,
        CROSS_ENTROPY,
        ADD,
        MUL,
        COPY,
        SUM,
        MEAN,
    ]
}
#: With those that users define, which hide ours of the same name.
OPERATORS = dict(BUILT_IN)
