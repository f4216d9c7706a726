"""Several replicas behind one host. Only `ray_serve` knows what carries their messages."""
