"""Differentiation, fusion and updates."""

from arrays.case import KINDS, PLAIN, SIZES, case

forward = "torch.tanh(X * Y)"
followed = "X = X.detach().requires_grad_(); (lambda y: (y, *torch.autograd.grad(y, X, {})))({})"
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
