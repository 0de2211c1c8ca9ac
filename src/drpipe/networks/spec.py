"""Settings of the networks that drpipe trains."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from drpipe.features.extractor import Extractor, View
from drpipe.networks.embedding import BackboneSpec, Embedding, MapStatistic
from drpipe.spec import Spec, optional_field

MIN_DETECTOR_IMAGES = 50
MAX_DETECTOR_VALIDATION_IMAGES = 256  # they only draw the learning curve


class NetworkSpace(Spec):
    """Values that Ray Tune tries in every combination, stopping poor trials early."""

    learning_rate: tuple[PositiveFloat, ...] = ()
    batch_size: tuple[Annotated[int, Field(ge=2)], ...] = ()
    depth: tuple[PositiveInt, ...] = ()


class OptimizerSpec(Extractor):
    version: ClassVar[int] = 1  # part of the cache key: raise it when training changes

    epochs: PositiveInt = 10
    learning_rate: PositiveFloat = 1e-3
    weight_decay: float = Field(1e-4, ge=0)
    batch_size: int = Field(32, ge=2)
    dropout: float = Field(0.2, ge=0, lt=1)


class TrainerSpec(OptimizerSpec):
    """Training with early stopping on validation patients."""

    loss: Literal["cross-entropy", "regression"] = "cross-entropy"
    patience: PositiveInt = 4  # epochs without a better validation loss before stopping
    early_stopping: bool = optional_field(True)  # otherwise, the last epoch's weights are kept
    schedule: Literal["cosine", "plateau", "trapezoid"] = "cosine"
    optimiser: Literal["adamw", "muon"] = optional_field("adamw")
    epoch_size: int | None = optional_field(None, ge=2)  # upper limit of an epoch's images
    resample: float = optional_field(0.0, ge=0, le=1)  # at 1, all grades are drawn equally often
    max_steps: int | None = optional_field(None, ge=1)  # batches; ends the schedule early
    hidden: tuple[PositiveInt, ...] = ()  # widths of dense layers before the output
    space: NetworkSpace = NetworkSpace()

    def count_epoch_images(self, image_count: int) -> int:
        return min(image_count, self.epoch_size or image_count)


class Detectors(BackboneSpec, OptimizerSpec):
    kind: Literal["detectors"] = "detectors"
    stages: tuple[int | str, ...] = Field((-2,), max_length=1)
    pooling: tuple[MapStatistic, ...] = Field(("max", "top4", "top32"), min_length=1)
    width: int = Field(8, ge=1, le=256)  # detectors in each of the `teams`
    teams: int = Field(3, ge=1, le=32)  # for each fold
    folds: int = Field(5, ge=1, le=20)  # with 1, patients are reserved instead, as for a network
    in_memory: int = Field(2500, ge=16)  # images whose maps are held at once
    max_images: int | None = optional_field(None, ge=MIN_DETECTOR_IMAGES)  # by undersampling
    resample: float = optional_field(1.0, ge=0, le=1)  # at 0, undersampling keeps the grade mix
    epochs: PositiveInt = 8
    learning_rate: PositiveFloat = 2e-3
    weight_decay: float = Field(0.1, ge=0)
    dropout: float = Field(0.5, ge=0, lt=1)  # of the backbone's channels

    def get_backbone_spec(self) -> Embedding:
        """One view of the frozen backbone."""
        return Embedding(**self.model_dump(include=BackboneSpec.model_fields.keys() - {"views"}))


class FineTuned(BackboneSpec, TrainerSpec):
    kind: Literal["fine-tuned"] = "fine-tuned"
    depth: PositiveInt | None = None  # number of final blocks that are trained; all by default
    replicas: int | None = optional_field(None, ge=1)  # parts of a batch that a CPU runs at once


class Separable(View, TrainerSpec):
    kind: Literal["separable"] = "separable"
    depth: int = Field(3, ge=1, le=4)  # residual blocks


class Dense(TrainerSpec):
    kind: Literal["dense"] = "dense"
    input: str
    width: PositiveInt = 256
    depth: PositiveInt = 2


class Ricnn(TrainerSpec):
    kind: Literal["ricnn"] = "ricnn"
    input: str
    depth: PositiveInt = 3  # convolution blocks


class Registered(Extractor):
    """A feature of a registered or exported model, with its weights. It is not trained again."""

    kind: Literal["registered"] = "registered"
    model: str
    feature: str | None = None  # by default, the model's only network


OnImages = FineTuned | Separable
OnFeatures = Dense | Ricnn
Network = OnImages | OnFeatures  # outputs on training rows are in-sample, unlike detectors'
OUTPUT_WIDTH = 2  # a network's output starts with its score and grade; its features follow
