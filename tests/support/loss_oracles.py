"""Per-token statistics and divergences in plain PyTorch."""

import torch


def dense_statistics(logits, labels, support_ids=None, score_ids=None):
    counted, safe = labels != -100, labels.clamp(min=0)[..., None]
    log_probs = normalized = logits.log_softmax(-1)
    if support_ids is not None:
        classes = torch.arange(logits.shape[-1], device=logits.device)
        inside = (torch.cat([safe, support_ids], -1)[..., None] == classes).any(-2)
        normalized = logits - logits.masked_fill(~inside, -torch.inf).logsumexp(-1, keepdim=True)
    found = {
        "log_probs": normalized.gather(-1, safe)[..., 0],
        "entropy": -(log_probs.exp() * log_probs.clamp(min=-1e30)).sum(-1),
        "logsumexp": logits.logsumexp(-1),
        "mean_logits": logits.mean(-1).detach(),
        "log_sum_sq_probs": (2 * log_probs).logsumexp(-1).detach(),
    }
    found = {name: value.where(counted, 0) for name, value in found.items()}
    if score_ids is not None:
        scores = normalized.gather(-1, score_ids.clamp(min=0))
        found["score_log_probs"] = scores.where(counted[..., None] & (score_ids >= 0), 0)
    return {**found, "prediction": logits.argmax(-1).where(counted, -1), "is_top1": logits.argmax(-1) == labels}


def dense_divergence(student, teacher, beta):
    s, t = student.log_softmax(-1), teacher.log_softmax(-1)

    def kl(p, q):
        return (p.exp() * (p - q)).sum(-1)

    mixture = ((1 - beta) * s.exp() + beta * t.exp()).log()
    return kl(t, s) if beta == 0 else kl(s, t) if beta == 1 else (1 - beta) * kl(s, mixture) + beta * kl(t, mixture)
