"""What runs inside a rank. Travels with the agent, so it uses relative imports only."""
