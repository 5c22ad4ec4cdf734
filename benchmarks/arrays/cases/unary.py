"""Elementwise functions of one array."""

from typing import Any

from arrays.case import KINDS, LARGE, SIZES, case, gradient
from arrays.operands import LAYOUTS


def _on_values(ours: str, numpy: str | None, torch: str, on: Any = SIZES, **options: Any) -> None:
    """Add a function of the stored values alone, for both kinds of sparse array."""
    for x, result in (("R", "Rows({}, Ri)"), ("A", "like(A, {})")):
        peers = (form and result.format(form.format(f"{x}d")) for form in (numpy, torch))
        case(ours.format(x), None, *peers, on=on, **options)


special = {  # NumPy's and PyTorch's forms, where they are not `np.name` and `torch.name`
    "identity": ("{}.copy()", "{}.clone()"),
    "relu": ("np.maximum({}, 0)", "torch.relu({})"),
    "sigmoid": ("scipy.special.expit({})", "torch.sigmoid({})"),
    "softplus": ("np.logaddexp({}, 0)", "nn.softplus({})"),
}
keep_zero = "abs ceil expm1 floor identity log1p negative relu sign sin sqrt square tanh trunc"
for name in f"{keep_zero} cos exp isfinite log sigmoid softplus".split():
    numpy, torch = special.get(name, (f"np.{name}({{}})", f"torch.{name}({{}})"))
    numpy, torch, ours = numpy.format, torch.format, f"rs.{name}({{}})".format
    x = "Y" if name in ("log", "log1p", "sqrt") else "X"
    on = LAYOUTS if name == "square" else KINDS if name == "tanh" else SIZES
    headline = LARGE * (name == "sin")
    smooth = name not in ("ceil", "floor", "isfinite", "sign", "trunc")
    case(ours(x), None, numpy(x), torch(x), on=on, grad=x * smooth, headline=headline)
    if name in keep_zero.split():
        _on_values(ours("{}"), numpy("{}"), torch("{}"), on=on, headline=headline)
for x in "AR":
    gradient(f"rs.tanh({x})", x, torch=f"torch.tanh({x}d)", on=SIZES)
    gradient(f"rs.square({x})", x, torch=f"{x}d * {x}d")
for form in ("-{}", "abs({})", "{} * 2", "2 * {}", "{} / 3", "{} ** 2", "{} > 1"):
    _on_values(form, form, form, on=KINDS)
for form in ("{} >= 1", "{} < -1", "{} <= -1", "{} == 1", "{} != 0", "{} ** 3"):
    _on_values(form, form, form)
_on_values(*["{} ** 1.7"] * 3, on=KINDS, headline=LARGE)
_on_values("np.tanh({})", "np.tanh({})", "torch.tanh({})")
for form in ("+{}", "{}.copy()"):
    _on_values(form, "{}.copy()", "{}.clone()")
for dtype in ("float64", "float16", "int32"):
    form, headline = f"{{}}.astype('{dtype}')", LARGE * (dtype != "float16")
    numpy = form if dtype != "float16" else None  # which SciPy lacks
    _on_values(form, numpy, f"{{}}.to(torch.{dtype})", headline=headline)
_on_values("rs.clip({}, 0, 1)", "{}.clip(0, 1)", "{}.clip(0, 1)")
_on_values("rs.minimum({}, 1)", "np.minimum({}, 1)", "{}.clamp(max=1)")
_on_values("rs.where({0} > 1, {0}, 0)", *["{0} * ({0} > 1)"] * 2)
_on_values("rs.scatter_plus_scalar({}, 2)", "{} + 2", "{} + 2")
_on_values("rs.scatter_minus_scalar({}, 2)", "{} - 2", "{} - 2")
gradient("rs.scatter_plus_scalar(R, 2)", "R", torch="Rd + 2", on=SIZES)
gradient("rs.scatter_minus_scalar(R, 2)", "R", torch="Rd - 2", on=SIZES)
case("rs.clip(X, -1, 1)", None, *["X.clip(-1, 1)"] * 2, on=KINDS, grad="X")
for p in (2, 3, -1, 0.5, 1.7):
    case(f"rs.power(Y, {p})", None, *[f"Y ** {p}"] * 2, on=SIZES, grad="Y")
gradient("R.astype('float64')", "R", torch="Rd.double()", on=SIZES)
case("rs.stop_gradient(X)", None, "X.view()", "X.detach()", on=KINDS)
ours, numpy = "o = rs.identity(Y); rs.exp(X, out=o)", "o = Y.copy('K'); np.exp(X, out=o)"
case(ours, None, numpy, "o = Y.clone(); torch.exp(X, out=o)", name="rs.exp(X, out=o)")
ours, numpy = "o = R.copy(); rs.square(R, out=o)", "o = Rd.copy('K'); np.square(Rd, out=o)"
case(ours, None, numpy, "o = Rd.clone(); torch.square(Rd, out=o)", name="rs.square(R, out=o)")
