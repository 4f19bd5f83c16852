"""The training methods. They see a model and a sampler, and nothing below those."""
