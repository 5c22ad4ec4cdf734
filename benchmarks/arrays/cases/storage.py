"""Joins, shapes, constructors, conversions and files."""

from arrays.case import DENSE_R, FITS_DENSE, KINDS, LARGE, PLAIN, SIZES, case, gradient
from arrays.operands import LAYOUTS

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
gradient("rs.concatenate([R, Q])", "R", None, "Rows(2 * Rd, Ri)", on=SIZES)
gradient("rs.concatenate([A, B])", "A", "like(A, 2 * Ad)", on=SIZES)
gradient("A.T", "A", "like(A, 2 * Ad)", on=SIZES)
gradient("R.reshape(h, 2, -1)", "R", torch="Rd.reshape(stored, 2, -1)", on=SIZES)
case("rs.reshape(X, (-1, 2))", None, *["X.reshape(-1, 2)"] * 2, on=KINDS, grad="X")
case("rs.transpose(X)", None, "X.T", "X.T", on=KINDS, grad="X")
case("rs.ravel(X)", None, *["X.ravel()"] * 2, on=SIZES, grad="X")
case("rs.squeeze(column)", None, *["column.squeeze()"] * 2, on=SIZES, grad="column")
case("rs.expand_dims(X, 1)", None, "np.expand_dims(X, 1)", "X[:, None]", on=SIZES, grad="X")
case("rs.expand_dims(R, 1)", None, "Rows(np.expand_dims(Rd, 1), Ri)", on=SIZES)
case("R.squeeze()", None, "Rows(Rd.squeeze(), Ri)", on=SIZES)
case("A.squeeze()", "like(A, Ad)", on=SIZES)
case("R.ravel()", None, f"{DENSE_R}.ravel()", on=["small", "medium"])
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
    case(f"R.{method}()", None, DENSE_R, DENSE_R, on=few or LAYOUTS)
gradient("R.todense()", "R", None, f"2 * {DENSE_R}", on=SIZES)
case("A.to_scipy()", "A.copy()", on=SIZES)
coordinates = "Ri.repeat(w), np.tile(np.arange(w), stored)"
case("R.to_scipy()", f"sp.coo_array((Rd.flatten(), ({coordinates})), (h, w))", on=SIZES)
checked = "(lambda a: a.check_format() or canonical(a))(sp.csr_array({}, (m, n)))".format
case("rs.CSRArray(Ad, Ai, Ap, (m, n))", checked("(Ad, Ai.copy(), Ap.copy())"))
case("rs.CSRArray(Ad, unsorted, Ap, (m, n))", checked("(Ad.copy(), unsorted.copy(), Ap.copy())"))
case("rs.asarray(S)", checked("(Ad, Ai.copy(), Ap.copy())"), on=PLAIN)
for form in ("coo", "csc"):
    ours, scipy = f"o = S.to{form}(); rs.asarray(o, 'csr')", f"o = S.to{form}(); o.tocsr()"
    case(ours, scipy, on=SIZES, name=f"rs.asarray({form}, 'csr')")
torch = "torch.sparse_coo_tensor(Ri[None], Rd, (h, w), is_coalesced=True, check_invariants=True)"
case("rs.RowSparseArray(Rd, Ri, (h, w))", torch=torch)
case("rs.RowSparseArray(Y, ids, (h, w))", torch="coalesced(Y, ids, h)")
by_hand = "(lambda i, at: 2 * coalesced(Y, ids, h).values()[at])(*ids.unique(True, True))"
gradient("rs.RowSparseArray(Y, ids, (h, w))", "Y", torch_by_hand=by_hand)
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
