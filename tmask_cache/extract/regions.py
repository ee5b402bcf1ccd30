"""From regions by view to the videos that they crop."""

from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.cache.regions import WHOLE, Region, parse_regions, typed_regions
from tmask_cache.cache.videos import Video
from tmask_cache.errors import UserError
from tmask_cache.extract.settings import ExtractSettings
from tmask_cache.extract.sources import with_region
from tmask_cache.manifest.clips import Manifest


def resolve_regions(manifest: Manifest, settings: ExtractSettings) -> ExtractSettings:
    """With the manifest's own names for the views. The whole frame is no region."""
    if not settings.region:
        return settings
    given = parse_regions(settings.region)
    named = [
        text for name in given for view in manifest.view_names([name]) for text in typed_regions({view: given[name]})
    ]
    return settings.changed(region={view: region for view, region in parse_regions(named).items() if region != WHOLE})


def apply_regions(manifest: Manifest, videos: Mapping[str, Video], regions: Mapping[str, Region]) -> dict[str, Video]:
    """Each video with its view's region, whichever it had before."""
    wanted: dict[str, tuple[Region | None, str]] = {}
    if regions:
        rows = manifest.table.filter(pc.is_in(manifest.table["video"], pa.array(list(videos), pa.string())))
        for pair in rows.group_by(["video", "view"], use_threads=False).aggregate([]).to_pylist():
            name, view = pair["video"], pair["view"]
            region, first = wanted.setdefault(name, (regions.get(view), view))
            if region != regions.get(view):
                raise UserError(
                    f"{name} is a video of both {first} and {view}, whose regions differ. Give the file a second name "
                    "with a link (`ln -s`), and use that name for one of the views."
                )
    return {name: with_region(video, wanted[name][0] if regions else None) for name, video in videos.items()}
