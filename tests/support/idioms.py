"""What ordinary training code does to a table `w` of at least 12 rows, and to its gradient."""

import copy

import torch
import torch.nn.functional as F

ROW_READS = {
    "index": lambda w, ids: w[ids],
    "matrix": lambda w, ids: w[ids[:, None].expand(-1, 2)],
    "from the end": lambda w, ids: w[ids - len(w)],
    "list": lambda w, ids: w[ids.tolist()],
    "columns": lambda w, ids: w[ids, 1:],
    "embedding": lambda w, ids: F.embedding(ids, w),
    "padding": lambda w, ids: F.embedding(ids, w, padding_idx=int(ids[0]) - len(w)),
    "torch.embedding": lambda w, ids: torch.embedding(w, ids),
    "bag": lambda w, ids: F.embedding_bag(ids[None], w),
    "index_select": lambda w, ids: w.index_select(0, ids),
    "by keyword": lambda w, ids: torch.index_select(input=w, dim=0, index=ids),
}

ROW_EDITS = [
    "w.grad.data.zero_()",
    "w.grad.detach().mul_(0.5)",
    "w.grad[3].zero_()",
    "w.grad.data[3].fill_(0)",
    "w.grad[1] = 0.25",
    "w.grad[mask] = 0",
    "w.grad.data[[1, 3], :] = 0",
    "w.grad[:4] *= 0.5",
    "w.grad.data.mul_(mask[:, None])",
    "w.grad *= mask[:, None]",
    "w.grad.data = w.grad.data * 2",
    "w.grad.data /= 3",
    "w.grad.index_fill_(0, torch.tensor([3]), 0)",
    "row = w.grad[3]; w.grad.mul_(2); row += 1",
    "w.grad.unsqueeze(0).mul_(2)",
    "old = w.grad.data; w.grad.data = torch.zeros_like(old); w.grad[5] = 1; w.grad.add_(old)",
    "b = torch.zeros_like(w.grad); b += w.grad; w.grad = b; w.grad.data.mul_(0.5)",
    "w.grad = copy.deepcopy(w.grad); w.grad.data[3].zero_()",
    "s = torch.stack([w.grad, w.grad]); s[1] *= -3; w.grad.copy_(s.sum(0))",
    "torch._foreach_mul_([w.grad, torch.ones(1)], 0.5)",
]
OTHER_EDITS = [
    "w.grad.add_(torch.ones_like(w))",
    "w.grad.data.add_(0.01)",
    "w.grad.view(-1)[1::2] = 0.125",
    "w.grad.numpy()[:] += 0.5",
    "w.grad.clamp_(-0.1, 0.1)",
    "w.grad[:, 0] = 0",
    "w.grad.copy_(w.grad - w.grad.mean())",
    "torch.nn.utils.clip_grad_value_([w], 0.2)",
]
READS = [
    "out = w.grad.abs().max()",
    "out = w.grad.data.abs().mean()",
    "out = w.grad.norm(), w.grad.norm(dim=1), w.grad.std()",
    "out = torch.isfinite(w.grad).all(), w.grad.isnan().any()",
    "out = w.grad.view(-1).clone(), torch.cat([w.grad.flatten(), torch.ones(1)])",
    "out = torch.tensor(w.grad.cpu().numpy()), torch.tensor(w.grad.tolist())",
    "out = w.grad[3].clone(), w.grad[3, 0].item(), w.grad[mask].clone()",
    "out = (w.grad != 0).any(1).sum(), (w.grad**2).sum()",
    "out = w.grad.norm(-torch.inf), w.grad.new_ones(3)",
    "with torch.inference_mode(): out = w.grad.abs().max().item(), w.grad.clone()[3].tolist()",
    "x = w.grad.detach().requires_grad_(); x.abs().max().backward(); out = w.grad.requires_grad",
    "out = torch.zeros_like(w.grad).addcmul_(w.grad, w.grad).add_(1).to_dense()",
    "out = (torch.ones_like(w, requires_grad=True) * w.grad).abs().max().item()",
    "out = copy.deepcopy(w.grad).to_dense(), w.grad.clone().add_(1).to_dense()",
]


def run(code, w):
    """Run a line of `ROW_EDITS`, `OTHER_EDITS` or `READS` on `w`, and return its `out`, if any."""
    names = {"w": w, "mask": torch.arange(len(w)) % 3 == 0, "torch": torch, "copy": copy}
    exec(code if w.is_cpu else code.replace("grad.numpy()", "grad.data"), names)
    return names.get("out")
