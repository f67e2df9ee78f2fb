"""Stand-ins for a fleet and its crew, so that a job runs in this process, without Ray."""

import pickle
from types import SimpleNamespace

from ray import cloudpickle

from ortcore.contract.executable import RunContext
from ortcore.planning.opening import ModelEngine
from ortcore.planning.selection import requests_from
from ortcore_cluster.calls import Lost
from ortcore_cluster.jobs import job, scanning
from ortcore_cluster.jobs.inputs.scan import Unseen
from ortcore_cluster.jobs.storage import Location
from ortcore_cluster.jobs.tasks import TaskRunner
from ortcore_cluster.planning.offers import Host


class Death(BaseException):
    """Raised within a worker, it ends that worker."""


class Workers:
    """What a test sets and sees of the workers."""

    def __init__(self):
        self.count = 3
        # Whether the workers see neither the input nor the output.
        self.are_remote = False
        self.feeds = []
        self.on_feed = lambda feed: None

    def install(self, monkeypatch):
        monkeypatch.setattr(job, "Fleet", LocalFleet)
        monkeypatch.setattr(job, "Crew", lambda fleet, setup: LocalCrew(fleet, setup, self))
        monkeypatch.setattr(job, "providers_of", lambda _: [])
        monkeypatch.setattr(scanning, "_LOCAL_BYTES", 2**62)
        return self


class LocalFleet:
    def __init__(self, spec, *_):
        providers = requests_from(["NumPyExecutionProvider"])
        self.engine = ModelEngine(spec.model, providers, spec.settings)

    def least_busy(self):
        return SimpleNamespace(replica=None)

    def close(self):
        self.engine.close()


class LocalWorker:
    def __init__(self, name, tasks):
        self.host, self.tasks = Host(name, name, None, 0), tasks
        self.pipeline = SimpleNamespace(workers=[self], replica=SimpleNamespace(hosts=[self.host]))


class LocalCrew:
    """Everything is pickled on its way. The newest call is answered first now and then."""

    def __init__(self, fleet, setup, settings):
        self.engine, self.settings = fleet.engine, settings
        if settings.are_remote:
            setup = setup._replace(staging=Location.parse(__file__) / "not here")
        self.setup, self.calls, self.turn = cloudpickle.dumps(setup), [], 0
        self.members = [self.start(f"node-{number}") for number in range(settings.count)]

    def start(self, name):
        return LocalWorker(name, TaskRunner(pickle.loads(self.setup), self.run))

    def run(self, feed):
        self.settings.feeds.append(feed)
        self.settings.on_feed(feed)
        names = [port.name for port in self.engine.model.outputs]
        return dict(zip(names, self.engine.run(None, feed, RunContext())))

    def workers(self):
        return self.members

    def send(self, worker, tasks, seconds):
        self.calls.append((worker, pickle.loads(pickle.dumps(tasks)), seconds))

    def answers(self):
        self.turn += 1
        worker, tasks, seconds = self.calls.pop(0 if self.turn % 3 else -1)
        try:
            if self.settings.are_remote and tasks and isinstance(tasks[0].source, list):
                raise Unseen("not here")
            answer = pickle.loads(pickle.dumps(worker.tasks.step(tasks, seconds)))
        except Unseen as error:
            answer = error
        except Death:
            self.members[self.members.index(worker)] = self.start(worker.host.name)
            answer = Lost("it died")
        yield worker, answer
