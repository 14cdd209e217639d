"""Chooses the feed that reads written data."""

from raypack.load.feed import Settings
from raypack.load.legacy.feed import Format1Feed
from raypack.load.mixture_feed import MixtureFeed
from raypack.load.sources import Sources


def written_feed(sources: Sources, settings: Settings) -> Format1Feed | MixtureFeed:
    alone_in_format_1 = sources.mixture is None and sources.all[0].dataset.format_version == 1
    return Format1Feed(sources, settings) if alone_in_format_1 else MixtureFeed(sources, settings)
