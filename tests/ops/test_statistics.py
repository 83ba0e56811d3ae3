"""The head's per-token statistics, the loss's report and class weights, and distillation, against dense fp64."""

import pytest
import torch
import torch.nn.functional as F

import tpembed
from support import dense_logits, own_part, relative_error, results_of, seeded_mesh, whole
from support.loss_oracles import dense_divergence, dense_statistics
from support.loss_problems import problem
from tpembed.functional import Teacher, linear_cross_entropy, linear_divergence, linear_token_statistics
from tpembed.ops.loss import _sweep, _token_count
from tpembed.testing import run_ranks

IN_EPILOGUE = ("log_probs", "entropy", "logsumexp", "prediction", "is_top1", "mean_logits")
ALL = (*IN_EPILOGUE, "log_sum_sq_probs")


def assert_near(actual, exact, dtype, slack=1):
    assert actual.shape == exact.shape
    if not exact.is_floating_point():
        # Rounded logits may tie where exact ones do not.
        assert (actual == exact).double().mean() >= (0.85 if dtype.itemsize == 2 else 1)
    else:
        allowed = {2: 4 * torch.finfo(dtype).eps, 4: 1e-5, 8: 1e-12}[dtype.itemsize]
        assert relative_error(actual, exact) <= slack * allowed


def leaves(*tensors):
    return [each.detach().clone().requires_grad_() for each in tensors]


def assert_same_statistics(found, ours, expected, exact, differentiated, dtype, slack=1):
    """`ours` and `exact` are the leaves of `found` and of `expected`."""
    for name, value in found._asdict().items():
        if value is not None:
            assert_near(value, expected[name], dtype)
    upstream = {name: torch.randn_like(expected[name]) for name in differentiated}
    sum((getattr(found, name) * grad).sum() for name, grad in upstream.items()).backward()
    sum((expected[name] * grad).sum() for name, grad in upstream.items()).backward()
    for leaf, truth in zip(ours, exact, strict=True):
        assert_near(leaf.grad, truth.grad, dtype, slack)


def small_chunks(monkeypatch, device, leaves_out=False):
    monkeypatch.setattr(_sweep, "chunk_tokens", lambda *_: 4)
    if leaves_out:
        monkeypatch.setitem(_token_count.LEAST_SAVING, device, 1)


def id_lists(labels, vocab):
    """With padding, repeats, the label, class 0 and an empty row."""
    support, scores = torch.randint(-1, vocab, (2, *labels.shape, 5), device=labels.device)
    support[..., 1], scores[..., 1], scores[..., 2], scores[..., 3] = support[..., 0], scores[..., 0], 0, -1
    support[..., ::2, 2], scores[..., 4] = labels.clamp(min=0)[..., ::2], labels.clamp(min=0)
    support[..., 0, :] = -1
    return {"support_ids": support, "score_ids": scores}


@pytest.mark.parametrize("lists", [(), ("score_ids",), ("support_ids", "score_ids")], ids=str)
def test_statistics_and_their_gradients(device, dtype, lists, monkeypatch):
    x, weight, labels = problem(7, 16, 75, device, dtype)
    labels[2] = (x[2].double() @ weight.double().T).argmax()
    small_chunks(monkeypatch, device, leaves_out=len(lists) == 1)
    ids = {name: value for name, value in id_lists(labels, 75).items() if name in lists}
    transform = {"logit_scale": 1.5, "softcap": 3.0 if lists else None}
    ours = leaves(x, weight, torch.randn(75, device=device).to(dtype))
    exact = leaves(*(each.double() for each in ours))
    found = linear_token_statistics(*ours[:2], labels, ALL, bias=ours[2], temperature=0.7, **ids, **transform)
    expected = dense_statistics(dense_logits(*exact, **transform) / 0.7, labels, **ids)
    differentiated = ["log_probs", "entropy", "logsumexp", *["score_log_probs"] * bool(lists)]
    assert_same_statistics(found, ours, expected, exact, differentiated, dtype)
    assert not any(getattr(found, name).requires_grad for name in ALL[3:])


@pytest.mark.parametrize(
    ("trained", "differentiated", "softcap"),
    [(2, ["log_probs"], None), (1, ["log_probs"], 2.0), (1, ["log_probs", "entropy"], None)],
)
def test_statistics_in_the_epilogue(device, epilogue, trained, differentiated, softcap, monkeypatch):
    x, weight, labels = problem(7, 16, 601, device, epilogue)
    labels[0], labels[2] = 600, (x[2].double() @ weight.double().T).argmax()
    # So far above the label that the matmul runs again.
    x[3] *= 20 if softcap is None else 1
    small_chunks(monkeypatch, device, leaves_out=softcap is not None)
    ours, exact = leaves(x, weight), leaves(x.double(), weight.double())
    ours[1].requires_grad_(trained == 2)
    found = linear_token_statistics(*ours, labels, IN_EPILOGUE, softcap=softcap)
    expected = dense_statistics(dense_logits(*exact, softcap=softcap), labels)
    assert_same_statistics(found, ours[:trained], expected, exact[:trained], differentiated, epilogue)


@pytest.mark.parametrize(
    ("frozen", "summed", "uniform", "sweeps"),
    [(False, False, True, 2), (True, False, False, 1), (False, True, True, 1), (False, True, False, 2)],
)
def test_the_logits_are_computed_again_only_where_they_must_be(frozen, summed, uniform, sweeps, monkeypatch):
    x, _, labels = problem(9, 8, 11, "cpu", torch.float64)
    head = tpembed.VocabParallelLMHead(8, 11, bias=True, dtype=torch.float64).requires_grad_(not frozen)
    runs, run = [], _sweep.Sweep.run
    monkeypatch.setattr(_sweep.Sweep, "run", lambda sweep: runs.append(1) or run(sweep))
    upstream = torch.full_like(x[:, 0], -0.3) if uniform else torch.randn_like(x[:, 0])
    upstream[labels == -100] = torch.inf
    trained = [each for each in (x.requires_grad_(), *head.parameters()) if each.requires_grad]
    log_probs = head(x, labels, statistics=("log_probs", "entropy"), _summed=summed).log_probs
    first = torch.autograd.grad(log_probs, trained, upstream, retain_graph=True)
    assert len(runs) == sweeps
    expected = torch.autograd.grad(dense_statistics(head(x), labels)["log_probs"], trained, upstream)
    torch.testing.assert_close([first, torch.autograd.grad(log_probs, trained, upstream)], [expected] * 2)


def test_ties_masked_classes_and_rows_of_several_blocks(device):
    x, weight, labels = problem(4, 4, 4200, device)
    bias = torch.zeros(4200, device=device)
    bias[:4100], weight[4190], weight[4120], x[3] = -torch.inf, 9 * x[0], 9 * x[0], 0
    x[2], labels[:] = x[0], torch.tensor([4120, -100, 4190, 4100])
    ours, exact = leaves(x, weight), leaves(x.double(), weight.double())
    found = linear_token_statistics(*ours, labels, set(ALL) - {"mean_logits"}, bias=bias)
    assert found.prediction.tolist() == [4120, -1, 4120, 4100]
    expected = dense_statistics(dense_logits(*exact, bias.double()), labels)
    # The tied rows' gradients cancel, which leaves the rounding of their large logits. A GPU's draws show that.
    slack = 30 if device == "cuda" else 1
    assert_same_statistics(found, ours, expected, exact, ["log_probs", "entropy"], torch.float32, slack)

    def divergence(x):
        return linear_divergence(x, weight, Teacher(teacher_x, weight, bias), bias=bias, beta=beta)

    teacher_x, seen = torch.randn_like(x), weight[4100:].double()
    for beta in (0, 0.3, 1):
        truth = results_of(lambda x: dense_divergence(x @ seen.T, teacher_x.double() @ seen.T, beta).mean(), x.double())  # noqa: B023
        for actual, wanted in zip(results_of(divergence, x), truth, strict=True):
            assert_near(actual, wanted, torch.float32, slack)


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 3)])
def test_any_shape_with_no_labels(shape):
    x, weight = torch.randn(*shape, 4, requires_grad=True), torch.randn(5, 4)
    scored = torch.zeros(*shape, 2, dtype=torch.int32)
    found = linear_token_statistics(x, weight, statistics=["entropy", "prediction"], score_ids=scored)
    expected = dense_statistics(x @ weight.T, scored[..., 0].long(), score_ids=scored.long())
    assert found.log_probs is None
    for name in ("entropy", "prediction", "score_log_probs"):
        torch.testing.assert_close(getattr(found, name), expected[name])
    loss = linear_divergence(x, weight, Teacher(x, weight), beta=0.5)
    torch.testing.assert_close(loss, torch.zeros(()))
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (found.entropy, expected["entropy"])))


def dense_weighted_loss(logits, labels, class_weights, reduction, label_smoothing, z_loss):
    """The loss, and its report."""
    found, shares = dense_statistics(logits, labels), class_weights[labels.clamp(min=0)] * (labels != -100)
    options = {"weight": class_weights, "reduction": reduction, "label_smoothing": label_smoothing}
    loss = F.cross_entropy(logits.movedim(-1, 1), labels, **options)
    report = [found["entropy"], found["is_top1"].double(), z_loss * found["logsumexp"].square() * shares]
    if reduction != "none":
        counts = [(labels != -100).sum()] * 2 + [shares.sum()] if reduction == "mean" else [1] * 3
        report = [each.sum() / count for each, count in zip(report, counts, strict=True)]
    return loss + report[2], report


@pytest.mark.parametrize(("reduction", "smoothing"), [("mean", 0.0), ("mean", 0.2), ("sum", 0.0), ("none", 0.2)])
def test_class_weights_and_the_report(device, epilogue, reduction, smoothing, monkeypatch):
    x, weight, labels = problem(7, 16, 201, device, epilogue)
    labels[2] = (x[2].double() @ weight.double().T).argmax()
    small_chunks(monkeypatch, device)
    class_weights = torch.rand(201, device=device) / 20
    class_weights[labels[0]] = 0
    options = {"reduction": reduction, "label_smoothing": smoothing, "z_loss": 0.05}
    ours, exact = leaves(x, weight), leaves(x.double(), weight.double())
    loss, report = linear_cross_entropy(*ours, labels, class_weights=class_weights, report=True, **options)
    truth, expected = dense_weighted_loss(dense_logits(*exact), labels, class_weights.double(), **options)
    upstream = torch.randn_like(truth)
    (loss * upstream).sum().backward()
    (truth * upstream).sum().backward()
    assert not any(each.requires_grad for each in report)
    for pair in zip(
        [loss, *report, *(e.grad for e in ours)], [truth, *expected, *(e.grad for e in exact)], strict=True
    ):
        assert_near(*pair, epilogue)


@pytest.mark.parametrize(("beta", "reduction"), [(0.0, "mean"), (1.0, "sum"), (0.3, "none")])
def test_divergence(device, dtype, beta, reduction, monkeypatch):
    x, weight, labels = problem(7, 16, 75, device, dtype)
    # The teacher is wider, has a cap of its own, and need not have the student's dtype.
    *teacher, _ = problem(7, 24, 75, device, torch.float32 if beta == 1 else dtype)
    teacher = Teacher(*leaves(*teacher, torch.randn(75, device=device).to(teacher[0].dtype)), 0.8, 3.0)
    small_chunks(monkeypatch, device, leaves_out=beta == 0)
    mask, transform = labels != -100, {"logit_scale": 1.2, "softcap": 4.0 if beta else None}
    ours = leaves(x, weight, torch.randn(75, device=device).to(dtype))
    exact = leaves(*(each.double() for each in ours))
    options = {"mask": mask, "beta": beta, "temperature": 1.5, "reduction": reduction, "report": True}
    loss, report = linear_divergence(*ours[:2], teacher, bias=ours[2], **options, **transform)
    logits = dense_logits(*exact, **transform) / 1.5
    target = dense_logits(*(each.detach().double() for each in teacher[:3]), 0.8, 3.0) / 1.5
    truth = [dense_divergence(logits, target, beta) * mask, dense_statistics(logits, labels)["entropy"]]
    if reduction != "none":
        truth = [each.sum() / (mask.sum() if reduction == "mean" else 1) for each in truth]
    upstream = torch.randn_like(truth[0])
    (loss * upstream).sum().backward()
    (truth[0] * upstream).sum().backward()
    assert all(each.grad is None for each in teacher[:3])
    for pair in zip([loss, report.entropy, *(e.grad for e in ours)], [*truth, *(e.grad for e in exact)], strict=True):
        assert_near(*pair, min(dtype, teacher.x.dtype, key=lambda each: each.itemsize))


def sharded_heads_match_dense(vocab, sequence_parallel):
    mesh, device = seeded_mesh()
    factory = {"device": device, "dtype": torch.float64}
    dense, dense_teacher = torch.nn.Linear(8, vocab, **factory), torch.nn.Linear(12, vocab, **factory)
    with torch.no_grad():
        # A tie between two shards.
        dense.weight[[0, -1]], dense.bias[[0, -1]] = 0, 2
    head, teacher = (
        tpembed.VocabParallelLMHead.from_module(each, mesh=mesh, sequence_parallel=sequence_parallel)
        for each in (dense, dense_teacher)
    )
    x, teacher_x = 3 * torch.randn(2, 6, 8, **factory), torch.randn(2, 6, 12, **factory)
    labels = torch.randint(vocab, (2, 6), device=device)
    labels[:, 1] = -100
    ids, class_weights, mask = id_lists(labels, vocab), torch.rand(vocab, **factory), labels != -100
    smoothed = {"reduction": "mean", "label_smoothing": 0.1, "z_loss": 0.1}
    whole_teacher = Teacher(teacher_x, dense_teacher.weight, dense_teacher.bias)

    def ours(x):
        found = head(x, labels, statistics=ALL, temperature=2.0, **ids)._asdict()
        loss, report = head(x, labels, class_weights=class_weights, report=True, **smoothed)
        target = teacher(own_part(teacher_x, sequence_parallel), as_teacher=True)
        pairs = ((target, 0), (target, 0.4), (target, 1), (whole_teacher, 0))
        divergences = [head(x, teacher=each, mask=mask, beta=beta) for each, beta in pairs]
        return [*(found[name] for name in sorted(found)), loss, *report, *divergences]

    def exact(x):
        found = dense_statistics(dense(x) / 2, labels, **ids)
        loss, report = dense_weighted_loss(dense(x), labels, class_weights, **smoothed)
        target = dense_teacher(teacher_x).detach()
        divergences = [dense_divergence(dense(x), target, beta)[mask].mean() for beta in (0, 0.4, 1, 0)]
        return [*(found[name] for name in sorted(found)), loss, *(each.detach() for each in report), *divergences]

    part, x = leaves(own_part(x, sequence_parallel), x)
    results = ours(part), exact(x)
    torch.testing.assert_close(*results)
    for outputs in results:
        sum(each.sin().sum() for each in outputs if each.requires_grad).backward()
    torch.testing.assert_close(part.grad, own_part(x.grad, sequence_parallel))
    torch.testing.assert_close([whole(head.weight.grad), whole(head.bias.grad)], [dense.weight.grad, dense.bias.grad])
    assert teacher.weight.grad is None

    with pytest.raises(ValueError, match="shard both on one mesh"):
        linear_divergence(x, dense.weight, teacher(own_part(teacher_x, sequence_parallel), as_teacher=True))


@pytest.mark.ranks
@pytest.mark.parametrize(("ranks", "vocab", "sequence_parallel"), [(2, 11, False), (2, 11, True), (4, 5, False)])
def test_sharded_heads(ranks, vocab, sequence_parallel):
    """Five classes leave the last of four ranks with none."""
    run_ranks(sharded_heads_match_dense, ranks, args=(vocab, sequence_parallel))


def teacher_outlives_fsdps_gather():
    from torch.distributed.fsdp import fully_shard

    mesh, device = seeded_mesh(1, dp_shard=2)
    head, teacher = (tpembed.VocabParallelLMHead(8, 12, device=device) for _ in range(2))
    x = torch.randn(5, 8, device=device)
    expected = dense_divergence(head(x), teacher(x), 0).mean()
    fully_shard(teacher, mesh=mesh["dp_shard"], reshard_after_forward=True)
    target = teacher(x, as_teacher=True)
    teacher.reshard()
    torch.testing.assert_close(head(x, teacher=target), expected)


@pytest.mark.ranks
def test_a_teacher_under_fsdp():
    run_ranks(teacher_outlives_fsdps_gather, 2)


def test_compiled():
    x, _, labels = problem(6, 8, 11, "cpu")
    head, teacher = tpembed.VocabParallelLMHead(8, 11), tpembed.VocabParallelLMHead(8, 11)

    def step(x):
        found = head(x, labels, statistics=("log_probs", "entropy"))
        loss, report = head(x, labels, report=True)
        alone = head(x, labels, statistics=("log_probs",)).log_probs
        divergence = head(x, teacher=teacher(x, as_teacher=True), beta=0.5)
        return found.log_probs * found.entropy + alone.square() + loss * report.entropy + divergence

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(results_of(compiled, x), results_of(step, x))


LABELS, TEACHER = torch.tensor([0, 1]), Teacher(torch.ones(2, 4), torch.ones(5, 4))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"statistics": "entropy"}, ValueError, "list of names"),
        ({"statistics": ["perplexity"]}, ValueError, "perplexity"),
        ({"statistics": ["log_probs"]}, ValueError, "need labels"),
        ({"statistics": [], "z_loss": 0.1}, ValueError, "z_loss does not go with statistics"),
        ({"statistics": [], "score_ids": LABELS}, ValueError, "one more dimension"),
        ({"statistics": [], "score_ids": LABELS[:, None] + 4}, IndexError, "token id 5"),
        ({"statistics": [], "temperature": 0}, ValueError, "temperature"),
        ({"score_ids": LABELS[:, None]}, ValueError, "score_ids needs statistics"),
        ({"report": True}, ValueError, "report needs teacher or labels"),
        ({"labels": LABELS, "mask": LABELS}, ValueError, "mask does not go with labels"),
        ({"labels": LABELS, "class_weights": torch.ones(4)}, ValueError, r"shape \(5,\)"),
        ({"labels": LABELS, "class_weights": torch.ones(5, requires_grad=True)}, ValueError, "no gradient"),
        ({"teacher": torch.ones(2, 5)}, TypeError, "as_teacher=True"),
        ({"teacher": TEACHER, "labels": LABELS}, ValueError, "labels does not go with teacher"),
        ({"teacher": TEACHER, "beta": 2}, ValueError, "beta"),
        ({"teacher": TEACHER, "mask": torch.ones(2)}, TypeError, "bool or integer"),
        ({"teacher": TEACHER._replace(weight=torch.ones(6, 4))}, ValueError, "vocabulary of 6"),
        ({"teacher": TEACHER._replace(x=torch.ones(3, 4))}, ValueError, r"has \(3,\) tokens"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        tpembed.VocabParallelLMHead(3, 5)(torch.ones(2, 3), **arguments)
