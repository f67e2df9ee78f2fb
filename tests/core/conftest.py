import types

import pytest

from ortcore.planning.discovery import register_plugin, unregister_plugin
from ortcore.plugin import hookimpl


@pytest.fixture
def install():
    """Makes a provider class look installed for the length of the test."""
    names = []

    def add(provider):
        plugin = types.ModuleType(provider.name)
        plugin.ortcore_providers = hookimpl(lambda: [provider])
        register_plugin(provider.name, plugin)
        names.append(provider.name)
        return provider

    yield add
    for name in names:
        unregister_plugin(name)
