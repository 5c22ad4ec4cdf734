"""The table of cases. A and B are CSR, R and Q row-sparse, and X and Y dense."""

from typing import Any

from arrays.case import CASES, case, gradient
from arrays.operands import LAYOUTS

__all__ = ["CASES"]

SIZES = ["small", "large"]  # for a case whose kin covers the other layouts
KINDS = [*SIZES, "small tensors", "large tensors"]
PLAIN = [name for name, layout in LAYOUTS.items() if not layout.tensors]
FITS_DENSE = ["small", "medium", "narrow", "small tensors"]  # where `m` x `n` values fit in memory
LARGE = ["large"]


def _on_values(ours: str, numpy: str | None, torch: str, on: Any = SIZES, **options: Any) -> None:
    """Add a function of the stored values alone, for both kinds of sparse array."""
    for x, result in (("R", "Rows({}, Ri)"), ("A", "like(A, {})")):
        peers = (form and result.format(form.format(f"{x}d")) for form in (numpy, torch))
        case(ours.format(x), None, *peers, on=on, **options)


def _functions_of_one_array() -> None:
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
    case("rs.stop_gradient(X)", None, "X.view()", "X.detach()", on=KINDS)
    ours, numpy = "o = rs.identity(Y); rs.exp(X, out=o)", "o = Y.copy('K'); np.exp(X, out=o)"
    case(ours, None, numpy, "o = Y.clone(); torch.exp(X, out=o)", name="rs.exp(X, out=o)")
    ours, numpy = "o = R.copy(); rs.square(R, out=o)", "o = Rd.copy('K'); np.square(Rd, out=o)"
    case(ours, None, numpy, "o = Rd.clone(); torch.square(Rd, out=o)", name="rs.square(R, out=o)")


def _functions_of_two_arrays() -> None:
    smooth = "add subtract multiply divide maximum minimum logaddexp"
    for name in f"{smooth} equal not_equal less less_equal greater greater_equal".split():
        peers = f"np.{name}(X, Y)", f"torch.{name.replace('equal', 'eq', name == 'equal')}(X, Y)"
        on = LAYOUTS if name == "multiply" else SIZES
        case(f"rs.{name}(X, Y)", None, *peers, on=on, grad="Y" * (name in smooth.split()))
    case("rs.power(Y, X)", None, "Y ** X", "Y ** X", on=SIZES, grad="X")
    case("rs.add(X, x)", None, "X + x", "X + x", grad="x")
    peers = "np.where(X > 0, X, Y)", "torch.where(X > 0, X, Y)"
    case("rs.where(X > 0, X, Y)", None, *peers, on=KINDS, grad="Y")
    case("rs.add_n([X, Y, Z])", None, *["X + Y + Z"] * 2, on=KINDS, grad="X")

    case("A + B", ..., None, ...)
    case("A - B", ..., on=SIZES)
    case("A * B", ..., None, ...)
    case("A.multiply(B)", ..., on=SIZES)
    case("A > B", ..., on=SIZES)
    case("A != B", ..., on=SIZES)
    case("rs.maximum(A, B)", "A.maximum(B)", on=SIZES)
    case("A.T + B.T", ..., on=SIZES)
    case("A.T * 2", ..., on=KINDS, headline=LARGE)
    case("rs.add_n([A, B, A])", "A + B + A", None, "A + B + A", headline=LARGE)
    for sign in "*/":
        by_row = f"like(A, Ad {sign} column.ravel().repeat(np.diff(Ap)))"
        case(f"A {sign} column", by_row, headline=LARGE * (sign == "/"))
        case(f"A {sign} v", f"like(A, Ad {sign} v.take(Ai))")
    gradient("A * v", "v", "2 * v * np.bincount(Ai, Ad * Ad, n).astype(dtype)", on=PLAIN)
    gradient("A * B", "A", "2 * (A * B * B)", on=SIZES)
    gradient("A + B", "A", "2 * (A + B)", on=SIZES)
    case("A * D", "like(A, Ad * D[Ar, Ai])", on=FITS_DENSE)
    case("A + D", ..., None, "D + A", on=FITS_DENSE)
    case("D + A", ..., None, ..., on=FITS_DENSE)
    case("D - A", ..., on=FITS_DENSE)

    case("R + Q", None, "on_either(np.add, R, Q)", ...)
    case("R - Q", None, "on_either(np.subtract, R, Q)", ..., on=SIZES)
    case("R * Q", None, "on_both(np.multiply, R, Q)")
    case("R.multiply(Q)", None, "on_both(np.multiply, R, Q)", on=SIZES)
    case("R > Q", None, "on_either(np.greater, R, Q)", on=SIZES)
    case("rs.maximum(R, Q)", None, "on_either(np.maximum, R, Q)", on=SIZES)
    gradient("R + Q", "R", None, "on_either(lambda a, b: 2 * (a + b), R, Q)", on=SIZES)
    case("R * T", None, "Rd * T[Ri]", "Rd * T.index_select(0, Ri)", grad="R")
    case("R * x", None, "Rd * x", "Rd * x", grad="x")
    for sign in "*/":
        peers = f"Rd {sign} scales.take(Ri, 0)", f"Rd {sign} scales.index_select(0, Ri)"
        case(f"R {sign} scales", None, *peers)
    case("R / x", None, "Rd / x", "Rd / x", on=SIZES)
    peers = "Rd / T[Ri]", "Rd / T.index_select(0, Ri)"
    case("rs.scatter_elemwise_div(R, T)", None, *peers, on=KINDS, grad="R")
    case("T + R", None, None, ["T.index_add(0, Ri, Rd)", ...], on=KINDS)
    case("T - R", None, None, "T.index_add(0, Ri, Rd, alpha=-1)", on=SIZES)
    joined = "torch.cat([p.values() for p in parts]), torch.cat([p.indices()[0] for p in parts])"
    case("rs.add_n(parts)", torch=[f"coalesced({joined}, h)", "sum(parts[1:], parts[0])"])
    name = "accumulate=True, 1,000 times"
    case("accumulated(pieces)", own="rs.add_n(pieces)", name=name, on=(), headline=LARGE)
    ours, torch = (
        "o = rs.identity(T); rs.add(o, R, out=o)",
        "o = T.clone(); o.index_add_(0, Ri, Rd)",
    )
    case(ours, torch=torch, name="rs.add(T, R, out=T)", on=KINDS)

    for x, y, dense, on in (("A", "B", "A.toarray()", "medium"), ("R", "Q", _DENSE_R, "medium")):
        on = ["small", on]  # these results are dense
        case(f"2 ** {x}", None, f"2 ** {dense}", on=on)
        case(f"2 / {x}", None, f"2 / {dense}", on=on)
        case(f"{x} + 1", None, f"{dense} + 1", on=on)
        masks = f"{x}, {y} = {x} > 1, {y} > 1"
        case(f"{x} = {x} > 1; ~{x}", None, f"o = {dense} > 1; ~o", on=on, name=f"~{x}")
        for sign, on_rows, of_scipy in (("&", "on_both", "*"), ("|", "on_either", "+")):
            function = f"np.logical_{'and' if sign == '&' else 'or'}"
            by_hand = (
                f"R, Q = Rows(Rd > 1, Ri), Rows(Qd > 1, Q.indices); {on_rows}({function}, R, Q)"
            )
            peers = (f"{masks}; A {of_scipy} B", None) if x == "A" else (None, by_hand)
            case(f"{masks}; {x} {sign} {y}", *peers, on=SIZES, name=f"{x} {sign} {y}")


_DENSE_R = "spread(Rd, Ri, h)"


def _reductions() -> None:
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
    entropy = "-rs.mean(rs.log_softmax(X, 1)[np.arange(stored), labels])"
    case(entropy, torch="nn.cross_entropy(X, labels)", name="cross-entropy", headline=LARGE)
    gradient(entropy, "X", torch="nn.cross_entropy(X, labels)", headline=LARGE)

    numpy = "np.array([np.vdot(a, a) for a in (Rd, Ad, Y)])"
    torch = "torch.stack(torch._foreach_norm([Rd, Ad, Y]))"
    case("rs.multi_sum_sq([R, A, Y])", None, numpy, f"{torch}.square()", on=KINDS, grad="")
    numpy, torch = f"np.sqrt({numpy}.sum())", f"{torch}.norm()"
    case("rs.global_norm([R, A, Y])", None, numpy, torch, on=KINDS)
    gradient("rs.global_norm([X, Y])", "Y", torch="torch.hypot(X.norm(), Y.norm())", on=SIZES)
    torch_squares = "torch.stack([X.norm(), Y.norm()]).square()"
    gradient("rs.multi_sum_sq([X, Y])", "Y", torch=torch_squares, on=SIZES)
    clipped = "(lambda norm: ([a * (1 / norm) for a in (Rd, Ad, Y)], norm))({})".format
    case("rs.clip_by_global_norm([R, A, Y], 1)", None, clipped(numpy), clipped(torch), on=KINDS)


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


def _products() -> None:
    case("A @ v", ..., None, ..., headline=LARGE)
    case("A @ W", ..., None, ...)
    case("A @ coef.T", ..., None, ..., headline=LARGE)
    case("A.T @ u", ..., headline=LARGE)
    case("A.T @ U", ...)
    case("u @ A", ...)
    case("L @ A", ..., headline=LARGE)
    case("coef @ A.T", ...)
    case("A @ C", ..., None, ..., on=set(LAYOUTS) - {"skewed"})  # there it has 80 million entries
    case("A @ A.T", ..., on=["small", "wide"], headline=["medium"])
    case("A.T @ B", ..., on=["small", "medium", "narrow"])
    case("rs.asarray(S).T @ u", "S.T @ u", on=["small", "large", "wide"])
    case("rs.matmul(S, v)", "S @ v", on=SIZES)
    case("A.dot(v)", ..., on=SIZES)
    case("A.matvec(v)", "A @ v", on=SIZES)
    case("A.rmatvec(u)", "A.T @ u", on=SIZES)
    case("solve(A, u)", ..., on=SIZES, name="scipy.sparse.linalg.lsqr(A, u)")
    gradient("A @ v", "v", "A.T @ (2 * (A @ v))", headline=LARGE)
    gradient("A @ W", "W", "A.T @ (2 * (A @ W))")
    gradient("A.T @ U", "U", "A @ (2 * (A.T @ U))")
    gradient("L @ A", "L", "(2 * (L @ A)) @ A.T")
    gradient("S @ v", "v", "S.T @ (2 * (S @ v))", on=SIZES)
    edges = "rs.CSRArray(Ad, Ai, Ap, (m, n))"
    gradient(f"{edges} @ v", "Ad", "(2 * (like(A, Ad) @ v)).repeat(np.diff(Ap)) * v.take(Ai)")
    sampled = "torch.sparse.sampled_addmm(A, 2 * (A @ W), W.T, beta=0).values()"
    gradient(f"{edges} @ W", "Ad", "np.einsum('ij,ij->i', (2 * (A @ W))[Ar], W[Ai])")
    CASES[-1].peers.append(("PyTorch", sampled))

    case("R @ M", None, *["Rows(Rd @ M, Ri)"] * 2, headline=LARGE)
    case("R @ x", None, *["Rows(Rd @ x, Ri)"] * 2)
    case("R.T @ H", None, "Rd.T @ H[Ri]", "Rd.T @ H.index_select(0, Ri)", headline=LARGE)
    case("H.T @ R", None, "H[Ri].T @ Rd", "H.index_select(0, Ri).T @ Rd")
    case("t @ R", None, "t.take(Ri) @ Rd", "t.index_select(0, Ri) @ Rd")
    case("R.T @ R", None, *["Rd.T @ Rd"] * 2, on=[*KINDS, "narrow", "odd"])
    by_hand = "(lambda at, found: Rd.take(at, 0).T @ Qd.take(found, 0))(*find(R, Q.indices))"
    case("R.T @ Q", None, by_hand, on=SIZES)
    case("F @ R", "F[:, Ri] @ Rd", on=PLAIN)
    case("F @ T", ..., None, ...)
    case("R.dot(M)", None, "Rows(Rd @ M, Ri)", on=SIZES)
    case("R.matvec(x)", None, "spread(Rd @ x, Ri, h)", on=SIZES)
    case("R.rmatvec(t)", None, "t.take(Ri) @ Rd", on=SIZES)
    gradient("R @ M", "M", None, "Rd.T @ (2 * (Rd @ M))", "Rd @ M")
    gradient("R @ M", "R", None, "(2 * (Rd @ M)) @ M.T", "Rd @ M", on=SIZES)
    case("rs.matmul(Y, M)", None, "Y @ M", "Y @ M", grad="M")
    gradient("np.dot(Y, x)", "x", torch="Y @ x", on=SIZES)

    peers = "T.take(ids, 0)", "nn.embedding(ids, T, sparse=True)"
    case("rs.embedding(T, ids)", None, ["T[ids]"], peers[1], grad="T")
    CASES[-2].peers.append(("NumPy", peers[0]))
    case("rs.embedding(R, ids)", None, "spread(*picked(R, ids), stored)")
    gradient("T[ids]", "T", torch=peers[1], on=PLAIN)
    for mode in ("sum", "mean", "max"):
        ours = f"rs.embedding_bag(T, ids, offsets, '{mode}')"
        torch = f"nn.embedding_bag(ids, T, offsets, mode='{mode}', sparse={mode != 'max'})"
        on, headline = (LAYOUTS, ["Fortran"]) if mode == "sum" else (KINDS, ())
        case(ours, torch=torch, on=on, grad="T", headline=headline)
    torch = "nn.embedding_bag(ids, T, offsets, mode='sum', per_sample_weights=weights)"
    case("rs.embedding_bag(T, ids, offsets, weights=weights)", torch=torch, grad="weights")


def _indexing() -> None:
    case("A[7]", "A[7].toarray()")
    case("A[7, 5]", ..., on=KINDS)
    case("A[:, 7]", ["A[:, 7].toarray()", "A[:, 7:8].toarray().ravel()"], headline=LARGE)
    for key in ("10:60", "m // 2 :", "::2", "rows", "mask", ":, 10:40", "10:60, 10:40"):
        case(f"A[{key}]", ..., on=LAYOUTS if key in ("rows", ":, 10:40", "10:60") else SIZES)
    case("A[permutation]", ..., headline=LARGE)
    case("A[rows, :50]", [..., "A[rows][:, :50]"], headline=LARGE)
    case("A[:, columns[:n]]", ..., name="A[:, columns]", headline=LARGE)
    case("A[rows, columns]", ...)
    case("A[np.ix_(rows, columns)]", "A[rows][:, columns]", on=PLAIN)
    case("A.T[columns]", ..., on=SIZES)
    case("A.T[:, rows]", ..., on=SIZES)
    case("A.diagonal()", ...)
    case("A.nonzero()", ...)
    case("rs.retain(A, rows)", "Rows(A[distinct(rows)].toarray(), distinct(rows))", on=FITS_DENSE)

    case("i = int(Ri[5]); R[i]", None, "i = int(Ri[5]); one_row(R, i)", name="R[i]", headline=LARGE)
    case("R[7, 1]", None, "one_row(R, 7)[1]", on=SIZES)
    case("R[:100]", None, "between(R, 0, 100)", headline=LARGE)
    case("R[h // 2 :]", None, "between(R, h // 2, h)")
    case("R[ids]", None, "picked(R, ids)")
    case("R[:, 1]", None, *["spread(Rd[:, 1], Ri, h)"] * 2)
    case("R[:, :2]", None, "Rows(Rd[:, :2].copy(), Ri)", on=SIZES)
    case("R.diagonal()", None, "spread(*between(R, 0, w), w).diagonal()", on=SIZES)
    case("R.nonzero()", None, "(lambda i, j: (Ri[i], j))(*Rd.nonzero())", on=SIZES)
    case("rs.retain(T, ids)", None, "(lambda i: Rows(T[i], i))(distinct(ids))")
    kept = "(lambda i: Rows(spread(*picked(R, i), len(i)), i))(distinct(ids))"
    case("rs.retain(R, ids)", None, kept)
    gradient("rs.retain(T, ids)", "T", None, "(lambda i: Rows(2 * T[i], i))(distinct(ids))")
    gradient(
        "A[rows]",
        "A",
        "sp.csr_array((np.full(len(rows), 2, dtype), (rows, rows)), (m, m)) @ A",
        on=SIZES,
    )
    gradient("R[:100]", "R", None, "(lambda a, i: Rows(2 * a, i))(*between(R, 0, 100))", on=SIZES)
    gradient("X[5:, :2]", "X", torch=..., on=SIZES)


def _shapes_and_storage() -> None:
    for axis, stack in enumerate(("vstack", "hstack")):
        case(f"rs.concatenate([A, B], {axis})", f"sp.{stack}([A, B], 'csr')", headline=LARGE)
        for name in ("concatenate", "stack"):
            peers = f"np.{name}([X, Y], {axis})", f"torch.{name}([X, Y], {axis})"
            case(f"rs.{name}([X, Y], {axis})", None, *peers, on=KINDS, grad="X")
    by_hand = "Rows(np.concatenate([Rd, Qd]), np.concatenate([Ri, Q.indices + h]))"
    case("rs.concatenate([R, Q])", None, by_hand)
    for name in ("concatenate", "stack"):
        by_hand = f"on_either(lambda *both: np.{name}(both, 1), R, Q)"
        case(f"rs.{name}([R, Q], 1)", None, by_hand, on=SIZES)
    case("rs.reshape(X, (-1, 2))", None, *["X.reshape(-1, 2)"] * 2, on=KINDS, grad="X")
    case("rs.transpose(X)", None, "X.T", "X.T", on=KINDS, grad="X")
    case("rs.ravel(X)", None, *["X.ravel()"] * 2, on=SIZES, grad="X")
    case("rs.squeeze(column)", None, *["column.squeeze()"] * 2, on=SIZES, grad="column")
    case("rs.expand_dims(X, 1)", None, "np.expand_dims(X, 1)", "X[:, None]", on=SIZES, grad="X")
    case("rs.expand_dims(R, 1)", None, "Rows(np.expand_dims(Rd, 1), Ri)", on=SIZES)
    case("R.squeeze()", None, "Rows(Rd.squeeze(), Ri)", on=SIZES)
    case("A.squeeze()", "like(A, Ad)", on=SIZES)
    case("R.ravel()", None, f"{_DENSE_R}.ravel()", on=["small", "medium"])
    case("A.ravel()", "A.toarray().ravel()", on=["small", "medium"])
    case("A.transpose()", ..., on=SIZES)
    case("R.transpose(0, 1)", None, "Rows(Rd.transpose(0, 1), Ri)", on=SIZES)
    case("R.reshape(h, 2, -1)", None, "Rd.reshape(stored, 2, -1)", on=KINDS)
    case("A.reshape(n, m)", "A.reshape(n, m).tocsr()", on=["small", "medium"])
    case("A.T", ..., on=KINDS)
    case("R.T.T", None, "Rd.T.T", on=SIZES)
    case("A.T.nnz", ..., on=KINDS, headline=LARGE)
    case("A.T.to_scipy()", "A.T.tocsr()")
    case("A.nnz", ..., on=KINDS)
    case("R.nnz", None, "Rd.size", on=KINDS)
    for part in ("A.data", "A.indices", "A.indptr", "R.data", "R.indices"):
        case(part, None, ..., on=["small", "small tensors"])

    for method in ("todense", "toarray"):
        few = ["small", "medium"] if method == "toarray" else None
        case(f"A.{method}()", "A.toarray()", None, "A.to_dense()", on=few or FITS_DENSE)
        case(f"R.{method}()", None, _DENSE_R, _DENSE_R, on=few or LAYOUTS)
    case("A.to_scipy()", "A.copy()", on=SIZES)
    coordinates = "Ri.repeat(w), np.tile(np.arange(w), stored)"
    case("R.to_scipy()", f"sp.coo_array((Rd.flatten(), ({coordinates})), (h, w))", on=SIZES)
    checked = "(lambda a: a.check_format() or canonical(a))(sp.csr_array({}, (m, n)))".format
    case("rs.CSRArray(Ad, Ai, Ap, (m, n))", checked("(Ad, Ai.copy(), Ap.copy())"))
    case(
        "rs.CSRArray(Ad, unsorted, Ap, (m, n))", checked("(Ad.copy(), unsorted.copy(), Ap.copy())")
    )
    case("rs.asarray(S)", checked("(Ad, Ai.copy(), Ap.copy())"), on=PLAIN)
    for form in ("coo", "csc"):
        ours, scipy = f"o = S.to{form}(); rs.asarray(o, 'csr')", f"o = S.to{form}(); o.tocsr()"
        case(ours, scipy, on=SIZES, name=f"rs.asarray({form}, 'csr')")
    torch = (
        "torch.sparse_coo_tensor(Ri[None], Rd, (h, w), is_coalesced=True, check_invariants=True)"
    )
    case("rs.RowSparseArray(Rd, Ri, (h, w))", torch=torch)
    case("rs.RowSparseArray(Y, ids, (h, w))", torch="coalesced(Y, ids, h)")
    by_hand = "(lambda i, at: 2 * coalesced(Y, ids, h).values()[at])(*ids.unique(True, True))"
    gradient("rs.RowSparseArray(Y, ids, (h, w))", "Y")
    CASES[-1].peers.append(("PyTorch", by_hand))
    case("rs.asarray(Z, 'csr')", "sp.csr_array(Z)", None, "Z.to_sparse_csr()")
    case("rs.asarray(Z, 'row_sparse')", None, "nonzero_rows(Z)", "Z.to_sparse(1)")
    starts = "np.concatenate([[0], spread(np.full(stored, w), Ri, h).cumsum()])"
    by_hand = f"sp.csr_array((Rd.flatten(), np.tile(np.arange(w), stored), {starts}), (h, w))"
    case("rs.asarray(R, 'csr')", by_hand)
    by_hand = "(lambda i: Rows(A[i].toarray(), i))(np.diff(Ap).nonzero()[0])"
    case("rs.asarray(A, 'row_sparse')", by_hand, on=FITS_DENSE)
    case("rs.zeros((m, n), dtype, 'csr')", "sp.csr_array((m, n), dtype=dtype)", on=SIZES)
    empty = "Rows(np.empty((0, w), dtype), np.empty(0, int))"
    case("rs.zeros((h, w), dtype)", None, empty, on=SIZES)

    ours = "f = new_file('a'); rs.save(f, {'a': A})"
    scipy = "f = new_file('a.npz'); sp.save_npz(f, A, compressed=False)"
    case(ours, f"{scipy} or flushed(f)", on=SIZES, name="rs.save(A)")
    case(f"{ours}; rs.load(f)['a']", f"{scipy}; sp.load_npz(f)", on=SIZES, name="rs.load(A)")


def _transforms() -> None:
    forward = "torch.tanh(X * Y)"
    followed = (
        "X = X.detach().requires_grad_(); (lambda y: (y, *torch.autograd.grad(y, X, {})))({})"
    )
    ours = "f = rs.value_and_grad(lambda X: rs.square_sum(rs.tanh(X * Y))); f(X)"
    torch = followed.format(None, f"{forward}.square().sum()")
    case(ours, torch=torch, on=SIZES, name="rs.value_and_grad of tanh(X * Y)")
    ours = "(lambda y, pullback: (y, *pullback(Y)))(*rs.vjp(lambda X: rs.tanh(X * Y), X))"
    case(ours, torch=followed.format("Y", forward), on=SIZES, name="rs.vjp of tanh(X * Y)")
    for x in "XRA":
        values = x if x == "X" else f"{x}d"
        ours = f"f = rs.fuse(lambda a: rs.sum(rs.abs(a) * 2 + a * a)); f({x})"
        peer = f"(abs({values}) * 2 + {values} * {values}).sum()"
        case(ours, None, peer, peer, on=KINDS, name=f"rs.fuse of sum(abs({x}) * 2 + {x} * {x})")
    ours = "f = rs.fuse(rs.grad(lambda v, A: rs.square_sum(A @ v))); f(v, A)"
    case(ours, "A.T @ (2 * (A @ v))", on=PLAIN, name="rs.fuse of d/dv A @ v")
    steps = "f, turns = {}, bag_batches(ids, offsets); f(T, *next(turns))".format
    ours, own = steps("rs.fuse(rs.grad(bag_loss))"), steps("rs.grad(bag_loss)")
    case(ours, own=own, on=(), name="rs.fuse of bags of varying length", headline=["medium"])
    ours = "o, f = rs.identity(T), rs.row_update(lambda g, a: a - 0.1 * g); f(R, o) or o"
    torch = "o = T.clone(); o.index_add_(0, Ri, Rd, alpha=-0.1)"
    case(ours, torch=torch, name="rs.row_update of SGD")
    ours = "o = rs.identity(T); f = rs.optim.SGD([o], lr=0.1); f.step([R]) or o"
    case(ours, torch=torch, on=PLAIN, name="rs.optim.SGD.step")


for _family in (
    _functions_of_one_array,
    _functions_of_two_arrays,
    _reductions,
    _products,
    _indexing,
    _shapes_and_storage,
    _transforms,
):
    _family()
