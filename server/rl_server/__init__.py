"""The learner's side: gateway, RLlib learner and weight stream. Needs the `server` extra."""
