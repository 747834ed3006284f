"""The job that puts a run's sources in the database, where any worker can reach them, and queues the review."""

from shardbot.builds.choose import choose_build
from shardbot.builds.settings import NoBuildFits
from shardbot.errors import UsageError
from shardbot.service.coordinator import Coordinator

MAX_SOURCES_BYTES = 64 << 20


def fetch(coordinator: Coordinator, run_id: str) -> None:
    run, settings = coordinator.store.run(run_id), coordinator.settings
    if run is None or run.state != "active":
        return
    mirror = coordinator.mirror(run.order.repository)
    try:
        change = mirror.read(run.order.commits)
        if sum(map(len, change.head.values())) > MAX_SOURCES_BYTES:
            raise UsageError(f"This PR's Python files come to more than {MAX_SOURCES_BYTES >> 20} MiB")
        build = choose_build(
            settings.build,
            change,
            merge_base=run.order.commits.trunk,
            clone_url=mirror.client.about().clone_url,
            git_env=mirror.client.git_env(),
            cache=settings.state_dir,
        )
    except (UsageError, NoBuildFits) as error:
        coordinator.give_up(run, str(error).replace(str(mirror.folder), run.order.repository))
        return
    coordinator.store.set_sources(run_id, change, build)
    coordinator.queues.review(run, 0, coordinator.device())
