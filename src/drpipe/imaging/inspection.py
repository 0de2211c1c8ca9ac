"""The status and measurements that preprocessing returns for one photograph."""

from typing import Literal

from drpipe.spec import Spec

ContrastFilter = Literal["none", "gaussian", "clahe", "equalized"]


class DicomHashes(Spec):
    """Hashes of the tags that distinguish patients with one PatientID; "" for an absent tag."""

    study: str = ""
    name: str = ""
    birth_date: str = ""
    sex: str = ""


class Inspection(Spec):
    status: Literal["ok", "ungradable", "unreadable"]
    reason: str = ""
    flags: tuple[str, ...] = ()  # warnings on a graded image: "dim", "hazy", "blurred", "greyscale"
    width: int = 0  # of the upright original
    height: int = 0
    box: tuple[float, float, float] = (0, 0, 0)  # the crop's left, top and side in the original
    outline: tuple[float, ...] = ()  # the lit area's shape, which identifies the camera
    brightness: float = 0
    contrast: float = 0
    sharpness: float = 0
    contrast_filter: ContrastFilter = "none"  # the most probable one
    is_filter_certain: bool = False
    fingerprint: str = ""  # robust to re-encoding and resizing
    patient: str = ""  # a pseudonym, from DICOM tags
    eye: Literal["left", "right", ""] = ""  # from DICOM tags
    dicom: DicomHashes | None = None  # None for other formats
