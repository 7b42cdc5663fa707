"""What launchlib's processes tell each other, one file for each conversation.

What agents and ranks need travels to the hosts: Python 3.8, the standard library, and relative imports.
"""
