"""A pool of the raw stream's coordinator actors, since starting one's process takes about four CPU seconds."""

import gc
import weakref

import ray

from raypack.load.stream.coordinator import Coordinator


class Lease:
    """An actor's handle for one Loader. The actor is free again once this is collected."""

    def __init__(self, actor):
        self._actor = actor

    def __getattr__(self, name):
        return getattr(self._actor, name)


class CoordinatorPool:
    """Takes the place of the actor class, and runs the constructor again in a real actor that no Loader holds.

    Ray restarts an actor with its first arguments, so a test that kills one must not use the pool.
    """

    def __init__(self):
        self._leases = {}  # a weak reference for each actor

    def options(self, **options):
        self._options = options
        return self

    def remote(self, *arguments):
        gc.collect()
        if actor := next((actor for actor, lease in self._leases.items() if lease() is None), None):
            ray.get(actor.__ray_call__.remote(lambda own, *given: own.__init__(*given), *arguments))
        else:
            actor = Coordinator.options(**self._options).remote(*arguments)
        self._leases[actor] = weakref.ref(lease := Lease(actor))
        return lease

    def clear(self):
        """Ends the actors' unfinished streams, which may hold other actors."""

        def forget(own):
            if vars(own).pop("_streams", None):
                gc.collect()

        ray.get([actor.__ray_call__.remote(forget) for actor in self._leases])
