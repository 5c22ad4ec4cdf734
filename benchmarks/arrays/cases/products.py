"""Matrix products and lookups."""

from arrays.case import KINDS, LARGE, PLAIN, SIZES, case, gradient
from arrays.operands import LAYOUTS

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
gradient(
    f"{edges} @ W", "Ad", "np.einsum('ij,ij->i', (2 * (A @ W))[Ar], W[Ai])", torch_by_hand=sampled
)
gradient(f"{edges}.T @ u", "Ad", "(2 * (A.T @ u)).take(Ai) * u.repeat(np.diff(Ap))", on=SIZES)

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
gradient("R.T @ H", "H", None, "Rows(Rd @ (2 * (Rd.T @ H[Ri])), Ri)", on=SIZES)
gradient("F @ T", "T", "(lambda i, a: Rows(a.T @ (2 * (F @ T)), i))(*used_columns(F))")
case("rs.matmul(Y, M)", None, "Y @ M", "Y @ M", grad="M")
gradient("np.dot(Y, x)", "x", torch="Y @ x", on=SIZES)

lookup = "nn.embedding(ids, T, sparse=True)"
case("rs.embedding(T, ids)", None, ["T[ids]", "T.take(ids, 0)"], lookup, grad="T")
case("rs.embedding(R, ids)", None, "spread(*picked(R, ids), stored)")
gradient("T[ids]", "T", torch=lookup, on=PLAIN)
for mode in ("sum", "mean", "max"):
    ours = f"rs.embedding_bag(T, ids, offsets, '{mode}')"
    torch = f"nn.embedding_bag(ids, T, offsets, mode='{mode}', sparse={mode != 'max'})"
    on, headline = (LAYOUTS, ["Fortran"]) if mode == "sum" else (KINDS, ())
    case(ours, torch=torch, on=on, grad="T", headline=headline)
torch = "nn.embedding_bag(ids, T, offsets, mode='sum', per_sample_weights=weights)"
case("rs.embedding_bag(T, ids, offsets, weights=weights)", torch=torch, grad="weights")
