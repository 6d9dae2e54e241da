"""What an nnU-Net checkpoint says about its inputs and results. What is not followed is refused."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, ValidationError, model_validator

from outsize.errors import UnsupportedError

_ANISOTROPY = 3.0
_SAME = 1e-5  # Spacings come from matrices of float32.


class Interpolation(BaseModel, frozen=True, extra="forbid"):
    is_seg: Literal[False] = False
    order: Literal[0, 1, 3] = 3
    order_z: Literal[0, 1] = 0
    force_separate_z: bool | None = False
    separate_z_anisotropy_threshold: float = _ANISOTROPY

    def coarse_axis(self, before: Sequence[float], after: Sequence[float]) -> int | None:
        """The axis of thick slices, if any, which gets `order_z`. The arguments are spacings."""
        limit, forced = self.separate_z_anisotropy_threshold, self.force_separate_z
        for spacing in (before, after):
            if forced or (forced is None and max(spacing) / min(spacing) > limit):
                axes = [at for at, step in enumerate(spacing) if step > max(spacing) * (1 - _SAME)]
                return axes[0] if len(axes) == 1 else None
        return None


class _OfScores(Interpolation, frozen=True):
    order: Literal[0, 1]


class Intensities(BaseModel, frozen=True):
    mean: float
    std: float
    percentile_00_5: float
    percentile_99_5: float


class Plans(BaseModel, frozen=True):
    """Under nnU-Net's own names: its plans, the configuration that was trained, and its dataset."""

    image_reader_writer: Literal[
        "SimpleITKIO",
        "SimpleITKIOWithReorient",
        "NibabelIO",
        "NibabelIOWithReorient",
        "NaturalImage2DIO",
        "Tiff3DIO",
    ]
    transpose_forward: tuple[int, int, int]
    foreground_intensity_properties_per_channel: dict[int, Intensities] = {}
    label_manager: Literal["LabelManager"] = "LabelManager"

    preprocessor_name: Literal["DefaultPreprocessor"]
    patch_size: Annotated[tuple[PositiveInt, ...], Field(min_length=2, max_length=3)]
    spacing: tuple[PositiveFloat, ...]
    normalization_schemes: list[
        Literal[
            "ZScoreNormalization",
            "CTNormalization",
            "NoNormalization",
            "RescaleTo01Normalization",
            "RGBTo01Normalization",
        ]
    ]
    use_mask_for_norm: list[bool | None]
    resampling_fn_data: Literal["resample_data_or_seg_to_shape"]
    resampling_fn_data_kwargs: Interpolation
    resampling_fn_probabilities: Literal["resample_data_or_seg_to_shape"]
    resampling_fn_probabilities_kwargs: _OfScores

    labels: dict[str, int | list[int]]
    regions_class_order: list[Annotated[int, Field(ge=0)]] | None = None
    inference_allowed_mirroring_axes: tuple[int, ...] | None = None

    @classmethod
    def recorded(cls, checkpoint: Mapping[str, Any], path: Path) -> Self | None:
        """None for a checkpoint that is not nnU-Net's, or that has only its weights."""
        given = checkpoint.get("init_args")
        if "network_weights" not in checkpoint or not isinstance(given, Mapping):
            return None
        try:
            name, dataset = given["configuration"], given["dataset_json"]
            fields = {**given["plans"], **_inherited(given["plans"]["configurations"], name)}
            fields |= {key: dataset.get(key) for key in ("labels", "regions_class_order")}
            mirror = "inference_allowed_mirroring_axes"
            if not (stage := fields.get("previous_stage")):
                return cls.model_validate(fields | {mirror: checkpoint.get(mirror)})
            cause = f'"{name}" is a cascade, which needs the labels of "{stage}" as an input'
        except ValidationError as error:
            cause = "; ".join(map(_fault, error.errors()))
        except KeyError as error:
            cause = f'"{error.args[0]}" is missing'
        except (TypeError, AttributeError, RecursionError):
            cause = "they are damaged"
        raise UnsupportedError(
            f"the nnU-Net plans in {path} cannot be followed: {cause}. Use nnU-Net's own "
            'predictor. Or prepare the scans yourself, and save "network_weights" alone.'
        )

    @model_validator(mode="after")
    def _agree(self) -> Self:
        schemes, known = (
            self.normalization_schemes,
            self.foreground_intensity_properties_per_channel,
        )
        axes = {*range(len(self.patch_size))}
        holds = {
            "transpose_forward": sorted(self.transpose_forward) == [0, 1, 2],
            "spacing": len(self.spacing) == len(axes),
            "use_mask_for_norm": len(self.use_mask_for_norm) == len(schemes),
            "foreground_intensity_properties_per_channel": all(
                at in known for at, scheme in enumerate(schemes) if scheme == "CTNormalization"
            ),
            "regions_class_order": self.regions is None or bool(self.regions),
            "inference_allowed_mirroring_axes": {*self.mirror} <= axes,
        }
        for name in (name for name, is_true in holds.items() if not is_true):
            raise ValueError(f'"{name}" does not fit the rest')
        return self

    @property
    def mirror(self) -> tuple[int, ...]:
        return self.inference_allowed_mirroring_axes or ()

    @property
    def regions(self) -> list[int] | None:
        """If the scores are of regions that overlap, the label of each. Later ones lie on top."""
        overlaps = any(isinstance(one, list) and len(one) > 1 for one in self.labels.values())
        return self.regions_class_order or [] if overlaps else None

    @property
    def scores(self) -> int:
        """How many channels the network gives."""
        return len(self.regions or self.labels.keys() - {"ignore"})

    def is_masked(self, channel: int) -> bool:
        is_scored = self.normalization_schemes[channel] == "ZScoreNormalization"
        return is_scored and bool(self.use_mask_for_norm[channel])


def _inherited(configurations: Mapping[str, Any], name: str) -> dict[str, Any]:
    own = configurations[name]
    parent = own.get("inherits_from")
    return {**(_inherited(configurations, parent) if parent else {}), **own}


def _fault(error: Any) -> str:
    if not error["loc"]:
        return str(error["ctx"]["error"])
    name = ".".join(map(str, error["loc"]))
    if error["type"] == "missing":
        return f'"{name}" is missing'
    return f'"{name}" is {error["input"]!r:.60}'
