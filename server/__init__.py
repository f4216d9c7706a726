"""HTTP. Each wire protocol is one module, which translates to a `Job` and from `Event`s."""
