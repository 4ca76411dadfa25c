"""Fails unless every sampler of a quickstart run came near the score of a perfect one."""

import json
import sys
from pathlib import Path

found = json.loads(Path(sys.argv[1], "comparison.json").read_text())
best = {row["sampler"]: row["sliced_wasserstein"] for row in found["results"]}
far = {name: distance for name, distance in best.items() if distance > 1.5 * max(found["floors"])}
if far or not best:
    sys.exit(f"These samplers did not recover the mixture: {far}")
