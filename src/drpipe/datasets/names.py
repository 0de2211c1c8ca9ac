"""Parses patients and eyes from file names, and splits from directory and table names."""

import re
import unicodedata
from functools import lru_cache

from drpipe.datasets.walk import IMAGE

_LEFT = "left l lt os le lefteye links gauche og izquierdo oi esquerdo oe sinistro"
_RIGHT = "right r rt od re righteye rechts droit droite derecho direito destro"
EYES = dict.fromkeys(_LEFT.split(), "left") | dict.fromkeys(_RIGHT.split(), "right")
SPLITS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing", "evaluation", "holdout", "heldout"), "test"),
}
# Also accepted in a split column, but too common as words in paths. Kaggle divides a
# competition's test set into Public and Private.
_SPLIT_VALUES = {
    **SPLITS,
    **dict.fromkeys(("dev", "development", "tune", "tuning", "validate", "public"), "validation"),
    **dict.fromkeys(("eval", "external", "unseen", "private"), "test"),
}
_DERIVED_WORDS = re.compile(
    r"masks?|seg|segmentations?|annotations?|annotated|gt|groundtruths?|overlays?|vessels?"
    r"|crop|crops|cropped|resized|(pre)?processed|enhanced|thumbs|thumbnails?|previews?"
    r"|gaussian|filtered|clahe|equali[sz]ed"
)
# An id, the eye, and an optional view number. An id has a digit, unlike "fundus_left".
_PATIENT_EYE = re.compile(
    r"(\D*\d.*)[_\- ](left|right|l|r|os|od)(?:[_\- ]?\d{1,2})?", re.IGNORECASE
)


def normalize_name(text: str) -> str:
    """Ignore case (Windows), decomposed accents (macOS) and no-break spaces (pasted text)."""
    return unicodedata.normalize("NFC", text).casefold().replace("\xa0", " ")


def strip_extension(name: str) -> str:
    """Without an image extension. Other dots are part of the id."""
    return IMAGE.sub("", name)


def parse_patient_and_eye(name: str) -> tuple[str, str]:
    match = _PATIENT_EYE.fullmatch(strip_extension(name))
    return (match[1], EYES[match[2].lower()]) if match else ("", "")


def parse_split(value: str) -> str | None:
    """The split for a cell such as `Hold-out`, `test set` or `train_2`; None if unknown."""
    words = [word for word in split_words(value) if word not in ("set", "data", "split")]
    splits = {_SPLIT_VALUES.get(word.removesuffix("set")) for word in words}
    if splits == {"train", "validation"}:
        return "train"
    return splits.pop() if len(splits) == 1 else None


@lru_cache(maxsize=1024)
def find_split(parts: tuple[str, ...]) -> str:
    """The split that the innermost of `parts` mentions, as in `b. Testing Set`."""
    for part in reversed(parts):
        words = (word.removesuffix("set") for word in split_words(part))
        if splits := {SPLITS[word] for word in words if word in SPLITS}:
            return splits.pop() if len(splits) == 1 else ""
    return ""


@lru_cache(maxsize=1024)
def split_words(text: str) -> tuple[str, ...]:
    words = " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", text)).lower()
    return tuple(re.sub(r"\b(h[eo]ld) out\b", r"\1out", words).split())


def count_derived_words(parts: tuple[str, ...]) -> int:
    """How many words in `parts` mark a mask or a processed copy of a photograph."""
    return sum(bool(_DERIVED_WORDS.fullmatch(word)) for part in parts for word in split_words(part))
