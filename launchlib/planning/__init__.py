"""Values and host facts in, a plan out. No process, socket or clock."""
