"""Serves simulated radios as Plutos over the iiod protocol, together with a simulated mirror board."""
