"""What every command that loads a model needs: its data, its folder, its cached results, and orderly stops."""
