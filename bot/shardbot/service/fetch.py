"""The job that puts a review's sources in the database, where any worker can reach them, and queues the review."""

from shardbot.builds.settings import NoBuildFits
from shardbot.errors import UsageError
from shardbot.service.coordinator import Coordinator


def fetch(coordinator: Coordinator, review_id: str, part: int) -> None:
    review, settings = coordinator.store.review(review_id), coordinator.settings
    if review is None or review.state != "active":
        return
    mirror = coordinator.mirror(review.order.repository)
    try:
        change, build = mirror.sources(review.order.commits, settings.build, cache=settings.state_dir)
    except (UsageError, NoBuildFits) as error:
        coordinator.give_up(review, part, str(error))
        return
    coordinator.store.set_sources(review_id, change, build)
    for index in range(review.parts or 1):  # It is split already if it began under another database.
        coordinator.queues.review(review, index, coordinator.device())
