"""Calls with edge-case arguments, as source text for both lamina and PyTorch, and a child process that runs them.

python tests/edge_cases.py LIBRARY CALLS_FILE RESULTS_FILE
"""

import faulthandler
import importlib
import itertools
import math
import os
import pickle
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

HAS_MEMORY_LIMIT = sys.platform == "linux"  # Elsewhere RLIMIT_AS is not enforced, and huge calls would swap.
MEMORY_HEADROOM_BYTES = 3 << 30
CALL_TIMEOUT_SECONDS = 120  # ends a call that hangs

# `f(*shape)` is float32 and needs a gradient, `p` is that from 0 to 1, `d` float64, `i` int64, `u` uint8 and `b` bool.
# `n(values)` is a tensor of those values.
TENSORS = ["f()", "f(0)", "f(1)", "f(3)", "f(0,3)", "f(3,0)", "f(3,3)", "f(2,0,3)", "i(3,3)", "u(3,3)", "b(3,3)"]
TENSORS += ["i(0,3)", "d(3,3)", "n([[nan,inf,-inf],[0.,-0.,1e38],[-1e38,1e-30,-1.]])"]
IMAGES = ["f(2,4,6,6)", "f(0,4,6,6)", "f(2,0,6,6)", "f(2,4,0,6)", "f(2,4,6,0)", "f(1,4,1,1)", "f(4,6,6)", "f(4,6)"]
IMAGES += ["f()", "f(1,2,4,6,6)", "i(2,4,6,6)", "u(2,4,6,6)", "b(2,4,6,6)", "d(2,4,6,6)", "f(2,6,6,4).permute(0,3,1,2)"]
IMAGES += ["f(1,4,1,6).expand(2,4,6,6)", "f(0,4,6)", "f(2,4,0)", "f(2,4,6)"]
SIZES = ["-1", "0", "1", "7", "100", "2**31", "2**32+1", "2**62", "2**64+1", "1.5", "(1,2**31)", "(1,2,3)"]
INDICES = ["n([0,2])", "n([3,0])", "n([-1,0])", "n([-4,0])", "n([2**32,0])", "n([-2**63,0])", "n([0.,1.])", "i(0)"]
INDICES += ["n([True,False])", "n([2,1]).byte()", "n([2,1]).int()", "n([-100,-100])", "n([[0],[1]])", "n(1)"]
ARRAYS = ["A[::-1,:,::-1]", "A.T.copy().T", "A[:,:,::2]", "A.astype('>f4')", "A.astype('>f8')", "A.astype('>i2')"]
ARRAYS += ["np.broadcast_to(A[:1],A.shape)", "np.frombuffer(b'.'+A.tobytes(),'f4',offset=1).reshape(A.shape)", "A[:0]"]
ARRAYS += ["A.astype('f2')", "A.astype('u8')", "A.astype('c8')", "A.astype(object)", "A.astype(str)", "A>0", "A[0,0]"]

UNARY_METHODS = """abs all amax amin any argmax argmin argsort bincount ceil clone cos count_nonzero diag diagonal diff
erf exp expm1 flatten fliplr flipud floor isfinite isinf isnan item log log10 log1p log2 logical_not max mean median min
nan_to_num neg nonzero norm prod ravel reciprocal relu rot90 round rsqrt sigmoid sign sin sort sqrt square squeeze std
sum t tan tanh tolist trace tril triu trunc unbind unique var"""
AXIS_METHODS = """all amax amin any argmax argmin argsort count_nonzero cumsum flatten flip log_softmax logsumexp
max mean median min prod size softmax sort squeeze std sum unbind unsqueeze var"""
BINARY_METHODS = """add allclose bitwise_and bmm div dot eq equal expand_as floor_divide fmod ge isclose logical_and lt
masked_select matmul maximum minimum mm mul mv outer pow remainder reshape_as sub clone().add_ clone().copy_"""
SIZE_METHODS = """chunk({}) diag({}) diagonal({}) diff({}) expand({},3,3) kthvalue({}) narrow(0,{},1) narrow(0,1,{})
new_zeros({}) quantile({}) repeat({},1) repeat_interleave({}) reshape({},-1) roll({}) rot90({}) select(0,{}) split({})
tile({}) topk({}) transpose(0,{}) tril({}) triu({}) unflatten(0,({},-1)) unfold(0,{},1) unfold(0,1,{}) movedim(0,{})
__getitem__({}) __getitem__(slice({},None)) __getitem__(slice(0,3,{})) pow({}) mul({}) clamp({}) norm({})"""
FACTORIES = """zeros({}) ones({},2) rand({}) randn({}) arange({}) eye({}) linspace(0,1,{}) randperm({}) full((2,),{})"""
INDEXED = """f(3,3)[{}] f(3,3)[:,{}] f(0,3)[{}] f(3,3).index_select(0,{}) f(3).gather(0,{}) f(3).scatter(0,{},f(2))
f(3).scatter_add(0,{},f(2)) f(3).index_add(0,{},f(2)) F.embedding({},f(3,2)) F.one_hot({},3) F.one_hot({})
F.cross_entropy(f(2,3),{}) F.cross_entropy(f(2,3),{},p(3).detach()) F.cross_entropy(f(0,3),{}) F.nll_loss(f(2,3),{})
F.cross_entropy(f(2,0),{}) F.cross_entropy(f(3),{}) F.cross_entropy(f(2,3),{},label_smoothing=.1,reduction='none')
F.max_unpool1d(f(1,1,2),{}[None,None],1) {}.bincount()"""
LAYERS = """Conv2d(4,4,3) Conv2d(4,8,3,padding=1,groups=4) Conv2d(4,2,1,2)
Conv2d(4,2,3,padding=1,padding_mode='reflect') Conv1d(4,2,3) ConvTranspose2d(4,2,3,2) ConvTranspose1d(4,2,3)
Linear(6,2) MaxPool2d(2) MaxPool1d(2) AvgPool2d(2) MaxPool2d(3,2,1,return_indices=True) AvgPool1d(2)
AdaptiveAvgPool2d(1) AdaptiveAvgPool2d(4) AdaptiveAvgPool1d(4) AdaptiveMaxPool2d(4) AdaptiveMaxPool1d(1) BatchNorm2d(4)
BatchNorm2d(4).eval() BatchNorm1d(4) GroupNorm(2,4) InstanceNorm2d(4) InstanceNorm1d(4) LayerNorm(6)
LocalResponseNorm(3) Dropout(1.) Dropout1d(1.) Dropout2d(1.) Flatten() Unflatten(1,(2,2)) PixelShuffle(2)
PixelUnshuffle(2) Unfold(2) Fold(3,2) Upsample(scale_factor=2) Upsample(4,mode='area') Upsample(5,mode='bilinear')
Upsample(5,mode='bicubic') Upsample(5,mode='linear') ZeroPad2d(1) ZeroPad1d(-1) ConstantPad2d(1,2.5) ReflectionPad2d(1)
ReflectionPad1d(1) ReplicationPad2d(2) CircularPad2d(1) PReLU(4) Softmax(1) LogSoftmax(1) Embedding(3,2)"""
ACTIVATIONS = """ReLU ReLU6 SiLU Mish SELU Hardsigmoid Hardswish Sigmoid LogSigmoid Tanh LeakyReLU ELU Hardtanh GELU
Softplus PReLU"""
LOSSES = """MSELoss L1Loss SmoothL1Loss HuberLoss KLDivLoss BCELoss BCEWithLogitsLoss CrossEntropyLoss CosineSimilarity
PairwiseDistance"""
WINDOW_CALLS = """conv2d(X,f(8,4,3,3),None,{}) conv2d(X,f(8,4,3,3),None,1,{}) conv2d(X,f(8,4,3,3),None,1,0,{})
conv2d(X,f(8,4,1,1),None,1,0,{}) conv2d(X,f(8,4,3,3),None,{0},{0}) conv2d(X,f(8,4,3,3),None,1,{0},{0})
conv2d(X,f(4,1,3,3),None,{},0,1,4) conv2d(X,f(4,1,3,3),None,1,{0},{0},4) conv2d(X,f(8,4,3,3),groups={})
conv2d(X[:,:3],f(8,3,5,5),None,{},2) conv1d(X[0],f(2,6,3),None,{}) conv1d(X[0],f(2,6,3),None,1,{0},{0})
conv_transpose2d(X,f(4,2,3,3),None,{}) conv_transpose2d(X[...,:1,:1],f(4,2,3,3),None,{})
conv_transpose2d(X,f(4,2,3,3),None,1,{}) conv_transpose2d(X,f(4,2,3,3),None,2,0,{})
conv_transpose2d(X,f(4,2,3,3),None,1,{0},dilation={0}) conv_transpose2d(X,f(4,2,3,3),groups={}) max_pool2d(X,{})
max_pool2d(X,2,{}) max_pool2d(X,2,{},ceil_mode=True) max_pool2d(X,2,1,{}) max_pool2d(X,1,1,0,{}) avg_pool2d(X,{})
avg_pool2d(X,2,{}) avg_pool2d(X,2,{},ceil_mode=True) avg_pool2d(X,2,1,{}) adaptive_avg_pool2d(X[:1,:1],{})
adaptive_max_pool2d(X[:1,:1],{}) unfold(X,{}) unfold(X,2,{}) unfold(X,2,1,{0},{0}) unfold(X,2,1,0,{})
fold(f(1,4,1),2,2,1,0,{}) fold(f(1,4,1),{},2) interpolate(X[:1,:1],{}) interpolate(X[:1,:1],{},mode='bilinear')
interpolate(X[:1,:1,:1,:1],scale_factor={}) pad(X,({},0)) pad(X,({},0),'reflect') pad(X[0],({},0),'replicate')
pad(X[0],({},0),'circular') pixel_shuffle(X,{}) pixel_unshuffle(X,{}) group_norm(X,{}) layer_norm(X,{}) softplus(X,{})
hardtanh(X,{},8) one_hot(n([0]),{}) smooth_l1_loss(X,-X,beta={}) normalize(X,dim={})"""
WEIGHTS = """conv2d(X,f(0,4,3,3)) conv2d(X,f(2,4,0,3)) conv2d(X[:,:0],f(2,0,3,3)) conv2d(X,f(2,4,3,3),f(3))
conv2d(X,f(2,4,3,3),f(1)) conv2d(X,f(2,4,3,3),f(2,1)) conv2d(X,d(2,4,3,3)) conv2d(X,i(2,4,3,3))
conv2d(X,f(2,4,3,3),d(2)) conv2d(X,f(3,2,3,3),groups=2) conv2d(X,A) conv_transpose2d(X,f(3,2,3,3))
conv_transpose2d(X,f(4,0,3,3)) linear(X,f(0,6)) linear(X,f(2,5)) linear(X,f(2,6),f(3)) linear(f(2,0),f(3,0),f(3))
linear(X,d(2,6)) prelu(X,f(3)) prelu(X,f(0)) batch_norm(X,p(3).data,p(3).data) batch_norm(X,p(4).data,p(4).data,f(1))
group_norm(X,2,f(2)) batch_norm(X,i(4),i(4)) layer_norm(X,(6,),f(5)) embedding(n([0]),f(3)) embedding(n([0]),f(3,0))
cross_entropy(f(2,3),n([0,1]),p(2).data) binary_cross_entropy(p(3),p(3),p(2,3).data) binary_cross_entropy(p(3),f(3))
binary_cross_entropy_with_logits(f(3),p(3),p(2,3).data)
binary_cross_entropy_with_logits(f(3),p(3),pos_weight=p(2,3).data) triplet_margin_loss(f(0,3),f(0,3),f(0,3))
triplet_margin_loss(f(2,3),f(3),f(2,3)) kl_div(f(0,3),p(0,3),reduction='batchmean')
triplet_margin_loss(f(2,3),f(2,3),f(2,3),-1) local_response_norm(X,0) local_response_norm(X,9)"""
TOO_LARGE = """T.zeros(2**20,2**20)+1 T.ones(2**40).sum(0,True)*T.ones(2**40) T.randn(2**31,2**31)
T.ones(2**32,2**32)*2 T.ones(2**62,4).relu() f(2**17,1)@f(1,2**17) f(2**17,1)+f(2**17)
(f(2**17,1)@f(1,2**17)).relu()@f(2**17,1) F.conv2d(f(1,1,512,512),f(2**16,1,1,1))
F.conv2d(f(1,1,512,512),f(2**16,1,3,3)).amax() T.cat([f(1).expand(2**36)]*2) f(1,1).expand(2**32,2**32).reshape(-1)*2
f(1,1).expand(2**31,2**31).t()*2 nn.Linear(2**20,2**20)(f(2**20))"""
# `run_steps` applies the mutation to the parameter `w`, its state or the layer, between two optimizer steps.
MUTATIONS = """setattr(w,'data',{}.data) setattr(w,'grad',{}.data) setattr(norm,'running_var',{}.data.abs())
state.update(dict.fromkeys(state.keys()-['step'],{}.data))
setattr(norm,'running_mean',{}.data) setattr(norm.bias,'data',{}.data)"""
REPLACEMENTS = [
    "f()",
    "f(0)",
    "f(1)",
    "f(4)",
    "f(64)",
    "d(4)",
    "i(4)",
    "f(4,4,3,3)",
    "d(4,4,3,3)",
    "f(64,4,3,3)",
    "f(4,4,1,1)",
]


def _fill_templates(templates, values):
    return [template.format(value) for template in templates.split() for value in values]


def _generate_layer_calls():
    yield from (f"init_layer(nn.{layer})({x})" for layer in LAYERS.split() for x in IMAGES)
    yield from (f"init_layer(nn.{layer}())({x})" for layer in ACTIVATIONS.split() for x in TENSORS)
    pairs = [(x, x.replace("f(", "p(", 1)) for x in TENSORS] + [("p(3,3)", x) for x in TENSORS]
    yield from (f"nn.{loss}()({x},{y})" for loss in LOSSES.split() for x, y in pairs)


def _generate_method_calls():
    yield from (f"{x}.{name}()" for name in UNARY_METHODS.split() for x in TENSORS)
    yield from (f"{x}.{name}({dim})" for name in AXIS_METHODS.split() for x in TENSORS for dim in (0, -1, 2))
    pairs = [*zip(TENSORS, TENSORS, strict=True), *itertools.product(["f(3,3)", "i(3,3)"], TENSORS)]
    yield from (f"{x}.{name}({y})" for name in BINARY_METHODS.split() for x, y in [*pairs, ("f(3,0)", "f(0,3)")])
    yield from (f"{x}.{call}" for call in _fill_templates(SIZE_METHODS, SIZES) for x in ("f(3,3)", "i(3,3)"))
    yield from (f"T.{call}.shape" if "rand" in call else f"T.{call}" for call in _fill_templates(FACTORIES, SIZES))


ARRAY_USES = "T.tensor({})*2 F.max_pool2d(T.tensor({}).float(),2) freeze_layer(init_layer(nn.Conv2d(4,2,3)))({})"
CALLS = {
    "layers": list(dict.fromkeys(_generate_layer_calls())),
    "methods": list(dict.fromkeys(_generate_method_calls())),
    "windows": [f"F.{call}" for call in [*_fill_templates(WINDOW_CALLS, SIZES), *WEIGHTS.split()]],
    "indices": _fill_templates(INDEXED, INDICES),
    "arrays": _fill_templates(ARRAY_USES, ARRAYS),
    "state": [
        f"run_steps('{name}',lambda w,state,norm:{mutation})"
        for name in ("SGD", "Adam")
        for mutation in _fill_templates(MUTATIONS, REPLACEMENTS)
    ],
    "too large": TOO_LARGE.split(),
}


def sample_calls(offset):
    """All calls of the small groups, and a subset of the others. `LAMINA_TEST_EVERY=1` selects all."""
    stride = int(os.environ.get("LAMINA_TEST_EVERY", "11"))
    small_groups = ("indices", "arrays", "too large")
    calls = [
        call
        for name, group in CALLS.items()
        for call in (group if name in small_groups else group[offset % stride :: stride])
    ]
    return calls if HAS_MEMORY_LIMIT else [call for call in calls if "2**" not in call]


def _sample_uniform(shape):
    return np.random.default_rng(math.prod(shape)).random(shape)


def _make_namespace(library, leaves):
    def make_leaf(values, dtype):
        leaves.append(library.tensor(np.asarray(values, dtype), requires_grad=True))
        return leaves[-1]

    def init_layer(layer):
        for parameter in layer.parameters():
            parameter.data.copy_(library.tensor(np.asarray(_sample_uniform(tuple(parameter.shape)) - 0.5)))
            leaves.append(parameter)
        return layer

    def freeze_layer(layer):
        leaves.clear()
        if library.__name__ == "lamina":
            return library.freeze(layer)
        return lambda array: layer(library.tensor(np.array(array, np.float32))).detach()

    def run_steps(name, mutation):
        net = init_layer(library.nn.Sequential(library.nn.Conv2d(4, 4, 3, bias=False), library.nn.BatchNorm2d(4)))
        optimizer = getattr(library.optim, name)(net.parameters(), 0.1, **({"momentum": 0.9} if name == "SGD" else {}))
        images = library.tensor(_sample_uniform((2, 4, 6, 6)).astype("f4"))
        for step in range(3):
            net(images).relu().sum().backward()
            if step == 1:
                mutation(net[0].weight, optimizer.state[net[0].weight], net[1])
            optimizer.step()
        return net.eval()(images).detach()

    return {
        "run_steps": run_steps,
        "T": library,
        "nn": library.nn,
        "F": library.nn.functional,
        "np": np,
        "nan": math.nan,
        "inf": math.inf,
        "init_layer": init_layer,
        "freeze_layer": freeze_layer,
        "n": library.tensor,
        "A": (_sample_uniform((2, 4, 6, 6)) * 9).astype("f4"),
        "f": lambda *shape: make_leaf(_sample_uniform(shape) * 4 - 2, "f4"),
        "p": lambda *shape: make_leaf(_sample_uniform(shape), "f4"),
        "d": lambda *shape: make_leaf(_sample_uniform(shape) * 4 - 2, "f8"),
        "i": lambda *shape: library.tensor((_sample_uniform(shape) * 9 - 4).astype("i8")),
        "u": lambda *shape: library.tensor((_sample_uniform(shape) * 255).astype("u1")),
        "b": lambda *shape: library.tensor(_sample_uniform(shape) < 0.5),
    }


def _to_array(value):
    array = np.asarray(value.detach().numpy() if hasattr(value, "detach") else value)
    return array if array.size < 10_000 else np.concatenate([array.shape, array.flat[:: array.size // 999]])


def _evaluate_call(library, call):
    """The results and the gradients of the first, or the error's text."""
    leaves = []
    try:
        result = eval(call.replace("X", "f(2,4,6,6)"), _make_namespace(library, leaves))
        results = list(result) if isinstance(result, tuple) else [result]
        values = list(map(_to_array, results))
        if not (results and getattr(results[0], "requires_grad", False)) or results[0].numel() > 10**7:
            return values, []
        results[0].backward(library.tensor(np.asarray(_sample_uniform(tuple(results[0].shape)))).to(results[0].dtype))
        return values, [_to_array(library.zeros_like(x) if x.grad is None else x.grad) for x in leaves]
    except Exception as error:
        return f"{type(error).__name__}: {str(error)[:200]}"


def _run_worker(name, calls, results):
    library = importlib.import_module(name)
    importlib.import_module(f"{name}.nn.functional")
    warnings.simplefilter("ignore")
    valid_call = "init_layer(nn.Conv2d(4,4,3))(X).relu().sum()"
    expected = _evaluate_call(library, valid_call)
    if HAS_MEMORY_LIMIT:
        import resource

        limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + MEMORY_HEADROOM_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    with Path(results).open("wb", buffering=0) as file:
        for call in Path(calls).read_text().splitlines():
            faulthandler.dump_traceback_later(CALL_TIMEOUT_SECONDS, exit=True)
            outcome = _evaluate_call(library, call)
            if isinstance(outcome, str) and outcome.startswith(("MemoryError", "OverflowError")):
                np.testing.assert_equal(_evaluate_call(library, valid_call), expected)  # the failure corrupted no state
            pickle.dump(outcome, file)


def evaluate_calls(library, calls):
    """The outcome of each call. One that kills its process gives "Crash: ...", and a new process runs the rest."""
    outcomes = []
    with tempfile.TemporaryDirectory() as directory:
        calls_path, results = Path(directory, "calls"), Path(directory, "results")
        while len(outcomes) < len(calls):
            calls_path.write_text("\n".join(calls[len(outcomes) :]))
            results.write_bytes(b"")
            command = [sys.executable, "-X", "faulthandler", __file__, library, calls_path, results]
            child = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "2"})
            with results.open("rb") as file:
                while file.peek(1):
                    outcomes.append(pickle.load(file))
            if child.returncode:
                outcomes.append(f"Crash: status {child.returncode}\n{child.stderr[:1500]}")
    return dict(zip(calls, outcomes, strict=True))


if __name__ == "__main__":
    _run_worker(*sys.argv[1:])
