"""Loops on which a trial could go wrong, each as the body of a function for `check_body`."""

import pytest
import torch

from tests.autofuse.comparing import CALLS, check_body, fusing_everything

FUSED = {
    "a variable that only takes another's old value": """
        cur, h = z, z
        for t in range(n):
            prev = cur
            cur = x[t] * 2
            h = (h + cur).tanh()
    """,
    "a variable that has a list's last entry but one": """
        h, ys = z, []
        for t in range(n):
            prev = h
            h = (h + x[t]).tanh()
            ys.append(h)
    """,
    "an object that is replaced and handed to a variable": """
        h, f = z, lambda: 0
        for t in range(n):
            old = f
            h = (h + x[t]).tanh()
            f = lambda y=h: y
        r = old()
    """,
    "attributes that hand a tensor on": """
        h = self.a = self.b = z
        for t in range(n):
            c = self.b
            self.b = self.a
            self.a = x[t] * 2
            h = (h + x[t]).tanh()
    """,
    "a list of which only some entries have gradients": """
        frames = [u.detach() if k < 5 else u for k, u in enumerate(x)]
        ys = []
        for u in frames:
            ys.append(u.sin())
    """,
    "an input that is overwritten before the backward pass": """
        w = torch.zeros_like(x); h = z
        for k in range(2):
            w.copy_(more[k:k+n])
            for t in range(n):
                h = (h * self.gain + w[t]).sin()
    """,
    "an endless loop that an exception ends": """
        h = z.detach() * 0
        try:
            for t in itertools.count():
                h = h + 1
                if h.sum() > 200: raise KeyError
        except KeyError: pass
    """,
    "an exception in the last step that is suppressed": """
        h = z; w = words.clone(); w[-1] = 1000
        with contextlib.suppress(IndexError):
            for t in range(n):
                u = more[w[t], 0]
                y = h = (h + u).tanh()
    """,
    "an integer that grows too large for torch": """
        h = z
        try:
          for t in range(n):
            h = (h + x[t] / 30**t).tanh()
        except Exception as e: err = repr(e)
    """,
    "a float that grows too large for its dtype": """
        h = z
        try:
          for t in range(n):
            h = (h + x[t].float().masked_fill(mask[t], 1000.0**t)).tanh()
        except Exception as e: err = repr(e)
    """,
    "a new view of one tensor in a list at each step": """
        ys = []; h = z
        for t in range(n):
            h = (h + x[t]).tanh()
            ys.append(z[0])
    """,
    "entries that are not contiguous": """
        ys = []; h = z
        for t in range(n):
            h = (h + x[t]).tanh()
            ys.append(h.t())
        r = ys[5].t().view(-1)
    """,
    "a list that is repeated in place": """
        ys = []; h = z
        for t in range(n):
            h = (h + x[t]).tanh()
            ys.append(h)
        ys *= 2
    """,
    "state that loses its gradient": """
        h = z; a = z; b = z; c = z; ys = []
        for t in range(n):
            ys.append(c * 1)
            c = b * 1; b = a * 1; a = h * 1; h = more[t] * 1
    """,
    "a list that has an object which the step changes": """
        s = State(z); fr = [State(z)] * 5 + [s] * n; h = z
        for d in fr:
            s.h = (s.h + d.h).tanh()
    """,
    "an entry that is a key of a dict": """
        fr = [z] * 6 + [z * 1] * 12; h = z; table = {z: 2}
        for u in fr:
            h = (h + u * table.get(u, 3)).tanh()
    """,
    "entries of an enumeration": """
        import enum
        E = enum.Enum('E', 'a b'); fr = [E.a] * 18; h = z
        for u in fr:
            h = (h + (2 if u == E.a else 3)).tanh()
        del E, fr, u, enum
    """,
    "a list of indices": """
        h = z; out = torch.zeros_like(x)
        for t in list(range(n))[::-1]:
            out[t] = h = (h + x[t]).tanh()
    """,
    "the type of the index by map": """
        h = z
        for t in range(n):
            h = (h + x[t] * (2 if int in map(type, [t]) else 1)).tanh()
    """,
    "first steps that do nothing": """
        h = z
        for t in range(n):
            if t < 5: continue
            h = (h + x[t]).tanh()
    """,
    "a while with an else": """
        for k in range(2):
            t = 0; h = z
            while t < n:
                h = (h + x[t]).tanh(); t += 1
                if k == 0 and t == 12: break
            else:
                done = k
                break
    """,
    "a choice that changes a list of the step's own": """
        h = z.detach()
        for t in range(n):
            parts = [more[t], more[t + 1]]
            y = parts.pop() if t % 2 else h
            h = (h + y + parts[-1]).tanh()
    """,
    "a choice that advances an iterator of the step's own": """
        h = z.detach()
        for t in range(n):
            it = iter([more[t], more[t + 1]])
            y = next(it) if t % 2 else h
            h = (h + y + next(it)).tanh()
    """,
    "indices from a NumPy array": """
        h = z; out = torch.zeros_like(x); ks = []
        for t in np.arange(1, n)[::-1]:
            out[t - 1] = h = (out[t] + x[t] * (t + 1) / 9).tanh()
            ks.append(2 * t - 1)
    """,
    "a view without gradients beside one with them": """
        h = z
        for t in range(n):
            with torch.no_grad():
                a = xb.transpose(0, 1)[t] * 2
            h = (h + a + xb.transpose(0, 1)[t]).tanh()
    """,
}

MAY_STAY_PLAIN = {
    "a tuple as an index": """
        big = x.repeat(1, 1, 200)
        ys = []
        for t in range(n):
            idx = (t, 0)
            ys.append(big[idx])
    """,
    "a tensor whose data is set": """
        h = z.detach().clone()
        for t in range(n):
            h.data = (h + more[t]).tanh()
    """,
    "a hook on an old tensor": """
        h = z; w = self.gain * 1
        for t in range(n):
            w.register_hook(lambda g: g * 0.5)
            h = (h * w + x[t]).tanh()
    """,
    "a write through NumPy": """
        h = z; w = torch.zeros(3)
        for t in range(n):
            w.numpy()[0] += 1
            h = (h * w + x[t]).tanh()
    """,
    "an array that has the memory of an output": """
        a = np.ones(n + 1); w = torch.from_numpy(a); h = z.detach()
        for t in range(n):
            h = (h * a[t] + more[t]).tanh()
            w[t + 1] = h.sum()
    """,
    "an old tensor that changes its shape": """
        h = z; w = torch.zeros(3)
        for t in range(n):
            w.unsqueeze_(0)
            h = (h + x[t]).tanh()
    """,
    "a growing list that is given to torch's Python": """
        from torch.utils._pytree import tree_leaves
        h = z; ys = []
        for t in range(n):
            ys.append(h)
            h = (h + x[t] / len(tree_leaves(ys))).tanh()
    """,
    "a view in a list of a frame that is written later": """
        out = more.clone(); ys = [out[0]]; zs = []
        for t in range(n):
            out[t] += 1
            zs.append(ys[-1] * 1)
            ys.append(out[t + 1])
    """,
    "objects that are compared by identity": """
        a = Meter(); a.total = z; cur = a; h = z
        for t in range(n):
            h = (h + cur.total * (2 if cur == a else 3)).tanh()
            cur = Meter(); cur.total = h; a = cur
    """,
    "a tensor that is made from a number at each step": """
        ys = []; h = z
        for t in range(n):
            h = (h + x[t]).tanh()
            ys.append((h, torch.distributions.Normal(h, 1.0)))
    """,
    "a function that takes the gradient of an entry": """
        h, ys = z, []
        for t in range(n):
            h = (h + x[t]).tanh()
            ys.append(h)
        g = torch.autograd.grad(sum(ys).sum(), ys[3], retain_graph=True)
    """,
    "an output that is also read detached": """
        out = torch.zeros_like(x)
        for t in range(n):
            if t >= 3:
                y = out.detach()[t - 1]
                out[t] = y + x[t]
    """,
    "an output whose frames share their memory": """
        out = torch.zeros_like(z).expand(n, -1, -1); h = z.detach()
        for t in range(n):
            out[t] = h = (h + more[t]).tanh()
    """,
    "two writes to one old tensor by different views": """
        a = z.detach().clone()
        for t in range(n):
            a.mul_(0.5)
            a = more[t]
            a.mul_(0.5)
    """,
    "a variable that is written to and then takes an old entry": """
        a, h = z.detach().clone(), z
        frames = [*map(torch.clone, more)]
        for t in range(n):
            a += 1
            h = (h + a).tanh()
            a = frames[t]
    """,
    "a changing number as the key of a cache": """
        h = z; scale = functools.lru_cache(lambda k: k / 9)
        for t in range(n):
            h = (h + x[t] * scale(t * 0.5)).tanh()
    """,
}


@pytest.mark.parametrize("name", FUSED | MAY_STAY_PLAIN)
def test_it_means_what_the_original_does(name, tmp_path):
    with fusing_everything():
        records = check_body(
            (FUSED | MAY_STAY_PLAIN)[name], tmp_path, "", [torch.float64], CALLS[:2]
        )
    assert name in MAY_STAY_PLAIN or any(record.fused_steps for record in records)
