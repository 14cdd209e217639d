"""Chooses the feed that reads written data."""

from raypack.load.feed import Settings
from raypack.load.lane_feed import LaneFeed
from raypack.load.mixture_feed import MixtureFeed
from raypack.load.sources import Sources
from raypack.upgrade.readers import has_lanes

WrittenFeed = LaneFeed | MixtureFeed


def written_feed(sources: Sources, settings: Settings) -> WrittenFeed:
    in_lanes = sources.mixture is None and has_lanes(sources.all[0].shards[0])
    return LaneFeed(sources, settings) if in_lanes else MixtureFeed(sources, settings)
