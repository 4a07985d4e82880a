import jaxconv
from jaxconv.cli.options import NetworkOptions
from jaxconv.cli.tables import print_table
from jaxconv.errors import UserError, check_positive, flag


def main(
    model: str,
    /,
    network: NetworkOptions,
    classes: int | None = None,
    image_size: str | None = None,
    bands: int | None = None,
) -> None:
    """Print a network's layers, output shapes, parameters and FLOPs. --help-all lists more flags.

    Args:
        model: A model's name, a run or a saved model.
        image_size: N, or HxW.
        bands: How many.

    Examples:
        jaxconv summary alexnet --image-size 227
    """
    from jaxconv.data.canvas import as_size
    from jaxconv.models import MODELS, ConvNet, by_name, table
    from jaxconv.models.summary import summarize

    check_positive(classes=classes, bands=bands)
    if model.lower() in MODELS:
        net = by_name(model, **network.given())
        side = net.image_size or 64
        shape = side, side, 1 if model.lower() == "lenet" else 3
    else:
        try:
            classifier = jaxconv.load(model)
        except UserError as error:
            raise UserError(f"{error}. The built-in models are {', '.join(MODELS)}") from error
        if network.given():
            raise UserError(f"{model} is already built: leave out {flag(min(network.given()))}")
        assert isinstance(classifier.model, ConvNet)
        net, shape = classifier.model, classifier.preprocessing.input_shape
    height, width = as_size("image_size", image_size) or shape[:2]
    shape = height, width, bands or shape[2]
    rows = summarize(net.with_classes(classes) if classes else net, shape)
    lines = [
        (table.name_of(x.layer), type(x.layer).__name__, _shape(x.output), x.parameters, x.flops)
        for x in rows
    ]
    total = "total", "", "", sum(x.parameters for x in rows), sum(x.flops for x in rows)
    print_table(
        ["layer", "kind", "output", "parameters", "FLOPs an image"],
        [
            (*line[:3], *(f"{number:,}" if number else "" for number in line[3:]))
            for line in [("input", "", _shape(shape), 0, 0), *lines, total]
        ],
        left=2,
    )


def _shape(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))
