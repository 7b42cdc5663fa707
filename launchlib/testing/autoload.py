"""The entry point ``launchlib``. Through it, ``-p`` knows the plugin by that name and by its package's."""

pytest_plugins = ["launchlib.testing"]
