"""The ``%%ranks`` cell magic, which ``%load_ext launchlib`` adds."""
