"""What the name of a file, a folder or a cell says about splits."""

import re

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_FILLERS = (
    "set|data|dataset|split|part|images?|imgs?|photos?|pictures?|files?|jpe?gs?|pngs?|labels?"
)
_SPLIT_WORD = re.compile(f"({'|'.join(SPLIT_NAMES)})(?:{_FILLERS})?")


def words_of(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def split_named_in(name: str) -> str | None:
    """The one split among the words of `mnist_train_lmdb`, `trainLabels` or `testset`."""
    parts = {SPLIT_NAMES[x[1]] for x in map(_SPLIT_WORD.fullmatch, words_of(name)) if x}
    return parts.pop() if len(parts) == 1 else None


def is_generic(name: str) -> bool:
    """Whether a name is like `train_images` or `images_part_1`, and no class's like `test_tube`."""
    words = words_of(name)
    return (
        bool(words)
        and name.isascii()
        and all(_SPLIT_WORD.fullmatch(word) or re.fullmatch(_FILLERS, word) for word in words)
    )
