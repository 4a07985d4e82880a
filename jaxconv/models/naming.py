"""What to call a network, for people. No computation depends on it."""

from difflib import SequenceMatcher

import flax.linen as nn

from jaxconv.models import MODELS, ConvNet, table


def name_of(model: nn.Module) -> str:
    """That of the family whose layers have the same names, or nearly."""
    if not isinstance(model, ConvNet):
        return type(model).__name__
    own = _layer_names(model)
    likeness = {
        name: SequenceMatcher(None, own, _layer_names(family()), autojunk=False).ratio()
        for name, family in MODELS.items()
    }
    best = max(likeness, key=likeness.__getitem__)
    if likeness[best] < 0.6:
        return f"a table of {len(model.layers)} layers"
    return best if likeness[best] == 1 else f"a variant of {best}"


def _layer_names(model: ConvNet) -> list[str]:
    return [name for layer in table.flatten(model.layers) if (name := getattr(layer, "name", ""))]
