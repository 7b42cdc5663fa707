"""Terminal and notebook views."""
