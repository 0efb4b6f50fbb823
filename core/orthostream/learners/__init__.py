"""Learners for the nuisances ĝ and Γ̂. They know nothing of causal models."""
