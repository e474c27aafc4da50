"""The names of the core that `lamina` exports."""

# mypy: implicit-reexport
# ruff: noqa: F401
from math import e, inf, nan, pi

from numpy import finfo, iinfo

from lamina.core.creation import (
    BoolTensor,
    ByteTensor,
    DoubleTensor,
    FloatTensor,
    IntTensor,
    LongTensor,
    arange,
    as_tensor,
    empty,
    empty_like,
    eye,
    from_dlpack,
    from_numpy,
    full,
    full_like,
    get_rng_state,
    linspace,
    multinomial,
    normal,
    ones,
    ones_like,
    rand,
    rand_like,
    randint,
    randint_like,
    randn,
    randn_like,
    randperm,
    tensor,
    zeros,
    zeros_like,
)
from lamina.core.devices import channels_last, contiguous_format, device, preserve_format
from lamina.core.dtypes import bfloat16, dtype, float16, float32, float64, int8, int16, int32, int64, uint8
from lamina.core.functions import (
    broadcast_tensors,
    cat,
    cdist,
    compile,
    concat,
    concatenate,
    einsum,
    get_default_device,
    get_default_dtype,
    hstack,
    is_tensor,
    isin,
    meshgrid,
    set_default_device,
    set_default_dtype,
    set_float32_matmul_precision,
    stack,
    std_mean,
    var_mean,
    vstack,
    where,
)
from lamina.core.generator import (
    Generator,
    default_generator,
    initial_seed,
    manual_seed,
    seed,
    set_rng_state,
    use_deterministic_algorithms,
)
from lamina.core.grad_mode import (
    autocast,
    enable_grad,
    inference_mode,
    is_autocast_enabled,
    is_grad_enabled,
    no_grad,
    set_grad_enabled,
)
from lamina.core.scheduler import synchronize
from lamina.core.tensor_protocol import Size
from lamina.core.tensors import Tensor, _to_function
from lamina.core.tensors.printing import set_printoptions

bool, short, int, long, half, float, double = dtype("bool"), int16, int32, int64, float16, float32, float64


# Tensor methods as functions: `lamina.sum(x, 1)` is `x.sum(1)`.

# Shapes
clone = _to_function(Tensor.clone)
numel = _to_function(Tensor.numel)
is_floating_point = _to_function(Tensor.is_floating_point)
reshape = _to_function(Tensor.reshape)
flatten = _to_function(Tensor.flatten)
ravel = _to_function(Tensor.ravel)
unflatten = _to_function(Tensor.unflatten)
squeeze = _to_function(Tensor.squeeze)
unsqueeze = _to_function(Tensor.unsqueeze)
permute = _to_function(Tensor.permute)
swapaxes = transpose = _to_function(Tensor.transpose)
movedim = _to_function(Tensor.movedim)
t = _to_function(Tensor.t)
broadcast_to = _to_function(Tensor.expand)
tile = _to_function(Tensor.tile)
repeat_interleave = _to_function(Tensor.repeat_interleave)
flip = _to_function(Tensor.flip)
fliplr = _to_function(Tensor.fliplr)
flipud = _to_function(Tensor.flipud)
rot90 = _to_function(Tensor.rot90)
roll = _to_function(Tensor.roll)
narrow = _to_function(Tensor.narrow)
select = _to_function(Tensor.select)
split = _to_function(Tensor.split)
chunk = _to_function(Tensor.chunk)
unbind = _to_function(Tensor.unbind)

# Arithmetic
add = _to_function(Tensor.add)
subtract = sub = _to_function(Tensor.sub)
mul = _to_function(Tensor.mul)
multiply = _to_function(Tensor.multiply)
divide = true_divide = div = _to_function(Tensor.div)
floor_divide = _to_function(Tensor.floor_divide)
remainder = _to_function(Tensor.remainder)
fmod = _to_function(Tensor.fmod)
diff = _to_function(Tensor.diff)
pow = _to_function(Tensor.pow)
neg = _to_function(Tensor.neg)
abs = _to_function(Tensor.abs)
sign = _to_function(Tensor.sign)
square = _to_function(Tensor.square)
sqrt = _to_function(Tensor.sqrt)
rsqrt = _to_function(Tensor.rsqrt)
reciprocal = _to_function(Tensor.reciprocal)
exp = _to_function(Tensor.exp)
expm1 = _to_function(Tensor.expm1)
log = _to_function(Tensor.log)
log1p = _to_function(Tensor.log1p)
log2 = _to_function(Tensor.log2)
log10 = _to_function(Tensor.log10)
sin = _to_function(Tensor.sin)
cos = _to_function(Tensor.cos)
tan = _to_function(Tensor.tan)
erf = _to_function(Tensor.erf)
erfinv = _to_function(Tensor.erfinv)
floor = _to_function(Tensor.floor)
ceil = _to_function(Tensor.ceil)
trunc = _to_function(Tensor.trunc)
round = _to_function(Tensor.round)
relu = _to_function(Tensor.relu)
sigmoid = _to_function(Tensor.sigmoid)
tanh = _to_function(Tensor.tanh)
clip = clamp = _to_function(Tensor.clamp)
clamp_min = _to_function(Tensor.clamp_min)
clamp_max = _to_function(Tensor.clamp_max)
maximum = _to_function(Tensor.maximum)
minimum = _to_function(Tensor.minimum)
lerp = _to_function(Tensor.lerp)
addcmul = _to_function(Tensor.addcmul)
addcdiv = _to_function(Tensor.addcdiv)
nan_to_num = _to_function(Tensor.nan_to_num)
bernoulli = _to_function(Tensor.bernoulli)

# Comparisons
eq = _to_function(Tensor.eq)
ne = _to_function(Tensor.ne)
lt = _to_function(Tensor.lt)
le = _to_function(Tensor.le)
gt = _to_function(Tensor.gt)
ge = _to_function(Tensor.ge)
equal = _to_function(Tensor.equal)
isclose = _to_function(Tensor.isclose)
allclose = _to_function(Tensor.allclose)
isnan = _to_function(Tensor.isnan)
isinf = _to_function(Tensor.isinf)
isfinite = _to_function(Tensor.isfinite)
logical_not = _to_function(Tensor.logical_not)
logical_and = _to_function(Tensor.logical_and)
logical_or = _to_function(Tensor.logical_or)
logical_xor = _to_function(Tensor.logical_xor)

# Matrix products
matmul = _to_function(Tensor.matmul)
dot = _to_function(Tensor.dot)
mv = _to_function(Tensor.mv)
mm = _to_function(Tensor.mm)
bmm = _to_function(Tensor.bmm)
outer = _to_function(Tensor.outer)
baddbmm = _to_function(Tensor.baddbmm)
addmm = _to_function(Tensor.addmm)

# Indexing
index_select = _to_function(Tensor.index_select)
take_along_dim = _to_function(Tensor.take_along_dim)
index_fill = _to_function(Tensor.index_fill)
gather = _to_function(Tensor.gather)
scatter = _to_function(Tensor.scatter)
scatter_add = _to_function(Tensor.scatter_add)
index_add = _to_function(Tensor.index_add)
masked_fill = _to_function(Tensor.masked_fill)
masked_select = _to_function(Tensor.masked_select)
nonzero = _to_function(Tensor.nonzero)
diag = _to_function(Tensor.diag)
diagonal = _to_function(Tensor.diagonal)
trace = _to_function(Tensor.trace)
tril = _to_function(Tensor.tril)
triu = _to_function(Tensor.triu)

# Reductions
sum = _to_function(Tensor.sum)
mean = _to_function(Tensor.mean)
prod = _to_function(Tensor.prod)
cumprod = _to_function(Tensor.cumprod)
cumsum = _to_function(Tensor.cumsum)
var = _to_function(Tensor.var)
std = _to_function(Tensor.std)
amax = _to_function(Tensor.amax)
amin = _to_function(Tensor.amin)
any = _to_function(Tensor.any)
all = _to_function(Tensor.all)
count_nonzero = _to_function(Tensor.count_nonzero)
norm = _to_function(Tensor.norm)
logsumexp = _to_function(Tensor.logsumexp)
softmax = _to_function(Tensor.softmax)
log_softmax = _to_function(Tensor.log_softmax)

# Sorting
max = _to_function(Tensor.max)
min = _to_function(Tensor.min)
argmax = _to_function(Tensor.argmax)
argmin = _to_function(Tensor.argmin)
sort = _to_function(Tensor.sort)
argsort = _to_function(Tensor.argsort)
topk = _to_function(Tensor.topk)
median = _to_function(Tensor.median)
kthvalue = _to_function(Tensor.kthvalue)
quantile = _to_function(Tensor.quantile)
unique = _to_function(Tensor.unique)
bincount = _to_function(Tensor.bincount)
