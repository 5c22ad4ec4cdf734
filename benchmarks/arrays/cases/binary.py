"""Elementwise functions of several arrays."""

from arrays.case import DENSE_R, FITS_DENSE, KINDS, LARGE, PLAIN, SIZES, case, gradient
from arrays.operands import LAYOUTS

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
by_hand = "-2 * (like(A, Ad * Ad) @ np.ones(n, dtype))[:, None] / column**3"
gradient("A / column", "column", by_hand, on=SIZES)
gradient("R * Q", "R", None, "on_both(lambda a, b: 2 * a * b * b, R, Q)", on=SIZES)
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

for x, y, dense in (("A", "B", "A.toarray()"), ("R", "Q", DENSE_R)):
    on = ["small", "medium"]  # these results are dense
    case(f"2 ** {x}", None, f"2 ** {dense}", on=on)
    case(f"2 / {x}", None, f"2 / {dense}", on=on)
    case(f"{x} + 1", None, f"{dense} + 1", on=on)
    masks = f"{x}, {y} = {x} > 1, {y} > 1"
    case(f"{x} = {x} > 1; ~{x}", None, f"o = {dense} > 1; ~o", on=on, name=f"~{x}")
    for sign, on_rows, of_scipy in (("&", "on_both", "*"), ("|", "on_either", "+")):
        function = f"np.logical_{'and' if sign == '&' else 'or'}"
        by_hand = f"R, Q = Rows(Rd > 1, Ri), Rows(Qd > 1, Q.indices); {on_rows}({function}, R, Q)"
        peers = (f"{masks}; A {of_scipy} B", None) if x == "A" else (None, by_hand)
        case(f"{masks}; {x} {sign} {y}", *peers, on=SIZES, name=f"{x} {sign} {y}")
