"""Ships a project to the hosts, and brings outputs back."""
