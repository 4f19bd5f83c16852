"""A model's text as HTML that loses none of it, runs nothing and fetches nothing."""
