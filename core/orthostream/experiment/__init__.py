"""What an A/B test needs beyond its estimates."""
