"""The command line with rows that cost nothing, so that which drafts run does not follow the machine's load.

The engine's own process imports this module too, as it is the main one.
"""

from lanewise.commands import main
from lanewise.core.startup import assembly

assembly.SHORTEST_CONTEXT = 1 << 30

if __name__ == "__main__":
    main()
