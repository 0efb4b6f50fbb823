"""The step on θ."""
