"""What launchlib's processes tell each other, one file for each conversation.

All but ``control`` and ``shares`` travels to the hosts: Python 3.8, the standard library, relative imports.
"""
