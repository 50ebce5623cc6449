"""How a layer's auxiliary loss reaches the gradients, and ``moecore.aux_loss``.

The sum that ``aux_loss`` returns has no graph into the calls. It is the newest node of the loss, so its backward step
runs first, and only notes the gradient that it got. Each call's output has a gate, which sends that gradient into the
call's own loss when the backward pass comes through. So a call whose output is not in the pass is never touched.
At the end of the pass, such a call is taken out of the sum's value too.

``book`` keeps one layer's records, ``total`` adds up a model's, and ``compiled`` does both under ``torch.compile``.
"""
