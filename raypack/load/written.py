"""Chooses the feed that reads written data."""

from raypack.load.feed import Settings
from raypack.load.lane_feed import LaneFeed
from raypack.load.mixture_feed import MixtureFeed
from raypack.load.sources import Sources

WrittenFeed = LaneFeed | MixtureFeed


def written_feed(sources: Sources, settings: Settings) -> WrittenFeed:
    alone_in_format_1 = sources.mixture is None and sources.all[0].dataset.format_version == 1
    return LaneFeed(sources, settings) if alone_in_format_1 else MixtureFeed(sources, settings)
