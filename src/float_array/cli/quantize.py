"""The `--quantize` option of `convert` and `merge`."""

import warnings
from argparse import Namespace
from collections.abc import Callable

from float_array._runtime.messages import warn
from float_array.errors import DTypeError
from float_array.models.quant.dequantize import dequantize, dequantize_if_needed
from float_array.models.quant.quantize import (
    DEFAULT_GROUP_SIZE,
    check_options,
    has_scheme,
    quantize,
)
from float_array.models.quant.requantize import check_can_requantize, measure_survival, requantize
from float_array.weights.name_patterns import format_names
from float_array.weights.weight_map import WeightMap

SAME = "same"

_MIN_SURVIVAL = 0.5

Change = Callable[[WeightMap], WeightMap]  # computes a new model from a dequantized one


class Quantizer:
    """Quantizes the result of a command, as its options ask.

    Attributes:
        report: A line that says how much of a change survived rounding, if that was measured.
    """

    def __init__(self, scheme: str, group_size: int, ignore: list[str], casts: bool) -> None:
        self._scheme, self._group_size, self._ignore = scheme, group_size, ignore
        self._casts, self.report = casts, ""

    @classmethod
    def from_options(cls, options: Namespace, is_model_folder: bool) -> "Quantizer | None":
        """Check a command's options, and return its quantizer, or None without `--quantize`."""
        scheme, size = options.quantize, options.group_size
        if size is not None and scheme != "int4":
            raise ValueError("--group-size applies only to --quantize int4.")
        if options.ignore and scheme in (None, SAME):
            raise ValueError("--ignore needs --quantize with a named scheme, such as fp8.")
        if scheme is None:
            return None
        if scheme == SAME and options.dtype:
            raise ValueError("--quantize same keeps the source's dtypes. Leave out --dtype.")
        if not is_model_folder and scheme != "fp8":
            raise ValueError(
                f"--quantize {scheme} needs a folder as the destination, since the weights cannot "
                "be read without the quantization_config in config.json."
            )
        size = DEFAULT_GROUP_SIZE if size is None else size
        if scheme != SAME:
            check_options(scheme, size)
        return cls(scheme, size, options.ignore, options.dtype is not None)

    def keeps_scheme(self, source: WeightMap) -> bool:
        """Return whether the result gets the scheme of `source`. Raise if it should but cannot.

        Naming the scheme that `source` already has means `same`, which avoids rounding it again.
        """
        if self._scheme == SAME:
            check_can_requantize(source)
            return True
        is_plain = not (self._ignore or self._casts)
        return is_plain and has_scheme(source, self._scheme, self._group_size)

    def apply(self, weights: WeightMap) -> WeightMap:
        """Return `weights` quantized with the named scheme."""
        return quantize(weights, self._scheme, group_size=self._group_size, ignore=self._ignore)

    def fold(self, source: WeightMap, change: Change, label: str = "update") -> WeightMap:
        """Return `change` applied to `source`, in the scheme of `source`, unless most is lost."""
        before = dequantize(source, "float32")
        after = change(before)
        result = requantize(source, before, after)
        self._check((before, after), (before, dequantize(result, "float32")), label)
        return result

    def check_update(self, source: WeightMap, change: Change) -> None:
        """Raise if the named scheme would erase most of `change` to the quantized `source`.

        That happens if the source's values already are values of that scheme.
        """
        before = dequantize_if_needed(source)
        with warnings.catch_warnings(action="ignore"):  # the result itself gives the same warnings
            after = change(before)
            old, new = (dequantize(self.apply(x), "float32") for x in (before, after))
        self._check((before, after), (old, new), "update")

    def _check(
        self, exact: tuple[WeightMap, WeightMap], rounded: tuple[WeightMap, WeightMap], label: str
    ) -> None:
        if (survival := measure_survival(exact, rounded)) is None:
            return
        if survival.fraction < _MIN_SURVIVAL:
            raise DTypeError(
                f"Only {max(0, survival.fraction):.0%} of the {label} would survive rounding to "
                "the quantized values, so nothing was written. Use --dtype bfloat16 instead of "
                "--quantize, or start from the unquantized base model."
            )
        self.report = (
            f"{survival.fraction:.0%} of the {label} survives rounding; the rounding error is "
            f"{survival.error:.2f} times the size of the {label}"
        )
        if erased := [name for name, x in survival.by_layer.items() if x < _MIN_SURVIVAL]:
            warn(f"Rounding erases most of the {label} in {format_names(erased, 3)}.")
