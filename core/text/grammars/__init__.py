"""From a schema, a pattern or a choice of tools to the grammar that a reply must follow."""
