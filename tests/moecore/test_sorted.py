import pytest
import torch
import torch.nn.functional as F

import moecore
from tests.moecore.layers import seed, with_gradients  # noqa: F401


@pytest.mark.parametrize("counts", [[3, 0, 5, 2], [0, 0, 0, 0], [0, 1, 0, 4]])
@pytest.mark.parametrize("weighted", [False, True])
def test_matches_a_loop_over_the_experts_and_pads_with_zeros(counts, weighted):
    shapes = (10, 6), (4, 8, 6), (4, 6, 4), (4, 8), (4, 6), (10,)
    leaves = rows, w_in, w_out, b_in, b_out, weights = [torch.randn(shape, requires_grad=True) for shape in shapes]
    outputs = []
    for e, run in enumerate(rows[: sum(counts)].split(counts)):
        gate, up = F.linear(run, w_in[e], b_in[e]).chunk(2, dim=1)
        outputs.append(F.linear(F.gelu(gate) * up, w_out[e], b_out[e]))
    expected = F.pad(torch.cat(outputs), (0, 0, 0, 10 - sum(counts))) * (weights[:, None] if weighted else 1)
    wanted = with_gradients(expected, *leaves[: 5 + weighted])
    options = {"activation": "geglu", "weights": weights if weighted else None}
    for run in moecore.sorted_experts, torch.compile(moecore.sorted_experts, fullgraph=True, backend="eager"):
        y = run(rows, torch.tensor(counts), w_in, w_out, b_in, b_out, **options)
        found = with_gradients(y, *leaves[: 5 + weighted])
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("counts", [[1, 2, 0], [2, 2], [-1, 2], [1.0, 2.0]])
def test_counts_that_do_not_fit_are_refused(counts):
    with pytest.raises(ValueError, match="counts must"):
        moecore.sorted_experts(torch.zeros(3, 4), counts, torch.zeros(2, 8, 4), torch.zeros(2, 4, 4))
