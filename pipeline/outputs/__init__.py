"""What a stage leaves on disk: its manifest, its folder's life cycle and its model card."""
