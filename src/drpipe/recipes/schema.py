"""A recipe: all that decides what model comes out of some data."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    ValidationInfo,
    field_validator,
    model_validator,
)

from drpipe.classifiers.balance import Balance
from drpipe.classifiers.classifier import Classifier
from drpipe.features.extractor import Descriptor, Extractor, View
from drpipe.imaging.augment import Augmentation
from drpipe.kinds import get_kind, list_kinds
from drpipe.networks.embedding import Embedding
from drpipe.networks.spec import Detectors, Network, OnFeatures, Registered, Ricnn
from drpipe.spec import Spec, optional_field
from drpipe.targets import TargetName

CROP_SIZE = 512
STOP_SHARE, MAX_STOP_IMAGES = 0.1, 500
METHOD_KEYS = ("features", "augment", "copies", "balance_networks", "pca", "classifiers")
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][\w-]*$")]


def _parse_extractor(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return get_kind(Extractor, settings.get("kind")).model_validate(settings)


AnyExtractor = Annotated[SerializeAsAny[Extractor], BeforeValidator(_parse_extractor)]


class Range(Spec):
    """For random and Optuna search. Whole numbers at both ends give whole numbers."""

    low: int | float
    high: int | float
    log: bool = False

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.low > self.high or (self.log and self.low <= 0):
            raise ValueError("needs low <= high, and low > 0 on a log scale")
        return self


class SearchSpace(Spec):
    """A kind of classifier, and the values that the search may give its parameters."""

    kind: str
    inputs: tuple[Name, ...] = ()  # features to join; by default all that feed no network
    separately: bool = False  # try each input alone instead
    balance: tuple[Balance, ...] = Field(("none",), min_length=1)
    space: dict[str, Annotated[list[Any], Field(min_length=1)] | Range] = Field(
        default_factory=dict, validate_default=True
    )

    @property
    def classifier_type(self) -> type[Classifier]:
        return get_kind(Classifier, self.kind)

    @field_validator("space", mode="before")
    @classmethod
    def _complete_space(cls, space: Any, info: ValidationInfo) -> Any:
        """Lists every parameter, so that a stored recipe depends on no default."""
        if not isinstance(space, dict) or info.data.get("kind") not in list_kinds(Classifier):
            return space
        schema = get_kind(Classifier, info.data["kind"])
        space, defaults = schema.default_space | space, schema().model_dump(mode="json")
        space |= {key: [value] for key, value in defaults.items() if key not in space}
        return {k: v if isinstance(v, list | dict | Range) else [v] for k, v in space.items()}

    @model_validator(mode="after")
    def _check_parameters(self) -> Self:
        schema = self.classifier_type
        for key, values in self.space.items():
            if key not in schema.model_fields:
                known = ", ".join(schema.model_fields) or "none"
                raise ValueError(f"{self.kind} has no parameter {key!r}; it has: {known}")
            for value in [values.low, values.high] if isinstance(values, Range) else values:
                schema(**{key: value})
        return self


class Search(Spec):
    method: Literal["grid", "random", "optuna"] = "grid"
    trials: PositiveInt | None = None
    seconds: PositiveFloat | None = None
    parallel_trials: PositiveInt = 4  # of Optuna, which proposes from the results before these
    folds: int = Field(5, ge=2, le=20)
    objective: Literal["qwk", "accuracy"] = "qwk"
    combine: Literal["best", "average"] = "best"  # average: the best trial of every classifier
    unseen: float = Field(0.2, ge=0.1, le=0.5, multiple_of=0.1)  # never shown to a network
    max_unseen: int = optional_field(2000, ge=50)  # images; limits `unseen` on a large set
    exact_rows: PositiveInt = 10_000  # above this, kernels are approximated
    landmarks: PositiveInt = 2048

    def get_reserved_shares(self, image_count: int) -> tuple[float, float]:
        """Of the training images: those unseen by networks, and those that validate them."""
        if self.unseen * image_count <= self.max_unseen:
            return self.unseen, STOP_SHARE
        return self.max_unseen / image_count, min(STOP_SHARE, MAX_STOP_IMAGES / image_count)


class Plan(Spec):
    """A built-in recipe whose METHOD_KEYS apply instead, if the data and the hardware suit it."""

    recipe: Name
    min_images: PositiveInt  # labelled ones
    gpu: bool = False  # whether it needs one
    overrides: tuple[str, ...] = ()  # of that recipe, as KEY=VALUE


class Promotion(Spec):
    """The lowest test metrics with which a version becomes the champion."""

    min_sensitivity: float | None = Field(None, ge=0, le=1)
    min_specificity: float | None = Field(None, ge=0, le=1)
    min_qwk: float | None = Field(None, ge=0, le=1)


class Recipe(Spec):
    description: str = ""
    task: TargetName | None = None  # by default, the scale of the labels
    quality_gate: str | None = optional_field(None)  # a model that refuses images
    min_crop_size: int = Field(CROP_SIZE, ge=64, le=2048)
    features: dict[Name, AnyExtractor] = Field(min_length=1)
    augment: Augmentation = Augmentation()
    copies: int = Field(0, ge=0, le=16)  # augmented copies of each training image, cached
    balance_networks: Balance = "none"
    pca: PositiveInt | None = None
    classifiers: dict[Name, SearchSpace] = Field(min_length=1)
    search: Search = Search()
    grade_by: Literal["cuts", "vote"] = "cuts"  # fitted cut points, or the classifier's own grade
    fellow_eye: bool = True
    sensitivity: float = Field(0.9, gt=0, lt=1)
    seed: int = Field(0, ge=0, lt=2**31)
    plans: tuple[Plan, ...] = optional_field(())  # the first that suits is used
    promotion: Promotion | None = optional_field(None)

    @property
    def largest_view(self) -> int:
        return max((f.size for f in self.features.values() if isinstance(f, View)), default=0)

    @property
    def crop_size(self) -> int:
        return max(self.min_crop_size, self.largest_view)

    @property
    def networks(self) -> dict[str, Network]:
        return {name: spec for name, spec in self.features.items() if isinstance(spec, Network)}

    @property
    def detectors(self) -> dict[str, Detectors]:
        return {name: spec for name, spec in self.features.items() if isinstance(spec, Detectors)}

    @property
    def learned(self) -> dict[str, Network | Detectors]:
        """The trained features, whose rows begin with their own score and grade."""
        return self.networks | self.detectors

    @property
    def in_sample_names(self) -> set[str]:
        """The learned features that have no out-of-fold outputs, and so need unseen patients."""
        return {*self.networks, *(name for name, spec in self.detectors.items() if spec.folds == 1)}

    def needs_seen_rows(self, unseen_count: float) -> bool:
        """Whether classifiers also train on the images that networks learned from. Beside enough
        unseen ones, these add only overfitted features, which are slow to extract."""
        has_enough = unseen_count >= 0.75 * self.search.max_unseen  # folds vary in size
        return not (has_enough and self.features.keys() == self.in_sample_names)

    def list_input_sets(self, entry: SearchSpace) -> list[tuple[str, ...]]:
        consumed = {spec.input for spec in self.features.values() if isinstance(spec, OnFeatures)}
        inputs = entry.inputs or tuple(name for name in self.features if name not in consumed)
        return [(name,) for name in inputs] if entry.separately else [inputs]

    @model_validator(mode="after")
    def _check_network_inputs(self) -> Self:
        for name, network in self.learned.items():
            if not isinstance(network, OnFeatures):
                if self.balance_networks == "smote":
                    raise ValueError(f"SMOTE needs features, and {name} takes images; use weights")
                continue
            source = self.features.get(network.input)
            if not isinstance(source, Descriptor | Embedding | Registered):
                raise ValueError(f"features.{name}.input must name an embedding or a descriptor")
            if isinstance(network, Ricnn) and len(getattr(source, "shape", ())) != 3:
                raise ValueError(f"features.{name}.input must give maps; set its `maps` key")
        return self

    @model_validator(mode="after")
    def _check_search(self) -> Self:
        for name, entry in self.classifiers.items():
            for inputs in self.list_input_sets(entry):
                if unknown := set(inputs) - set(self.features):
                    raise ValueError(f"classifiers.{name}.inputs: no features named {min(unknown)}")
                is_one_network = len(inputs) == 1 and isinstance(
                    self.features[inputs[0]], Network | Detectors | Registered
                )
                if entry.classifier_type.reads_network_output and not is_one_network:
                    raise ValueError(f"classifiers.{name}.inputs must name exactly one network")
            has_range = any(isinstance(values, Range) for values in entry.space.values())
            if has_range and self.search.method == "grid":
                raise ValueError(f"classifiers.{name} has a range: set search.method=optuna")
        if self.search.combine == "average" and self.grade_by == "vote":
            raise ValueError("an average of classifiers has no vote: set grade_by=cuts")
        if self.copies and self.augment == Augmentation():
            raise ValueError("`copies` needs something to vary: set a key under `augment`")
        return self
