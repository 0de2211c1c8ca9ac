"""The label tables of public data sets.

Column names are written as `normalize_header` makes them: lower case, letters and digits only.
"""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass

from drpipe.datasets.grades import Grade, parse_grade, parse_keywords
from drpipe.targets import TargetName


def normalize_header(column: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", column).casefold())


@dataclass(frozen=True)
class Layout:
    name: str
    image: tuple[str, ...] = ()  # one column, or the left eye's and the right eye's
    grade: tuple[str, ...] = ()  # likewise
    scale: TargetName | None = None
    other_columns: tuple[str, ...] = ()  # also required for a match
    name_pattern: str = ""  # required prefix of image names, if the columns are not distinctive
    patient: tuple[str, ...] = ()
    ungradable: int | None = None  # the grade that marks an ungradable image
    parse: Callable[[str], Grade | None] = parse_grade
    has_repeated_names: bool = False  # between the training and the test images


PLAIN = Layout("table")
# Has no header. It is known by the names of its three files.
DDR = Layout("DDR", scale="icdr", ungradable=5)
DDR_FILES = ("train.txt", "valid.txt", "test.txt")

LAYOUTS = (
    # Its `grade` column is the model's, and must never be taken for the label.
    Layout("review", ("image",), ("label",), other_columns=("grade", "reason")),
    Layout("EyePACS", ("image",), ("level",), "icdr", name_pattern=r"\d+_(left|right)"),
    Layout("APTOS", ("idcode",), ("diagnosis",), "icdr", name_pattern=r"[0-9a-f]{12}\b"),
    Layout("Messidor-2", ("imageid",), ("adjudicateddrgrade",), "icdr"),
    Layout(
        "Messidor-2",
        ("idcode",),
        ("diagnosis",),
        "icdr",
        other_columns=("adjudicatedgradable",),
    ),
    Layout(
        "IDRiD",
        ("imagename",),
        ("retinopathygrade",),
        "icdr",
        name_pattern="idrid",
        has_repeated_names=True,
    ),
    Layout(
        "Messidor",
        ("imagename",),
        ("retinopathygrade",),
        "messidor",
        other_columns=("ophthalmologicdepartment",),
    ),
    Layout(
        "Messidor", ("imagename",), ("retinopathygrade",), "messidor", name_pattern=r"\d{8}_\d+_\d+"
    ),
    Layout("DeepDRiD", ("imagepath",), ("lefteyedrlevel", "righteyedrlevel"), "icdr", ungradable=5),
    Layout("DeepDRiD", ("imageid",), ("drlevels",), "icdr", ungradable=5),
    Layout(
        "ODIR",
        ("leftfundus", "rightfundus"),
        ("leftdiagnostickeywords", "rightdiagnostickeywords"),
        "icdr",
        patient=("id",),
        parse=parse_keywords,
    ),
)

# Tables with a label table's columns but no labels: competition templates, and predictions.
TEMPLATE = re.compile(r"submission|_upload\.", re.IGNORECASE)
PREDICTION_COLUMN = "preferable"
