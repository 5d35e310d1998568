"""The weight stream: deltas that keep every client's replica behaving like the learner."""
