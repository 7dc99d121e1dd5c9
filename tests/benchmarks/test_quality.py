import numpy as np
import pytest
import torch

from benchmarks import quality
from benchmarks.cache import BenchmarkError
from benchmarks.models import checkpoint


@pytest.mark.parametrize("seed", range(5))
def test_scores_agree_with_torch(seed):
    random = np.random.default_rng(seed)
    reference = (random.standard_normal((30, 50)) * 4 + 1000).astype(np.float32)  # some models' logits are this large
    logits = reference + random.standard_normal(reference.shape).astype(np.float32)
    targets = random.integers(0, 50, 30)
    uneven = (slice(0, 7), slice(7, 30))

    found = quality.score((quality.log_softmax(reference[rows]), logits[rows], list(targets[rows])) for rows in uneven)

    p, q = (torch.distributions.Categorical(logits=torch.tensor(values).double()) for values in (reference, logits))
    assert found.kl == pytest.approx(torch.distributions.kl_divergence(p, q).mean().item(), rel=1e-4)
    assert found.perplexity == pytest.approx((-q.log_prob(torch.tensor(targets))).mean().exp().item(), rel=1e-4)
    assert found.reference_perplexity == pytest.approx(
        (-p.log_prob(torch.tensor(targets))).mean().exp().item(), rel=1e-4
    )
    assert found.same_top_token == pytest.approx((p.mode == q.mode).double().mean().item())
    assert found.tokens == 30


def test_each_scored_row_is_held_against_the_token_after_it(tiny, tmp_path, monkeypatch):
    folder, model = tiny("llama")
    monkeypatch.setattr(quality, "CACHE", tmp_path)
    monkeypatch.setattr(quality, "WINDOW_TOKENS", 32)
    monkeypatch.setattr(quality, "SCORED_ROWS", slice(16, 31))
    text = tmp_path / "text.txt"
    text.write_text("A quick brown fox jumps over the lazy dog, and runs far away.")
    source = checkpoint(str(folder))

    with torch.no_grad():
        found = quality.measure(lambda ids: model(torch.tensor([ids])).logits[0].numpy(), source, text, windows=1)
        ids = torch.tensor(quality.token_windows(source, text, 1))
        loss = model(ids, labels=ids.masked_fill(torch.arange(32) <= 16, -100)).loss

    assert found.kl == pytest.approx(0, abs=1e-5)
    assert found.perplexity == pytest.approx(loss.exp().item(), rel=1e-3)


def test_a_missing_or_short_text_is_refused(tiny, tmp_path):
    source, text = checkpoint(str(tiny("llama").folder)), tmp_path / "text.txt"
    with pytest.raises(BenchmarkError, match="--text"):
        quality.token_windows(source, text, 16)
    text.write_text("xyz")
    with pytest.raises(BenchmarkError, match=r"3 tokens.*8192"):
        quality.token_windows(source, text, 16)
