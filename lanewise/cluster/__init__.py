"""Several replicas behind one client. Only `ray_serve` knows what carries their messages."""
