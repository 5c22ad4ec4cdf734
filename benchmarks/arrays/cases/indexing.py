"""Indexing, and the other ways to pick entries."""

from arrays.case import FITS_DENSE, KINDS, LARGE, PLAIN, SIZES, case, gradient
from arrays.operands import LAYOUTS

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
