"""What all views of a source share."""

from float_array.kernels.dtypes import NDArray, Shape
from float_array.sources.source import (
    Source,
)

# A step that skips fewer elements than this reads them and drops them.
SMALL_SKIP = 1024


class View(Source):
    def __init__(self, source: Source, shape: Shape) -> None:
        super().__init__(shape, source.dtype, [source])
        self.source = source
        self.stored = source.stored
        self.form = "chunked" if source.form == "chunked" else "view"

    def of(self, values: NDArray) -> NDArray:
        """This view of all the source's values. Raises ValueError if that takes a copy."""
        raise NotImplementedError

    def resident(self) -> NDArray | None:
        root, views = beneath(self)
        return seen_through(views, root.resident()) if views else self.kept

    def at_once(self) -> NDArray | None:
        root, views = beneath(self)
        return seen_through(views, root.at_once()) if views else self.kept

    def travels(self) -> bool:
        root, views = beneath(self)
        return bool(views) and root.travels()  # or only the view's values go

    def state(self) -> str:
        root, views = beneath(self)
        return root.state() if views else "ready"


def beneath(source: Source) -> tuple[Source, list[View]]:
    """The first source down that is no view or has its values, and the views on it in order."""
    views = []
    while isinstance(source, View) and source.kept is None:
        views.append(source)
        source = source.source
    return source, views[::-1]


def seen_through(views: list[View], values: NDArray | None) -> NDArray | None:
    """None if one of the views would have to copy."""
    try:
        for view in views:
            values = None if values is None else view.of(values)
    except ValueError:
        return None
    return values
