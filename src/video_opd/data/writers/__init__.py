"""These modules write labels and detections in the formats that people and other tools open."""
