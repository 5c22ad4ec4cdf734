"""Reductions, norms and the softmax."""

from arrays.case import KINDS, LARGE, SIZES, case, gradient
from arrays.operands import LAYOUTS


def _on_rows(name: str, axis: int | None, on_values: str) -> str | None:
    """Complete a reduction of the stored rows, all positive, to one of the row-sparse array."""
    if axis == 1:
        return f"spread({on_values}, Ri, h)"
    if name == "mean":
        return f"{on_values} * (stored / h)"
    if name == "min":
        return f"{on_values}.clip(max=0)"
    if name == "argmax" and axis is None:
        return f"(lambda at: Ri[at // w] * w + at % w)({on_values})"
    if name == "argmin":  # the first absent row, unless a value is negative
        absent = "(Ri != np.arange(stored)).argmax()" + " * w" * (axis is None)
        return f"np.where(Rd.min({axis}) < 0, -1, {absent})"
    return f"Ri[{on_values}]" if name == "argmax" else on_values


def _of_scipy(name: str, axis: int | None) -> list[str]:
    """SciPy's ways to a dense reduction of `A`. A product with ones often beats its `sum`."""
    if name.startswith("arg") or (axis is None and name in ("max", "min")):
        return [f"A.{name}({axis})"]
    if name in ("max", "min"):
        return [f"A.{name}({axis}).toarray()"]
    x = "A" if name in ("sum", "mean") else "like(A, Ad * Ad)"
    other = {None: "Ad.sum()" if x == "A" else "Ad @ Ad", 0: f"np.ones(m, dtype) @ {x}"}
    sums = f"{x}.sum({axis})", other.get(axis, f"{x} @ np.ones(n, dtype)")
    count = {None: "(m * n)", 0: "m", 1: "n"}[axis]
    return [
        {"mean": f"{{}} / {count}", "norm": "np.sqrt({})"}.get(name, "{}").format(s) for s in sums
    ]


for axis in (None, 0, 1):
    on, dim = (LAYOUTS if axis is not None else KINDS), (0, 1) if axis is None else axis
    few = SIZES if axis is not None else LARGE
    squares = {None: "np.vdot({0}, {0})", 0: "np.einsum('ij,ij->j', {0}, {0})"}
    squares = squares.get(axis, "np.einsum('ij,ij->i', {0}, {0})")
    forms = {  # on a dense matrix: NumPy's form, PyTorch's, and the layouts
        "sum": (f"{{0}}.sum({axis})", f"{{0}}.sum({dim})", on),
        "mean": (f"{{0}}.mean({axis})", f"{{0}}.mean({dim})", few),
        "max": (f"{{0}}.max({axis})", f"{{0}}.amax({dim})", on),
        "min": (f"{{0}}.min({axis})", f"{{0}}.amin({dim})", few),
        "argmax": (f"{{0}}.argmax({axis})", f"{{0}}.argmax({axis})", on),
        "argmin": (f"{{0}}.argmin({axis})", f"{{0}}.argmin({axis})", few),
        "square_sum": (squares, f"torch.linalg.vector_norm({{0}}, dim={dim}).square()", on),
        "norm": (f"np.sqrt({squares})", f"torch.linalg.vector_norm({{0}}, dim={dim})", few),
    }
    for name, (*peers, where) in forms.items():
        function = name in ("square_sum", "norm")
        call = f"rs.{name}({{}}, axis={axis})" if function else f"{{}}.{name}({axis})"
        headline = LARGE * (name == "max" and axis is not None)
        dense = f"rs.{name}(Y, axis={axis})", None, *(x.format("Y") for x in peers)
        case(*dense, on=where, headline=headline)
        if not name.startswith("arg"):
            gradient(dense[0], "Y", torch=dense[3], on=few)
        by_hand = [_on_rows(name, axis, x.format("Rd")) for x in peers]
        case(call.format("R"), None, *by_hand[: 1 if "min" in name else 2], on=where)
        headline = headline or LARGE * (name == "sum" and axis == 0)
        case(call.format("A"), _of_scipy(name, axis), on=where, headline=headline)
    peers = f"scipy.special.logsumexp(X, {axis})", f"X.logsumexp({dim})"
    case(f"rs.logsumexp(X, {axis})", None, *peers, on=on if axis else few, grad="X")
    if axis is not None:
        for name in ("softmax", "log_softmax"):
            peers = f"scipy.special.{name}(X, {axis})", f"X.{name}({axis})"
            case(f"rs.{name}(X, {axis})", None, *peers, on=on if axis else few, grad="X")
        case(
            f"A.T.sum({axis})",
            [..., _of_scipy("sum", 1 - axis)[1]],
            headline=LARGE * (not axis),
        )
        case(f"A.T.max({axis})", f"A.T.max({axis}).toarray()", on=SIZES)
for x in "AR":
    case(f"np.sum({x})", None, f"{x}d.sum()", f"{x}d.sum()", on=SIZES)
    peers = f"np.abs({x}d).sum()", f"torch.linalg.vector_norm({x}d, 1)"
    case(f"rs.norm({x}, 1)", None, *peers, on=SIZES)
    gradient(f"rs.norm({x})", x, torch=f"torch.linalg.vector_norm({x}d)", on=SIZES)
gradient("rs.square_sum(R, 1, keepdims=True)", "R", torch="(Rd * Rd).sum(1, keepdim=True)")
for axis, places in enumerate(("Ai", "Ar")):  # of edge weights, since that of `A` itself is dense
    sums = _of_scipy("sum", axis)[1]
    ours = f"rs.sum(rs.CSRArray(Ad, Ai, Ap, (m, n)), {axis})"
    gradient(ours, "Ad", f"(2 * ({sums})).take({places})", on=SIZES)
by_hand = "like(A, Ad * (4 * (like(A, Ad * Ad) @ np.ones(n, dtype))).repeat(np.diff(Ap)))"
gradient("rs.square_sum(A, 1)", "A", by_hand, on=SIZES)
entropy = "-rs.mean(rs.log_softmax(X, 1)[np.arange(stored), labels])"
case(entropy, torch="nn.cross_entropy(X, labels)", name="cross-entropy", headline=LARGE)
gradient(entropy, "X", torch="nn.cross_entropy(X, labels)", headline=LARGE)

numpy = "np.array([np.vdot(a, a) for a in (Rd, Ad, Y)])"
torch = "torch.stack(torch._foreach_norm([Rd, Ad, Y]))"
case("rs.multi_sum_sq([R, A, Y])", None, numpy, f"{torch}.square()", on=KINDS)
numpy, torch = f"np.sqrt({numpy}.sum())", f"{torch}.norm()"
case("rs.global_norm([R, A, Y])", None, numpy, torch, on=KINDS)
gradient("rs.global_norm([X, Y])", "Y", torch="torch.hypot(X.norm(), Y.norm())", on=SIZES)
torch_squares = "torch.stack([X.norm(), Y.norm()]).square()"
gradient("rs.multi_sum_sq([X, Y])", "Y", torch=torch_squares, on=SIZES)
clipped = "(lambda norm: ([a * (1 / norm) for a in (Rd, Ad, Y)], norm))({})".format
case("rs.clip_by_global_norm([R, A, Y], 1)", None, clipped(numpy), clipped(torch), on=KINDS)


gradient(
    "rs.clip_by_global_norm([X, Y], 1)[0][0]",
    "X",
    torch="X / torch.hypot(X.norm(), Y.norm())",
    on=SIZES,
)
