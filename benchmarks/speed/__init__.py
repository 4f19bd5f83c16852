"""Our stages beside TRL's. docs/performance.md has the method and the figures."""
