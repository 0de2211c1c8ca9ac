"""Infer patients and eyes from the structure that the paths of a set of images share."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from statistics import median
from typing import NamedTuple

from drpipe.datasets.grades import MAX_CLASS_NUMBER, parse_grades
from drpipe.datasets.names import EYES, normalize_name, parse_patient_and_eye, strip_extension
from drpipe.datasets.walk import File

MIN_PATIENT_COUNT = 5  # fewer groups than this are no evidence of a structure
MIN_COMPLETE_FRACTION = 0.6
MAX_MEDIAN_IMAGES = 16  # for a patient; seven-field photography of both eyes has 14
MAX_MEDIAN_IMAGES_WITHOUT_EYES = 4
MAX_KEY_COUNT = 8  # candidate keys to try, of each kind

_DATE = r"(?:19|20)\d\d[-_.]?(?:0[1-9]|1[0-2])[-_.]?(?:0[1-9]|[12]\d|3[01])"
_TIME = r"[-_ T]?(?:[01]\d|2[0-3])[-_.h]?[0-5]\d(?:[-_.]?[0-5]\d)?(?!\d)"
# Only a date that follows an id: after a leading date, the next number is usually the patient.
_TIMESTAMP = re.compile(rf"(\D*\d.*?)([-_ ]{_DATE})(?:{_TIME}.*)?")
_ANY_DATE = re.compile(rf"(?<!\d){_DATE}(?!\d)")
# Repacking tools keep the original name, with its extension, and append a hash or a counter.
_REPACK_SUFFIX = re.compile(r"[._](?:jpe?g|png|tiff?|bmp)[._-].*", re.IGNORECASE)
_AUGMENTATION_PREFIX = re.compile(
    r"^(?:(?:aug(?:mented)?|[hv]?flip(?:ped)?|mirror(?:ed)?|rot(?:ated?)?|zoom(?:ed)?|copy of)"
    r"\d*[-_ ](?:\d+[-_ ](?=\d+[-_ ]))?)+",
    re.IGNORECASE,
)
_EYE_TOKEN = re.compile(rf"(?<![^\W\d_])({'|'.join(EYES)})(?![^\W\d_])", re.IGNORECASE)
_SEPARATORS = "-_ ."
_TOKEN = re.compile(f"[^{_SEPARATORS}]+")


class Identity(NamedTuple):
    patient: str
    eye: str


def infer_identities(
    files: Sequence[File], stated_eyes: Mapping[File, str], *, for_split: bool
) -> tuple[dict[File, Identity], str]:
    """Each file's patient and eye, and a note if they do not simply follow `ID_EYE` names.

    With `for_split`, a patient's visits are merged, and images may be grouped without known
    eyes. Prediction does neither, because it blends the scores of the images that it groups.
    """
    simple = [Identity(*parse_patient_and_eye(file.name)) for file in files]
    parsed = [
        _parse_name(file.name, identity) for file, identity in zip(files, simple, strict=True)
    ]
    eyes = [
        stated_eyes.get(file) or name.eye or find_directory_eye(file.parts[1:-1])
        for file, name in zip(files, parsed, strict=True)
    ]
    patients = [name.patient for name in parsed]
    has_eyes = 2 * sum(map(bool, eyes)) > len(eyes)
    if (has_eyes or for_split) and not _has_fellow_eyes(patients, eyes):
        for keys in _generate_candidate_keys(files, parsed, has_eyes):
            if _is_patient_key(keys, eyes if has_eyes else None):
                patients = [key or patient for key, patient in zip(keys, patients, strict=True)]
                break
    patients = [_strip_timestamp(patient, keep_date=not for_split) for patient in patients]
    # Recorded splits hold the ids of `ID_EYE` names, so they change only if the groups do.
    patients = prefer_ids([identity.patient for identity in simple], patients)
    identities = [
        Identity(patient, eye if patient else "")
        for patient, eye in zip(patients, eyes, strict=True)
    ]
    note = next(
        (
            f"Inferred {len(set(patients) - {''}):,} patients from the paths: {file.display_path} "
            f"is patient {new.patient}{f', {new.eye} eye' if new.eye else ''}. "
            "A patient column in the label table overrides this."
            for file, old, new in zip(files, simple, identities, strict=True)
            if new.patient != old.patient and new.patient
        ),
        "",
    )
    return dict(zip(files, identities, strict=True)), note


def prefer_ids(preferred: Sequence[str], ids: Sequence[str]) -> list[str]:
    """`ids`, with each replaced by the `preferred` id that covers exactly the same images."""
    pairs = set(zip(preferred, ids, strict=True))
    preferred_counts = Counter(preferred_id for preferred_id, _ in pairs)
    id_counts = Counter(current_id for _, current_id in pairs)
    replacements = {
        current_id: preferred_id
        for preferred_id, current_id in pairs
        if preferred_id
        and current_id
        and preferred_counts[preferred_id] == id_counts[current_id] == 1
        if preferred_id not in id_counts
    }
    return [replacements.get(patient_id, patient_id) for patient_id in ids]


class _Name(NamedTuple):
    patient: str  # set only if the name alone is unambiguous
    eye: str
    rest: str  # the text before the eye, or else after it
    text: str = ""  # the whole name without the eye


def _parse_name(name: str, simple: Identity) -> _Name:
    stem = strip_extension(name)
    text = _AUGMENTATION_PREFIX.sub("", _REPACK_SUFFIX.sub("", stem))
    patient, eye = parse_patient_and_eye(text) if text != stem else simple
    if patient:
        return _Name(patient, eye, patient, patient)
    tokens = list(_EYE_TOKEN.finditer(text))
    if len({EYES[token[0].casefold()] for token in tokens}) != 1:
        return _Name("", "", text, text)
    before, after = text[: tokens[0].start()], text[tokens[0].end() :]
    eye, has_id = EYES[tokens[0][0].casefold()], _has_digit(before)
    is_delimited = has_id and before[-1] in _SEPARATORS and not after[:1].isdigit()
    rest = (before if has_id else after).strip(_SEPARATORS)
    return _Name(rest if is_delimited else "", eye, rest, f"{before} {after}")


@lru_cache(maxsize=1024)
def find_directory_eye(directories: tuple[str, ...]) -> str:
    names = (re.sub(r"[\W_]", "", name).casefold() for name in reversed(directories))
    return next((EYES[name] for name in names if name in EYES), "")


def _has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))


def _strip_timestamp(patient: str, *, keep_date: bool) -> str:
    match = _TIMESTAMP.fullmatch(patient)
    return match[1] + match[2] * keep_date if match else patient


def _group_eyes(keys: Sequence[str], eyes: Sequence[str]) -> list[list[str]]:
    groups = defaultdict(list)
    for key, eye in zip(keys, eyes, strict=True):
        if key:
            groups[normalize_name(key)].append(eye)
    return list(groups.values())


def _has_fellow_eyes(patients: Sequence[str], eyes: Sequence[str]) -> bool:
    """Whether the ids in the names pair eyes, unlike a counter or a name that all patients use."""
    groups = _group_eyes([_strip_timestamp(patient, keep_date=False) for patient in patients], eyes)
    pair_count = sum("left" in group and "right" in group for group in groups)
    return 10 * pair_count > len(groups) and median(map(len, groups)) <= MAX_MEDIAN_IMAGES


def _generate_candidate_keys(
    files: Sequence[File], names: Sequence[_Name], has_eyes: bool
) -> Iterator[list[str]]:
    """Name prefixes in order of decreasing length, directories from the innermost, then each
    single token of the names, and the names' letters."""
    token_ends = [[token.end() for token in _TOKEN.finditer(name.rest)] for name in names]
    longest = min(int(median(map(len, token_ends))), MAX_KEY_COUNT) if names else 0
    # Without eyes, equal names in two directories are not evidence of one patient.
    for length in range(longest if has_eyes else longest - 1, 0, -1):
        yield [
            _filter_id(name.rest[: ends[length - 1]]) if len(ends) >= length else ""
            for name, ends in zip(names, token_ends, strict=True)
        ]
    directories = [
        [part for part in file.parts[1:-1] if not find_directory_eye((part,))] for file in files
    ]
    for level in range(min(max(map(len, directories), default=0), MAX_KEY_COUNT), 0, -1):
        keys = [path[level - 1] if len(path) >= level else "" for path in directories]
        names_at_level = set(keys) - {""}
        grades = parse_grades(names_at_level).values()
        if 2 * sum(grade.value <= MAX_CLASS_NUMBER for grade in grades) <= len(names_at_level):
            # Balanced eyes are evidence enough for directories such as `Smith`.
            yield [key if has_eyes and not _has_digit(key) else _filter_id(key) for key in keys]
    if has_eyes:
        tokens = [_TOKEN.findall(name.text) for name in names]
        for index in range(min(int(median(map(len, tokens))), MAX_KEY_COUNT)):
            yield [_filter_id("".join(parts[index : index + 1])) for parts in tokens]
        yield [" ".join(part for part in parts if not _has_digit(part)) for parts in tokens]


def _filter_id(key: str) -> str:
    return key if _has_digit(_ANY_DATE.sub("", key)) else ""


def _is_patient_key(keys: Sequence[str], eyes: Sequence[str] | None) -> bool:
    """Whether `keys` make many small groups, mostly with as many left eyes as right ones."""
    groups = _group_eyes(keys, eyes or keys)
    if len(groups) < MIN_PATIENT_COUNT or 2 * sum(map(len, groups)) <= len(keys):
        return False
    if eyes:
        complete_count = sum(group.count("left") == group.count("right") > 0 for group in groups)
    else:
        complete_count = sum(len(group) > 1 for group in groups)
    limit = MAX_MEDIAN_IMAGES if eyes else MAX_MEDIAN_IMAGES_WITHOUT_EYES
    return (
        complete_count >= MIN_COMPLETE_FRACTION * len(groups) and median(map(len, groups)) <= limit
    )
